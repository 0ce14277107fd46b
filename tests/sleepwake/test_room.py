"""A model is shared whole or not at all, and never in the room that Ray's object store has yet to write."""

import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from sleepwake import Sleeper, chunk, shared_memory
from sleepwake.sleeper import host_copy_of

LAYER = 128 * 128 * 4
SIZE = 8 * LAYER


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8))).requires_grad_(False)


@pytest.fixture
def shm(tmp_path, monkeypatch):
    """A folder that reports itself as a file system of `size` bytes, in which Ray has a sparse file."""
    folder = tmp_path / "shm"
    folder.mkdir()
    state = types.SimpleNamespace(size=0, used=lambda: sum(path.stat().st_size for path in folder.iterdir()))
    store = tmp_path / "plasma"
    store.touch()
    state.promise = lambda nbytes: os.truncate(store, nbytes)
    monkeypatch.setattr(chunk, "SHARED_MEMORY", folder)
    monkeypatch.setattr(chunk, "CHUNK_BYTES", LAYER)
    monkeypatch.setattr(shared_memory, "_object_stores", lambda: [store.stat()])
    monkeypatch.setattr(
        os,
        "statvfs",
        lambda _: types.SimpleNamespace(f_frsize=1, f_blocks=state.size, f_bavail=state.size - state.used()),
    )
    return state


def asleep(seed=0, level=1, **options):
    sleeper = Sleeper(made := model(seed), **options)
    sleeper.sleep(level)
    torch.testing.assert_close(made.state_dict(), model(seed).state_dict(), rtol=0, atol=0)
    return sleeper


@pytest.mark.parametrize(("size", "promised", "used"), [(0.9, 0, 0), (1.1, 0, 1), (2, 1, 0), (2.2, 1, 1)])
def test_all_or_nothing_at_each_level(shm, size, promised, used, tmp_path, caplog):
    shm.size = int(size * SIZE)
    shm.promise(promised * SIZE)
    sleeper = asleep(directory=tmp_path / "disk")
    assert shm.used() == used * SIZE
    assert ("a host copy of its own" in caplog.text) == (not used)
    sleeper.sleep(2)
    sleeper.wake()
    assert shm.used() == used * SIZE


def test_a_twin_needs_no_room_and_another_model_of_its_shape_takes_none(shm, tmp_path, caplog):
    shm.size = int(1.1 * SIZE)
    first, twin = asleep(), asleep(directory=tmp_path / "disk")
    twin.sleep(2)
    twin.wake()
    first.close()
    assert (shm.used(), caplog.text) == (SIZE, "")
    shm.size = int(1.6 * SIZE)
    other = asleep(seed=1)
    assert (shm.used(), other.memory()["host"]) == (SIZE, SIZE)


def test_if_the_room_goes_after_the_decision_what_was_taken_is_given_back(shm, monkeypatch, caplog):
    shm.size, decide = 2 * SIZE, chunk.fits_in_shared_memory

    def then_ray_starts(chunks):
        answer = decide(chunks)
        shm.promise(3 * SIZE // 2)
        return answer

    monkeypatch.setattr(chunk, "fits_in_shared_memory", then_ray_starts)
    sleeper = asleep()
    assert (shm.used(), sleeper.memory()["host"]) == (0, SIZE)
    assert "a host copy of its own" in caplog.text


def test_twins_that_sleep_at_once_share_a_model_that_fits_once(shm, monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_BYTES", SIZE)
    monkeypatch.setattr(chunk, "fits_in_shared_memory", lambda _: True)  # both have decided before either has begun
    shm.size, read = int(1.1 * SIZE), chunk.Chunk._laid_out
    first, second = Sleeper(model()), Sleeper(model())
    with ThreadPoolExecutor(1) as pool:
        later, waiting = [], threading.Event()

        def reading(one, bytes_of):
            if threading.current_thread() is threading.main_thread():
                later.append(pool.submit(second.sleep))
                assert waiting.wait(60)
            yield from read(one, bytes_of)

        monkeypatch.setattr(chunk.Chunk, "_laid_out", reading)
        monkeypatch.setattr(chunk, "time", types.SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: waiting.set()))
        first.sleep()
        later[0].result()
    assert shm.used() == SIZE
    assert not any(one.private for sleeper in (first, second) for one in host_copy_of(sleeper))


def test_a_real_object_store_is_found_and_counted_by_what_it_has_not_written(ray):
    size = ray.cluster_resources()["object_store_memory"]
    held = ray.put(np.ones(64 << 20, np.uint8))
    stores = [(file.st_size, 512 * file.st_blocks) for file in shared_memory._object_stores()]
    assert any(abs(whole - size) < 1 << 20 and 64 << 20 <= written < size / 2 for whole, written in stores), held
    assert shared_memory.room_in(chunk.SHARED_MEMORY).promised > size / 2
