"""The package's error, and how messages are kept short."""

import reprlib
from collections.abc import Sequence

LISTED = 8  # the causes that a message names
_HEAD, _TAIL = 1200, 500  # the characters that are kept of a long message: its subject, and its advice
_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 120
_REPR.maxlevel = 2


def brief(message: str) -> str:
    """The message, without its middle if it is too long to read."""
    left_out = len(message) - _HEAD - _TAIL
    if left_out < 200:
        return message
    return f"{message[:_HEAD]} ... ({left_out:,} characters left out) ... {message[-_TAIL:]}"


def quoted(value: object) -> str:
    """A repr of 200 characters at most, however long or deeply nested the value is."""
    try:
        return f"{_REPR.repr(value):.200}"
    except ValueError:  # Python does not print an integer of thousands of digits
        return f"<a huge {type(value).__name__}>"


class BriefError(Exception):
    """Its message stays under 2,000 characters, whatever it quotes."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(brief(one) if isinstance(one, str) else one for one in args))


class AdapterError(BriefError, ValueError):
    """An adapter is unreadable, unsupported or non-finite, or it does not bind to the model."""


def listing(items: Sequence[str], most: int = LISTED) -> str:
    """One cause a line, cut short so that a wholly foreign adapter still gives a readable message."""
    lines = [f"\n  {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"\n  ... and {len(items) - most} more")
    return "".join(lines)
