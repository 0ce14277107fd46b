"""The package's error, and how it lists many causes."""

from collections.abc import Sequence


class AdapterError(ValueError):
    """An adapter is unreadable, unsupported or non-finite, or it does not bind to the model."""


def listing(items: Sequence[str], most: int = 8) -> str:
    """One cause a line, cut short so that a wholly foreign adapter still gives a readable message."""
    lines = [f"\n  {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"\n  ... and {len(items) - most} more")
    return "".join(lines)
