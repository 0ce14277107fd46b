import pytest

from tests.support.cluster import healthy


@pytest.fixture(scope="module")
def controls(tmp_path_factory):
    """The folder that steers `workers.controlled`."""
    return tmp_path_factory.mktemp("controls")


@pytest.fixture
def healthy_pair(pair, controls):
    """The module's `pair` of replicas, with nothing held and both serving, whatever the last test did to them."""
    for path in controls.iterdir():
        path.unlink()
    healthy(pair)
    return pair
