"""A real head and worker node, with token authentication on."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import lora
from tests.support import tiny
from tests.support.cluster import eventually, require_ray

EXAMPLES = Path(__file__).parents[2] / "examples"
BIN = Path(sys.executable).parent
HEAD, DASHBOARD = "127.0.0.1:26379", "http://127.0.0.1:28265"
METRICS = ["http://127.0.0.1:28080", "http://127.0.0.1:28081"]


# `ray start` will not add a node while Ray is bound to loopback, so this goes through Ray's own test cluster.
NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
cluster.add_node(num_cpus=0, num_gpus=0, gcs_server_port=26379, include_dashboard=True, dashboard_port=28265,
                 metrics_export_port=28080, dashboard_agent_listen_port=28365)
cluster.add_node(num_cpus=2, num_gpus=2, metrics_export_port=28081, dashboard_agent_listen_port=28366)
sys.stdin.read()
cluster.shutdown()
"""

# Runs an example whose replicas take the pretend GPUs, but compute on the CPU.
ON_CPU = (
    "import functools, runpy, sys, rollout; "
    "rollout.launch = functools.partial(rollout.launch, device='cpu', gpus_per_replica=1); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def fetch(url, token=None):
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=10) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        return f"HTTP {error.code}"
    except OSError:
        return ""


@pytest.fixture(scope="module")
def cluster():
    """The head has no GPU and the worker has a pretend one, so replicas that ask for a share of it go there."""
    require_ray()
    token = secrets.token_hex(16)
    environment = os.environ | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "RAY_metrics_report_interval_ms": "500",
        "CUDA_VISIBLE_DEVICES": "98,99",  # no real card, whatever the machine has
    }
    with subprocess.Popen([sys.executable, "-c", NODES], env=environment, stdin=subprocess.PIPE) as nodes:
        eventually(lambda: nodes.poll() is not None or fetch(f"{DASHBOARD}/api/v0/nodes", token).count('"ALIVE"') == 2)
        assert nodes.poll() is None
        yield environment | {"RAY_ADDRESS": HEAD}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny.make("ddpm").save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


def run(environment, *command):
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_training_example_as_a_job(cluster, model, tmp_path):
    assert fetch(f"{DASHBOARD}/api/jobs/") == "HTTP 401"
    options = [f"--model={model}", "--iterations=3", "--replicas=2", f"--output={tmp_path}"]
    submit = [
        BIN / "ray",
        "job",
        "submit",
        "--working-dir",
        EXAMPLES,
        "--",
        "python",
        "-c",
        ON_CPU,
        "train.py",
        *options,
    ]
    log = run(cluster | {"RAY_ADDRESS": DASHBOARD}, *submit)
    assert re.findall(r"version (\d) .* ratio gap (\S+)", log) == [("0", "0"), ("1", "0"), ("2", "0")]
    assert lora.Adapter.load(tmp_path).ranks


@pytest.mark.slow
def test_an_fsdp2_trainer_shares_bundles_with_the_engines(cluster, model):
    log = run(cluster, sys.executable, "-c", ON_CPU, EXAMPLES / "fsdp_trainer.py", f"--model={model}", "--iterations=3")
    rows = re.findall(r"rank (\d)  version (\d)  digest (\w+) .* ratio gap (\S+)", log)
    assert [(rank, version, gap) for rank, version, _, gap in rows] == [(r, v, "0") for r in "01" for v in "012"]
    assert len({(version, digest) for _, version, digest, _ in rows}) == len({digest for _, _, digest, _ in rows}) == 3


DRIVER = """
import contextlib, sys, ray, rollout, torch, weightsync
from tests.support import engines
with rollout.launch(sys.argv[1], replicas=2, gpus_per_replica=0.25, device="cpu", name="watched") as group:
    group.update_lora(weightsync.publish(engines.adapter("ddpm", r=256), version=7))
    with contextlib.suppress(weightsync.UpdateError):
        group.update_lora(weightsync.publish(engines.adapter("ddpm"), version=6))
    group.update_weights(weightsync.pack_weights({"conv_out.bias": torch.zeros(3)}, version=5))
    group.generate(engines.request("ddpm"))
    here = ray.get_runtime_context().get_node_id()
    elsewhere = [replica["node"] != here for replica in group.status()["replicas"]]
    print("READY", elsewhere, ray.available_resources()["GPU"], engines.adapter("ddpm", r=256).nbytes, flush=True)
    sys.stdin.read()
"""


def test_fractional_gpus_status_and_metrics(cluster, model):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DRIVER, model], env=cluster, **pipes) as driver:
        ready = next(line for line in driver.stdout if line.startswith("READY"))
        assert ready.startswith("READY [True, True] 1.5 ")
        assert re.findall(r"watched +(\d) .* awake +policy +7 ", run(cluster, BIN / "lorasync", "status")) == ["0", "1"]
        token = cluster["RAY_AUTH_TOKEN"]
        wanted = [
            r'ray_lorasync_adapter_version\{.*group="watched".*\} 7',
            rf'ray_lorasync_update_bytes(_total)?\{{.*group="watched".*\}} ({ready.split()[-1]}|\d\.\d+e)',
            r'ray_lorasync_weights_version\{.*group="watched".*\} 5',
            r'ray_lorasync_weights_bytes(_total)?\{.*group="watched".*\} 12',
            r'ray_lorasync_refusals(_total)?\{.*error="UpdateError".*\} 1',
            r'ray_lorasync_phase_seconds_count\{.*group="watched".*phase="generate".*\} 1',
            r'ray_lorasync_memory_bytes\{.*place="host"',
        ]
        seen = set()

        def missing():
            seen.update(line for url in METRICS for line in fetch(url, token).splitlines() if "watched" in line)
            return [pattern for pattern in wanted if not any(re.search(pattern, line) for line in seen)]

        with contextlib.suppress(AssertionError):  # the next line says what is missing
            eventually(lambda: not missing(), 40)
        assert not missing(), [line[:40] + line[-120:] for line in seen if "_bucket" not in line]
        driver.stdin.close()
    assert driver.returncode == 0
