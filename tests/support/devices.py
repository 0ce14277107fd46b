"""The accelerators that tests run on, and one way to read their memory."""

import contextlib
import functools
import gc
import shutil

import pytest
import torch

from tests.support.needs import unavailable


@functools.cache
def sim():
    """The simulated device's module, or None. It would displace a real accelerator, so those get it in another run."""
    if torch.cuda.is_available() or not shutil.which("g++"):
        return None
    from tests.support import simdevice

    return simdevice


def skip_unless(name):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if name == "sim" and sim() is None:
        if torch.cuda.is_available():
            pytest.skip("CUDA is the accelerator in this run")
        require_compiler()


def require_compiler():
    if not shutil.which("g++"):
        unavailable("no g++ to build simdevice")


def allocated():
    gc.collect()
    if torch.cuda.is_available():
        torch._C._cuda_clearCublasWorkspaces()
    return torch.accelerator.memory_allocated()


def peak(work):
    """The most device memory in use during `work()`, beyond what was before."""
    before = allocated()
    torch.accelerator.reset_peak_memory_stats()
    work()
    return torch.accelerator.max_memory_allocated() - before


def counted(work):
    """The simulated device's copies and kernels during `work()`."""
    before = sim().counters()
    work()
    return sim().counters() - before


@contextlib.contextmanager
def room_for(nbytes):
    """The simulated device has only this much more memory."""
    sim().set_capacity(allocated() + nbytes)
    try:
        yield
    finally:
        sim().set_capacity(1 << 40)
