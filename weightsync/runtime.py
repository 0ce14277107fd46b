"""Joining a Ray cluster, or starting a private one."""

import logging
import os
from types import ModuleType
from unittest import mock


def connected_ray() -> ModuleType:
    """The `ray` module, connected: as the program has already, to RAY_ADDRESS, or to a new instance on loopback."""
    import ray

    if ray.is_initialized():
        return ray
    if os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
        ray.init()
        return ray
    from ray._private import node, ray_constants

    # The second is Ray's switch for binding to loopback alone, on every system. This process has already read it.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with the dashboard and usage statistics both off, Ray starts the dashboard's process, which asks cloud
    # metadata addresses where it is running. Nothing here needs that process.
    with mock.patch.object(node.Node, "start_api_server"):
        ray.init(address="local", include_dashboard=False, logging_level=logging.WARNING)
    return ray
