"""What tests need of the machine."""

import os

import pytest


def unavailable(reason):
    """A developer's machine may lack it. CI's may not, as it would pass without having tested."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI skips no such test")
    pytest.skip(reason)
