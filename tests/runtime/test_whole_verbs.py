"""Whatever cuts a verb short, the engine is in the old state or the new one, and says truly which."""

import itertools
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import lora
import rollout
import sleepwake
import weightsync
from lora.buffer.loaded import LoadedAdapter
from tests.support import engines, tiny
from tests.support.engines import adapter, request, same
from tests.support.watched import Watched
from weightsync.checkpoints.adapters import Checkpoints
from weightsync.checkpoints.folder import Draft

pytestmark = pytest.mark.filterwarnings("ignore:.*same digest")
ASK = request("ddpm", group_size=1, steps=1)
OURS = tuple(str(Path(package.__file__).parent) for package in (lora, rollout, sleepwake, weightsync))


def update(version, seed):
    return weightsync.pack(adapter("ddpm", seed), version=version)


@pytest.fixture(scope="module")
def truth():
    """What each digest makes."""
    with engines.engine("ddpm") as engine:
        made = {None: engine.generate(ASK)}
        for seed in range(2):
            engine.update_lora(update(seed, seed))
            made[adapter("ddpm", seed).digest] = engine.generate(ASK)
    assert not any(same(one, other) for one, other in itertools.combinations(made.values(), 2))
    return made


class CtrlC:
    """A real SIGINT before the line numbered `due` of ours, counted over all threads."""

    def __init__(self):
        self.due, self.lines = None, 0

    def handle(self, *_):
        if self.due:
            self.due = None
            raise KeyboardInterrupt

    def trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        self.lines += event == "line"
        if event == "line" and self.lines == self.due:
            # A thread misses a signal that comes just as it begins to wait, and Python 3.11 then spins in a traced one.
            for _ in range(5):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.002)
        return self.trace

    def during(self, verb, due):
        """Whether it was interrupted."""
        try:
            self.due, self.lines = due, 0
            sys.settrace(self.trace)
            verb()
            self.due = None
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False


@pytest.fixture
def ctrl_c():
    made = CtrlC()
    handler = signal.signal(signal.SIGINT, made.handle)
    threading.settrace(made.trace)
    yield made
    threading.settrace(None)
    signal.signal(signal.SIGINT, handler)


VERBS = {
    "update_lora": lambda engine: engine.update_lora(update(1, 1)),
    "remove_lora": lambda engine: engine.remove_lora("policy"),
    "sleep": lambda engine: engine.sleep(2, release_lora=True),
    "wake": lambda engine: engine.wake(),
    "generate": lambda engine: engine.generate(ASK),
}


@pytest.mark.slow
@pytest.mark.parametrize("verb", VERBS)
def test_ctrl_c_anywhere_in_a_verb(verb, ctrl_c, truth, tmp_path):
    engine, ends = engines.engine("ddpm", checkpoint_dir=tmp_path, sleep_dir=tmp_path), set()

    def attempt(due):
        engine.update_lora(update(0, 0), rewind=True)
        engine.sleep(2, release_lora=True) if verb == "wake" else engine.generate(
            request("ddpm", steps=1, adapter=None)
        )
        interrupted, lines = ctrl_c.during(lambda: VERBS[verb](engine), due), ctrl_c.lines
        status = engine.status()
        digest = status["adapters"].get("policy", {}).get("digest")
        assert (status["host_bytes"] < status["disk_bytes"]) == (status["level"] == 2)
        assert [Checkpoints(tmp_path).newest(name).digest for name in status["adapters"]] == [digest] * bool(digest)
        assert Checkpoints(tmp_path).names() == list(status["adapters"])
        engine.wake()
        batch = engine.generate(ASK)
        assert batch.digest == digest
        assert same(batch, truth[digest]), f"interrupted before line {due}"
        ends.add((interrupted, status["level"], digest))
        return lines

    lines = min(attempt(None), attempt(None))
    for due in {*range(1, 60, 5), *range(60, lines - 100, max(lines // 20, 1))}:
        attempt(due)
    assert len([end for end in ends if end[0]]) == (1 if verb == "generate" else 2)  # both the old state and the new


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_copy_over_the_old_values_that_fails_halfway_never_serves(error, truth, monkeypatch):
    def halfway(loaded, buffer):
        monkeypatch.undo()
        spoilt = buffer.clone()
        spoilt[len(buffer) // 2 :] = 0
        loaded.overwrite(spoilt)
        raise error

    pipeline = tiny.make("ddpm")
    manager = lora.Manager(pipeline)
    manager.add("policy", adapter("ddpm", 0))
    manager.activate("policy")
    monkeypatch.setattr(LoadedAdapter, "overwrite", halfway)
    with pytest.raises(error):
        manager.add("policy", adapter("ddpm", 1))
    batch = rollout.Engine(pipeline, device="cpu").generate(ASK)
    assert same(batch, truth[adapter("ddpm", 1).digest if manager.names() else None])


def test_an_engine_whose_copy_fails_halfway_serves_the_new_version_whole(truth, monkeypatch):
    def halfway(loaded, buffer):
        monkeypatch.undo()
        loaded.overwrite(torch.zeros_like(buffer))
        raise RuntimeError("the device failed")

    engine = engines.engine("ddpm", 0)
    monkeypatch.setattr(LoadedAdapter, "overwrite", halfway)
    receipt = engine.update_lora(update(1, 1))
    batch = engine.generate(ASK)
    assert (batch.version, batch.digest) == (1, receipt.digest)
    assert same(batch, truth[receipt.digest])


def test_a_timeout_bounds_the_wait_behind_a_request():
    watched = Watched()
    engine, late = watched.engine, r"timed out after 0\.1 s.*overtake=True"
    pending = watched.pause_in(1, lambda: engine.submit.generate(ASK))
    with pytest.raises(weightsync.UpdateError, match=late):
        engine.update_lora(update(1, 1), timeout=0.1)
    with pytest.raises(weightsync.UpdateError, match=late):
        engine.submit.update_lora(update(1, 1), timeout=0.1).result()
    watched.resume()
    assert (pending.result().version, engine.generate(ASK).version) == (0, 0)


def test_a_push_that_times_out_on_a_slow_disk_never_stands(tmp_path, monkeypatch):
    engine, written = engines.engine("ddpm", 0, checkpoint_dir=tmp_path), threading.Event()
    before, real = sorted(tmp_path.glob("*/*")), Draft.making
    monkeypatch.setattr(Draft, "making", lambda *arguments: written.wait(60) and real(*arguments))
    with pytest.raises(weightsync.UpdateError, match="checkpoint was still being written"):
        engine.update_lora(update(1, 1), timeout=2)
    written.set()
    assert engine.generate(ASK).version == 0
    assert sorted(tmp_path.glob("*/*")) == before


def test_wake_survives_a_cleaner_of_temporary_files(truth, tmp_path):
    engine = engines.engine("ddpm", sleep_dir=tmp_path / "weights")
    for _ in range(2):
        engine.sleep(2)
        shutil.rmtree(tmp_path / "weights", ignore_errors=True)
        engine.wake()
        assert same(engine.generate(ASK), truth[None])
