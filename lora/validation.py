"""Checks of the arguments that callers pass: flags, numbers, durations and choices.

Each raises a ValueError that names the argument. They are in this package so that the others can import them.
"""

import contextlib
import math
import numbers
from collections.abc import Iterable
from typing import Any, TypeVar

from lora.errors import quoted

T = TypeVar("T")


def check_bool(name: str, value: Any) -> bool:
    """Return the value if it is True or False. Nothing else passes, as "no" and "false" would count as true."""
    if not isinstance(value, bool):
        raise _refusal(name, "True or False", value)
    return value


def check_flags(**flags: object) -> None:
    """Apply `check_bool` to each keyword argument."""
    for name, value in flags.items():
        check_bool(name, value)


def check_int(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """Return a whole number within the bounds, as an int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _refusal(name, "a whole number", value)
    number = int(value)
    if least is not None and number < least:
        raise _refusal(name, f"at least {least}", number)
    if most is not None and number > most:
        raise _refusal(name, f"at most {most:,}", number)
    return number


def check_float(name: str, value: Any) -> float:
    """Return a finite number, as a float."""
    number = _as_float(value)
    if not math.isfinite(number):
        raise _refusal(name, "a finite number", value)
    return number


def check_seconds(name: str, value: Any, *, positive: bool = False) -> float:
    """Return a duration, as a float. It may be `math.inf`, and it may be 0 unless it has to be `positive`."""
    seconds = _as_float(value)
    if math.isnan(seconds) or seconds < 0 or (positive and seconds == 0):
        raise _refusal(name, f"a number of seconds {'above' if positive else 'from'} 0", value)
    return seconds


def check_choice(name: str, value: Any, choices: Iterable[T]) -> T:
    """Return the one of two or more `choices`, which are strings or numbers, that equals the value."""
    choices = list(choices)
    if isinstance(value, str | numbers.Real) and value in choices:
        return choices[choices.index(value)]  # type: ignore[arg-type]
    *others, last = map(repr, choices)
    raise _refusal(name, f"{', '.join(others)} or {last}", value)


def _as_float(value: Any) -> float:
    """Return a real number as a float, and anything else as NaN."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):  # a whole number that no float can hold
            return float(value)
    return math.nan


def _refusal(name: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"{name} must be {wanted}, not {quoted(value)}")
