"""The package's error, and how messages are kept under 2,000 characters.

Code writes its messages in full. They are shortened as they reach the user: an error's by `brief_errors`, which wraps
every public function and class, and a warning's by `warn_user`.
"""

import functools
import inspect
import reprlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Public = TypeVar("Public", bound=Callable[..., Any])

LISTED = 8  # the causes that a message names
_LIMIT = 2000
_HEAD, _TAIL = 1200, 500  # the characters that are kept of a long message: its subject, and its advice
_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 120
_REPR.maxlevel = 2
_LIBRARIES = ("lora", "rollout", "sleepwake", "weightsync", "contextlib", "torch")  # the last two wrap our functions


class AdapterError(ValueError):
    """Raised when an adapter cannot be read, found, exported or applied to the model.

    The message names the cause, such as an unsupported feature, NaN or Inf values, or layers that the model lacks.
    """


def listing(items: Sequence[str], most: int = LISTED) -> str:
    """Return one cause a line, cut short so that a wholly foreign adapter still gives a readable message."""
    lines = [f"\n  {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"\n  ... and {len(items) - most} more")
    return "".join(lines)


def quoted(value: object) -> str:
    """Return a short repr of an unchecked value, whose full repr may take very long or raise."""
    try:
        return _REPR.repr(value)[:200]
    except ValueError:  # Python does not print an integer of thousands of digits
        return f"<a huge {type(value).__name__}>"


def brief(message: str) -> str:
    """Return the message, without its middle if it is too long to read."""
    left_out = len(message) - _HEAD - _TAIL
    if left_out < 200:
        return message
    return f"{message[:_HEAD]} ... ({left_out:,} characters left out) ... {message[-_TAIL:]}"


def shortened(error: BaseException) -> BaseException:
    """Shorten the message of any library's error in place, and return that error."""
    if len(str(error)) < _LIMIT:
        return error
    error.args = tuple(brief(arg) if isinstance(arg, str) else arg for arg in error.args)
    if len(str(error)) < _LIMIT:
        return error
    # What is left prints something other than its arguments, or their reprs, in which a character can take ten.
    if isinstance(error, OSError) and error.strerror:
        error.strerror = str(error.strerror)[:300]
        for field in ("filename", "filename2"):
            if (path := getattr(error, field)) is not None:
                setattr(error, field, str(path)[:70] + "...")
    else:
        error.args = tuple(arg if len(repr(arg)) <= 200 else quoted(arg) for arg in error.args[:4])
    return error


def brief_errors(public: Public) -> Public:
    """Decorate a function, or a class's public members, so that the errors that leave them are `shortened`."""
    if not isinstance(public, type):
        return _wrapped(public)
    for name, member in list(vars(public).items()):
        if name.startswith("_") and name not in ("__init__", "__getitem__"):
            continue
        if isinstance(member, classmethod | staticmethod):
            setattr(public, name, type(member)(_wrapped(member.__func__)))
        elif isinstance(member, property):
            setattr(public, name, member.getter(_wrapped(member.fget)))
        elif isinstance(member, functools.cached_property):
            member.func = _wrapped(member.func)
        elif inspect.isfunction(member):
            setattr(public, name, _wrapped(member))
    return public


def _wrapped(function: Any) -> Any:
    @functools.wraps(function)
    def with_brief_errors(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            shortened(error)
            raise

    return with_brief_errors


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning, shortened, at the line of the user's code that called us."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    warnings.warn(brief(message), category, stacklevel=level)
