"""`input.decoder = "module:function"`: a user's own function from bytes to a mapping."""

import pkgutil
from collections.abc import Callable

from streamer.errors import ConfigError
from streamer.formats.values import PARSE_ERRORS, make_malformed_error


def load_plugin(name: str) -> Callable[[bytes], object]:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"input.decoder: can't load {name}: {error}. Is it installed, or on PYTHONPATH?"
        ) from None
    if not callable(function):
        raise ConfigError(f"input.decoder: {name} is not a function")

    def decode(value: bytes) -> object:
        try:
            return function(value)
        except PARSE_ERRORS as error:  # Its message may quote the record: report only its class.
            raise make_malformed_error(f"{name} raised {type(error).__name__}") from None

    return decode
