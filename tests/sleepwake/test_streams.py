"""Uploads and pinning on the simulated device, with proof that the device would notice each mistake."""

import gc
import mmap

import numpy as np
import pytest
import torch

from sleepwake import Sleeper, transfer
from tests.support import devices, engines
from tests.support.devices import counted
from tests.support.memory import Awkward


@pytest.fixture
def source(sim):
    array = np.frombuffer(mmap.mmap(-1, 4096), np.uint8)
    array[:] = 7
    transfer.pin(array, torch.device(sim))
    return torch.from_numpy(array)


def begin_copy(source, wait_for_compute=True):
    target, side = torch.empty(len(source), dtype=torch.uint8, device="sim"), torch.Stream("sim")
    if wait_for_compute:
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        return target.copy_(source, non_blocking=True), side.record_event()


def test_a_side_stream_lands_only_what_has_been_waited_for(source):
    (first, done), (second, _) = begin_copy(source), begin_copy(source)
    assert not done.query()
    assert (first.cpu() != 7).all()
    torch.accelerator.current_stream().wait_event(done)
    assert (first.cpu() == 7).all()
    assert (second.cpu() != 7).all()
    torch.accelerator.synchronize()
    assert (second.cpu() == 7).all()


def test_each_race_is_an_error(source):
    with pytest.raises(RuntimeError, match="queued work may still use"):
        begin_copy(source, wait_for_compute=False)
    begin_copy(source)
    with pytest.raises(RuntimeError, match="freed with a copy in flight"):
        torch.accelerator.synchronize()
    runtime, (_target, _) = torch.sim.cudart(), begin_copy(source)
    assert runtime.cudaHostRegister(source.data_ptr() + 64, 64, 1) == 712
    runtime.cudaHostUnregister(source.data_ptr())
    with pytest.raises(RuntimeError, match="unpinned with a copy in flight"):
        torch.accelerator.synchronize()


def test_an_upload_that_is_dropped_waits_by_itself(sim, source):
    upload = transfer.Upload([source], torch.device(sim))
    target = upload.memory[0]
    del upload
    assert (target.cpu() == 7).all()


def test_offloading_without_its_wait_would_be_caught(sim, monkeypatch):
    ask = engines.request("flux", steps=2, group_size=1)
    engine = engines.engine("flux", device=sim, offload="layerwise")
    engine.generate(ask)  # which pins, and waits for the device to do so
    monkeypatch.setattr(transfer, "_land", lambda *_: None)
    with pytest.raises(RuntimeError, match=r"copy in flight|has changed"):
        engine.generate(ask)
    monkeypatch.undo()
    engine.close()


@pytest.mark.parametrize("shared", [True, False])
def test_every_upload_is_pinned_and_the_pages_are_unpinned_with_their_last_use(sim, shared, tmp_path, monkeypatch):
    if not shared:
        monkeypatch.setattr("sleepwake.chunk.SHARED_MEMORY", tmp_path / "none")
    gc.collect()
    before, sleeper = devices.sim().pinned_bytes(), Sleeper(Awkward(sim), directory=tmp_path)
    for level in (1, 2, 1):
        sleeper.sleep(level)
        assert level == 1 or devices.sim().pinned_bytes() == before
        copies = counted(sleeper.wake)
        assert (copies.unpinned_bytes, copies.to_device_bytes) == (0, devices.sim().pinned_bytes() - before)
    sleeper.close()
    assert devices.sim().pinned_bytes() == before
