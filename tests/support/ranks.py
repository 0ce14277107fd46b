"""Running a program on two gloo ranks."""

import os
import subprocess
import sys

from tests.support.cluster import require_loopback


def torchrun(*arguments, timeout=800, **variables):
    """Its output. A deadlock is a failure, by the process group's own timeout or by this one."""
    require_loopback()
    port = 29517 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))  # one for each test process
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *launcher, *map(str, arguments)], env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # which, unlike a kill, ends the ranks too
    assert process.returncode == 0, output + errors[-8000:]
    assert "ReplayMismatch" not in errors, errors[-8000:]
    return output
