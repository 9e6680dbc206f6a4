"""Formats text for display."""

_ALLOWED = "\u00a0\u200c\u200d\u3000"  # spaces and joiners that occur in ordinary text


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a terminal doesn't interpret them."""
    return "".join(c if c.isprintable() or c in _ALLOWED else ascii(c)[1:-1] for c in text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
