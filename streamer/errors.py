"""Failures that a user can act on. Anything else is a bug, and stops with a traceback."""

NEW_APPLICATION_HINT = (
    "start another kafka.application with its own kafka.predictions_topic, and with "
    'kafka.predict_from = "latest" so that it skips the objects that are already predicted'
)


class StreamerError(Exception):
    """Printed as one line that names the cause and any remedy."""

    exit_code = 1


class ConfigError(StreamerError):
    exit_code = 2


class StateMismatchError(StreamerError):
    """The settings are incompatible with the stored state."""
