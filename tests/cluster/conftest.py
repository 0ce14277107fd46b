import pytest

from tests.support.cluster import private_ray


@pytest.fixture(scope="module")
def ray():
    with private_ray() as ray:
        yield ray
