"""What the host copy asks of the system: descriptors, locks and mappings."""

import contextlib
import errno
import fcntl
import os
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

from sleepwake import Sleeper, chunk
from sleepwake.sleeper import host_copy_of
from tests.support.memory import Awkward

X = torch.linspace(-1, 1, 64)


def open_files():
    return [int(name) for name in os.listdir("/proc/self/fd")]


def layers(count, monkeypatch):
    """A chunk for each."""
    monkeypatch.setattr(chunk, "CHUNK_BYTES", 64 * 64 * 4)
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(count))).requires_grad_(False)


def test_a_chunk_holds_one_descriptor_for_each_level(device, tmp_path, monkeypatch):
    model = layers(6, monkeypatch).to(device)
    before = len(open_files())
    with contextlib.closing(Sleeper(model, directory=tmp_path)) as sleeper:
        for level in (1, 2):
            sleeper.sleep(level)
            sleeper.wake()
            assert len(open_files()) - before <= 6 * level


def test_a_model_with_more_chunks_than_the_soft_limit_of_open_files(tmp_path, monkeypatch):
    limits, soft = resource.getrlimit(resource.RLIMIT_NOFILE), len(open_files()) + 8
    model = layers(8, monkeypatch)
    expected = model(X)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, limits[1]))
    try:
        with contextlib.closing(Sleeper(model, directory=tmp_path)) as sleeper:
            sleeper.sleep(2)
            sleeper.wake()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert model(X).equal(expected)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_level_two_on_a_disk_with_no_locks_leaves_no_file_at_any_time(code, tmp_path, monkeypatch):
    real = fcntl.flock

    def flock(descriptor, operation):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(tmp_path)):
            raise OSError(code, os.strerror(code))
        real(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    model = Awkward()
    expected = model(X)
    with contextlib.closing(Sleeper(model, directory=tmp_path)) as sleeper:
        for _ in range(2):
            sleeper.sleep(2)
            assert (sleeper.memory()["host"], list(tmp_path.iterdir())) == (0, [])
            sleeper.wake()
            assert model(X).equal(expected)


@pytest.mark.parametrize("in_shared_memory", [False, True])
def test_pinned_pages_are_mapped_shared_so_that_a_fork_copies_none(device, in_shared_memory, tmp_path, monkeypatch):
    if not in_shared_memory:
        monkeypatch.setattr(chunk, "SHARED_MEMORY", tmp_path / "none")
    sleeper = Sleeper(Awkward(device))
    sleeper.sleep()
    sleeper.wake()
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    modes = {int(addresses.partition("-")[0], 16): mode for addresses, mode, *_ in mappings}
    assert {modes.get(one.pinned().data_ptr()) for one in host_copy_of(sleeper) if one.is_pinned} == {"rw-s"}
