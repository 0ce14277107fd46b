"""Whatever has happened to an engine, it gives what a fresh one gives for the last version that it accepted."""

import contextlib
import dataclasses
import functools
import gc
import os
import sys

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import lora
import rollout
from tests.support import engines
from tests.support.adapters import adapter_for, net
from tests.support.devices import allocated, room_for
from tests.support.engines import adapter, request, same
from tests.support.memory import host_memory
from tests.support.needs import soak_unless
from weightsync import UpdateError, pack

pytestmark = pytest.mark.filterwarnings("ignore:.*same digest")
ASK = request("sd", False, prompts=["a"], group_size=1, steps=2)
ROOM = st.none() | st.integers(0, 600_000)


@functools.cache
def fresh_output(which):
    engine = engines.engine("sd", device="sim")
    if which:
        engine.update_lora(pack(adapter("sd", *which), version=0))
    return engine.generate(ASK)


@contextlib.contextmanager
def perhaps_out_of_memory(room):
    with contextlib.nullcontext() if room is None else room_for(room):
        try:
            yield
        except torch.OutOfMemoryError:
            assert room is not None


class Life(RuleBasedStateMachine):
    def __init__(self, **options):
        super().__init__()
        self.engine = engines.engine("sd", device="sim", **options)
        self.asleep, self.version, self.which = False, None, None

    @rule(level=st.sampled_from([1, 2]), release=st.booleans())
    def sleep(self, level, release):
        self.engine.sleep(level, release_lora=release)
        self.asleep = True

    @rule(room=ROOM)
    def wake(self, room):
        with perhaps_out_of_memory(room):
            self.engine.wake()
            self.asleep = False

    @rule(which=st.tuples(st.integers(0, 1), st.sampled_from([2, 8])), full=st.booleans())
    def push(self, which, full):
        self.version, self.which = (self.version or 0) + 1, which
        with room_for(0 if full else 1 << 30):
            self.engine.update_lora(pack(adapter("sd", *which), version=self.version))

    @rule(kind=st.sampled_from(["foreign", "corrupt", "stale"]))
    def bad_push(self, kind):
        update = pack(
            adapter_for(net()) if kind == "foreign" else adapter("sd", 2), version=0 if kind == "stale" else 999
        )
        if kind == "corrupt" or (kind == "stale" and self.version is None):
            update = dataclasses.replace(update, buffer=update.buffer[::-1].copy())
        with pytest.raises((UpdateError, lora.AdapterError)):
            self.engine.update_lora(update)

    @rule(room=ROOM)
    def generate(self, room):
        expected = fresh_output(self.which)
        with pytest.raises(rollout.EngineAsleep) if self.asleep else perhaps_out_of_memory(room):
            batch = self.engine.generate(ASK)
            assert same(batch, expected)
            assert batch.version == self.version

    @invariant()
    def status_is_true(self):
        status = self.engine.status()
        assert (status["state"] == "asleep") == self.asleep
        assert status["adapters"].get("policy", {}).get("version") == self.version
        assert not self.asleep or status["device_bytes"] == status["lora_device_bytes"]

    def teardown(self):
        self.wake(None)
        self.generate(None)
        self.engine.close()


@pytest.mark.slow
@pytest.mark.parametrize("offload", soak_unless(["none", "model", "layerwise"], "model".__eq__))
def test_any_sequence_gives_a_fresh_engines_output(sim, offload, tmp_path):
    quick = settings(max_examples=8, stateful_step_count=16)
    run_state_machine_as_test(lambda: Life(offload=offload, sleep_dir=tmp_path), settings=quick)


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_levels_off_over_a_thousand_cycles(device, tmp_path):
    engine, readings = engines.engine("ddpm", device=device, sleep_dir=tmp_path), []
    for version in range(1000):
        engine.sleep(2 if version % 10 == 0 else 1, release_lora=version % 5 == 0)
        engine.update_lora(pack(adapter("ddpm", version % 2, r=4 if version % 4 else 32), version=version))
        engine.wake()
        assert engine.generate(request("ddpm", steps=1, group_size=1, seed=version)).version == version
        if version in (199, 999):
            readings.append((allocated(), len(os.listdir("/proc/self/fd")), len(gc.get_objects()), host_memory("Rss")))
    (device_bytes, files, objects, resident), later = readings
    assert later[:2] == (device_bytes, files)
    assert later[2] - objects < 400  # under one for every two cycles
    assert later[3] - resident < 8 << 20
