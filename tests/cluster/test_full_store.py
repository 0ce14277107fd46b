"""Weights that do not fit an object store which cannot spill them. `test_nodes.py` has a store that can."""

import asyncio

import pytest
import torch

import weightsync
from rollout.cluster.on_ray.store import RayStore
from tests.support.cluster import eventually, require_ray, stored_bytes
from weightsync.on_ray.private_ray import without_dashboard

MIB = 1 << 20


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    """It takes its disk for full."""
    ray, folder = require_ray(), str(tmp_path_factory.mktemp("spilled"))
    options = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 80 * MIB}
    config = {"local_fs_capacity_threshold": 1e-9, "oom_grace_period_s": 0}
    with without_dashboard():
        ray.init("local", object_spilling_directory=folder, _system_config=config, **options)
    yield ray
    ray.shutdown()


def published(mebibytes):
    return weightsync.publish_weights({"weight": torch.zeros(mebibytes * MIB, dtype=torch.uint8)}, version=1)


def test_a_publisher_is_refused_and_its_error_holds_no_bucket(ray):
    with pytest.raises(weightsync.UpdateError, match=r"object store is full.*object_store_memory") as raised:
        published(240)
    eventually(lambda: stored_bytes(ray) == 0, 10)
    assert raised.traceback


def test_a_group_with_no_room_for_its_own_copy_refuses(ray):
    store = RayStore("another process", None, False)
    with pytest.raises(weightsync.UpdateError, match="object store is full"):
        asyncio.run(store.keep(published(60), 30))
