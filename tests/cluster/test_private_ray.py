"""Two ranks of one job, of which the first launches a group on a private Ray and then ends before the second."""

import json
import os
import subprocess
import sys
import types

import psutil
import pytest

from tests.support.cluster import ended, eventually, require_ray

pytestmark = pytest.mark.cluster

RANKS_OWN = {
    "WORLD_SIZE": "2",
    "LOCAL_RANK": "0",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29400",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
    "SLURM_PROCID": "0",
}

RANK = """
import json, os, signal, sys, threading
import torch
import rollout
from rollout.sampling.precision import Precision
from tests.support import engines
from weightsync.on_ray.connection import imported_ray

def tell(value):
    print("told", json.dumps(value), flush=True)

def settings():
    own = {"handler": signal.getsignal(signal.SIGTERM), "group": torch.distributed.group.WORLD, "job": os.getpgrp()}
    return {**os.environ, **own, "torch": Precision.current(), "seed": torch.get_rng_state().tolist()}

def launch():
    global group
    group = rollout.launch(engines.factory("ddpm"), name="shared", threads=2)

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
signal.signal(signal.SIGTERM, lambda *_: sys.exit("pre-empted"))
before = settings()
ray = imported_ray()
# As on a machine with a network, whose own address is not the one on which a private Ray listens.
ray._private.services.node_ip_address_from_perspective = lambda _=None: "127.0.0.2"
if rank == 0:
    thread = threading.Thread(target=launch)  # it ends long before the group does
    thread.start()
    thread.join()
else:
    group = rollout.connect("shared", wait=240)
batch = group.generate(engines.request("ddpm"))
published = ray.put(bytes(1 << 20))
after = settings()
changed = [name for name in before | after if before.get(name) != after.get(name)]
tell({"changed": changed, "address": group.address, "replica": group.status()["replicas"][0]["pid"]})
sys.stdin.readline()
if rank == 1:
    try:
        group.status()
    except RuntimeError as error:
        tell([str(error), len(ray.get(published))])
"""


def told(process):
    return next(json.loads(line.removeprefix("told")) for line in process.stdout if line.startswith("told"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Still inside the wrapper's network namespace, but without the switches that it and Ray have set."""
    require_ray()
    switches = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "RAY_CLIENT_MODE")
    plain = {name: value for name, value in os.environ.items() if name not in switches}
    plain |= RANKS_OWN | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", RANK, tmp_path_factory.mktemp("job") / "store"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, env=plain | {"RANK": "0"}, **pipes) as first,
        subprocess.Popen(command, env=plain | {"RANK": "1"}, **pipes) as second,
    ):
        try:
            reports = told(first), told(second)
            started = psutil.Process(first.pid).children(recursive=True)
            yield types.SimpleNamespace(ranks=(first, second), reports=reports, started=started)
        finally:
            first.kill()
            second.kill()


def test_it_listens_on_loopback_alone_and_runs_no_dashboard(job):
    ours = [one for one in [*job.started, *(psutil.Process(rank.pid) for rank in job.ranks)] if not ended(one.pid)]
    listening = {one.laddr.ip for process in ours for one in process.net_connections() if one.status == "LISTEN"}
    assert listening
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not [part for process in ours for part in process.cmdline() if part.endswith("dashboard.py")]


def test_launch_and_connect_change_nothing_of_the_ranks(job):
    assert [report["changed"] for report in job.reports] == [[], []]


def test_ray_inherits_no_variable_of_the_rank(job):
    (raylet,) = [process for process in job.started if not ended(process.pid) and process.name() == "raylet"]
    assert "PYTHONPATH" in raylet.environ()
    assert not raylet.environ().keys() & {"RANK", *RANKS_OWN}


def test_a_process_without_the_users_token_cannot_join(job, tmp_path):
    command = [sys.executable, "-c", "import ray, sys; ray.init(sys.argv[1])", job.reports[0]["address"]]
    strangers = os.environ | {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": b"another user's".hex()}
    done = subprocess.run(command, env=strangers, capture_output=True, text=True, timeout=120)
    assert done.returncode
    assert "AuthenticationError" in done.stderr
    assert not os.stat(os.path.expanduser("~/.ray/auth_token")).st_mode & 0o077


def test_the_group_ends_with_its_launcher_and_ray_with_the_last_rank(job):
    """This ends the job, so it comes last."""
    first, second = job.ranks
    first.stdin.close()
    assert first.wait(120) == 0
    eventually(lambda: ended(job.reports[0]["replica"]), 30)
    second.stdin.close()
    error, nbytes = told(second)
    assert ("group is closed" in error, nbytes, second.wait(120)) == (True, 1 << 20, 0)
    eventually(lambda: all(ended(process.pid) for process in job.started), 60)
