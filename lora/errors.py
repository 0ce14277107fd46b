"""The package's error, and how messages are kept short."""

import contextlib
import reprlib
from collections.abc import Iterator, Sequence

_LIMIT = 2000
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


def check_flags(**flags: object) -> None:
    """Refuse any value but True or False: "no" and "false" would count as true."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {quoted(value)}")


def shortened(error: BaseException) -> BaseException:
    """The same error, with a message of under 2,000 characters: it may quote any input, and be any library's."""
    error.args = tuple(brief(one) if isinstance(one, str) else one for one in error.args)
    if len(str(error)) < _LIMIT:
        return error
    # What is left prints something other than its arguments, or their reprs, in which a character can take ten.
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror!s:.300}"
        for field in ("filename", "filename2"):
            if (path := getattr(error, field)) is not None:
                setattr(error, field, f"{path!s:.70}...")
    else:
        error.args = tuple(one if len(repr(one)) <= 200 else quoted(one) for one in error.args[:4])
    return error


@contextlib.contextmanager
def briefly() -> Iterator[None]:
    """Shorten whatever is raised in this block, or in the function that this decorates."""
    try:
        yield
    except Exception as error:
        shortened(error)
        raise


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
