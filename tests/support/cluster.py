"""Ray for tests. It is only ever started inside `loopback-only`."""

import contextlib
import os
import time
from pathlib import Path

import psutil
import pytest

from tests.support.needs import require_module, unavailable


def require_loopback():
    if (
        os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0"
        or not (Path.home() / "ray_bootstrap_config.yaml").exists()
    ):
        unavailable("Ray and vLLM tests run under tests/support/bin/loopback-only, as `make test` arranges")


def require_ray():
    require_loopback()
    return require_module("ray")


@contextlib.contextmanager
def without_gpus():
    """Processes started inside see no GPU, so a Ray among them counts none and its replicas run on the CPU.

    Groups then fit any machine, and give what the tests' CPU engines give. Do not use torch's CUDA inside: it reads the
    variable once for the whole process.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@contextlib.contextmanager
def private_ray():
    from weightsync.on_ray.connection import connected_ray

    require_ray()
    with without_gpus():
        ray = connected_ray()
    try:
        yield ray
    finally:
        ray.shutdown()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def healthy(group):
    return eventually(lambda: (status := group.status()) and all("pid" in one for one in status["replicas"]) and status)


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(pid):
    """A process of the test's own Ray."""
    psutil.Process(pid).kill()
    eventually(lambda: ended(pid))


def stored_bytes(ray):
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return get_memory_info_reply(state).store_stats.object_store_bytes_used


def weights_files(pid):
    """The folder and inode of each file of weights that a process of the test's own Ray holds."""
    found = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if (path := link.readlink()).name.startswith("lorasync-weights"):
                found.add((str(path.parent), link.stat().st_ino))
    return found


def waiting(controls, count):
    """The processes of `workers.controlled` that have been held, once there are that many."""
    paths = eventually(lambda: len(found := list(controls.glob("waiting-*"))) >= count and found)
    return [int(path.name.partition("-")[2]) for path in paths]


def of_each(group, key):
    return [replica.get(key) for replica in group.status()["replicas"]]


def coordinator_pid(ray, group):
    return ray.get(ray.get_actor(group.name, namespace="lorasync").__ray_call__.remote(lambda _: os.getpid()))
