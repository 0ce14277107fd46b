"""Ray's own code still heeds what `private_ray` replaces. No Ray is started here, and no socket is opened."""

from unittest import mock

import pytest

from weightsync.on_ray import private_ray
from weightsync.on_ray.connection import imported_ray


@pytest.fixture
def internals():
    pytest.importorskip("ray")
    return imported_ray()._private


def test_a_loopback_address_is_joined_as_it_is_given(internals, monkeypatch):
    monkeypatch.setattr(internals.ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(internals.worker, "_global_node", None)
    monkeypatch.setattr(internals.services, "node_ip_address_from_perspective", lambda _=None: "127.0.0.2")
    monkeypatch.setattr(internals.services, "get_localhost_ip", lambda: "127.0.0.1")
    with private_ray.keeping_loopback():
        assert internals.services.canonicalize_bootstrap_address("127.0.0.1:1") == "127.0.0.1:1"
    assert internals.services.canonicalize_bootstrap_address("127.0.0.1:1") == "127.0.0.2:1"


def test_a_head_node_starts_no_dashboard_process(internals, monkeypatch):
    def starts_one():
        node_class = internals.node.Node
        node = mock.MagicMock(_gcs_address=None, _gcs_client=None)
        node.get_log_file_names.return_value = None, None
        node.start_api_server = node_class.start_api_server.__get__(node)
        monkeypatch.setattr(internals.services, "start_api_server", start := mock.Mock(return_value=(None, None)))
        node_class.start_head_processes(node)
        return start.called

    with private_ray.without_dashboard():
        assert not starts_one()
    assert starts_one()
