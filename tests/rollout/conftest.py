import pytest


@pytest.fixture(autouse=True)
def _always_small(small_edits):
    pass
