import json
import os
import subprocess
import sys

import pytest

from tests.support.cluster import require_ray, without_gpus

PRIVATE = """
import json, psutil, rollout
from tests.support import engines
with rollout.launch(engines.factory("ddpm")):
    ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = {one.laddr.ip for process in ours for one in process.net_connections() if one.status == "LISTEN"}
    dashboards = [part for process in ours for part in process.cmdline() if part.endswith("dashboard.py")]
print(json.dumps([list(listening), dashboards]))
"""


@pytest.mark.cluster
def test_a_private_ray_listens_on_loopback_alone_and_runs_no_dashboard():
    """Still inside the wrapper's network namespace, but without the switch that the wrapper sets for Ray."""
    require_ray()
    with without_gpus():
        plain = {name: value for name, value in os.environ.items() if name != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
    done = subprocess.run([sys.executable, "-c", PRIVATE], env=plain, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    listening, dashboards = json.loads(done.stdout.splitlines()[-1])
    assert listening
    assert set(listening) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not dashboards
