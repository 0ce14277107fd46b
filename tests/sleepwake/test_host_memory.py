"""Measured on whole processes, whose memory nothing else disturbs."""

import contextlib
import subprocess
import sys

import pytest

from sleepwake import Sleeper
from tests.support.memory import Awkward, host_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SIZE = 200 * 512 * 512 * 4
PROGRAM = """
import sys, torch, sleepwake
sleepwake.Sleeper(torch.nn.Linear(1, 1)).sleep()
torch.nn.Linear(512, 512).weight.sum()
print(flush=True)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""
BUILD = (
    "torch.manual_seed(0); "
    "model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(200))).requires_grad_(False); "
    "sleeper = sleepwake.Sleeper(model, directory={!r}); weights = lambda: sum(w.sum() for w in model.parameters()); "
    "first = weights()"
)


@contextlib.contextmanager
def processes(count):
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", PROGRAM], **pipes)) for _ in range(count)
        ]
        assert all(process.stdout.readline() for process in started)
        yield started


def run(started, line):
    for process in started:
        print(line, file=process.stdin, flush=True)
    assert all(process.stdout.readline() for process in started)


@pytest.mark.slow
def test_level_two_returns_resident_memory(tmp_path):
    with processes(1) as started:
        run(started, BUILD.format(str(tmp_path)))
        for _ in range(2):
            awake = host_memory("Rss", started[0].pid)
            run(started, "sleeper.sleep(2)")
            assert awake - host_memory("Rss", started[0].pid) >= 0.9 * SIZE
            run(started, "sleeper.wake(); assert weights() == first")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_four_replicas_share_one_host_copy(tmp_path):
    with processes(4) as started:
        before = sum(host_memory("Pss", process.pid) for process in started)
        run(started, BUILD.format(str(tmp_path)))
        for level in (1, 2):
            run(started, f"sleeper.sleep({level}); sleeper.wake(); assert weights() == first")
            assert 0.9 * SIZE <= sum(host_memory("Pss", process.pid) for process in started) - before <= 1.2 * SIZE
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1.05 * SIZE


@pytest.mark.slow
def test_what_a_killed_process_left_is_swept(tmp_path):
    with processes(1) as started:
        run(started, BUILD.format(str(tmp_path)) + "; sleeper.sleep(2)")
        Sleeper(Awkward(), directory=tmp_path)
        assert list(tmp_path.iterdir())
        started[0].kill()
    Sleeper(Awkward(), directory=tmp_path)
    assert not list(tmp_path.iterdir())
