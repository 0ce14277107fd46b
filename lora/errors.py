"""The package's error, and how messages are kept short."""

from collections.abc import Sequence

_HEAD, _TAIL = 1200, 500  # the characters that are kept of a long message: its subject, and its advice


def brief(message: str) -> str:
    """The message, without its middle if it is too long to read."""
    left_out = len(message) - _HEAD - _TAIL
    if left_out < 200:
        return message
    return f"{message[:_HEAD]} ... ({left_out:,} characters left out) ... {message[-_TAIL:]}"


class BriefError(Exception):
    """Its message stays under 2,000 characters, whatever it quotes."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(brief(one) if isinstance(one, str) else one for one in args))


class AdapterError(BriefError, ValueError):
    """An adapter is unreadable, unsupported or non-finite, or it does not bind to the model."""


def listing(items: Sequence[str], most: int = 8) -> str:
    """One cause a line, cut short so that a wholly foreign adapter still gives a readable message."""
    lines = [f"\n  {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"\n  ... and {len(items) - most} more")
    return "".join(lines)
