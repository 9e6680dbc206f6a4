"""The service around the `conformal` library."""

__version__ = "0.2.0"
