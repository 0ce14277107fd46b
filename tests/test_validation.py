"""The checks that every package applies to its arguments."""

import math

import numpy as np
import pytest

from lora.validation import check_choice, check_float, check_int, check_seconds

NO_NUMBERS = [True, "1", None, [1], np.ones(2), math.nan]


@pytest.mark.parametrize(
    ("check", "taken", "refused"),
    [
        (lambda value: check_int("n", value, 0, 5), {0: 0, np.int8(5): 5}, [-1, 6, 1.0, 10**8000]),
        (lambda value: check_float("n", value), {-1: -1.0, np.float32(0.5): 0.5}, [math.inf, 10**8000]),
        (lambda value: check_seconds("n", value), {0: 0.0, math.inf: math.inf}, [-0.1, 10**8000]),
        (lambda value: check_seconds("n", value, positive=True), {1: 1.0}, [0]),
        (lambda value: check_choice("n", value, (2, "off")), {np.int8(2): 2, "off": "off"}, [3, "on"]),
    ],
    ids=["int", "float", "seconds", "positive seconds", "choice"],
)
def test_a_check_returns_a_plain_value_or_names_the_argument(check, taken, refused):
    for value, wanted in taken.items():
        assert (check(value), type(check(value))) == (wanted, type(wanted))
    for value in [*refused, *NO_NUMBERS]:
        with pytest.raises(ValueError, match=r"^n must be .*, not .{1,200}$"):
            check(value)
