"""All that is particular to an accelerator: pinning, the side stream, and handing memory back."""

import contextlib
import ctypes
import functools
import warnings
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
import torch


def with_device_index(device: torch.device | str) -> torch.device:
    """Return `device` as its tensors will report it. The accelerator is not touched, as that could make a context."""
    device = torch.device(device)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count():
        index = torch.accelerator.current_device_index() if device.index is None else device.index
        return torch.device(device.type, index)
    return torch.empty(0, device=device).device


def in_use(device: torch.device) -> bool:
    """Tell whether torch holds memory on the device. Until then, even to ask for its stream could make a context."""
    return device.type != "cpu" and torch.accelerator.memory_reserved(device) > 0


def _current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make it the thread's device within the block, as every call on an accelerator here must.

    On CUDA, events and `synchronize` end by setting the old device, and other calls act on that one whichever they are
    about. Either makes a context there. This way back to it makes none.
    """
    return torch.accelerator.device_index(device.index)


def pins(device: torch.device) -> bool:
    """Tell whether host memory can be pinned for this kind of device."""
    return hasattr(getattr(torch, device.type, None), "cudart")


def pin(array: np.ndarray, device: torch.device) -> None:
    """Pin the array's own pages, as torch's pinned allocator rounds sizes up to a power of two and cannot share."""
    if not pins(device):
        return
    with _current(device):
        torch.accelerator.synchronize(device)  # with no room for a context, this raises and pinning can be tried again
        runtime = torch.get_device_module(device).cudart()
        status = int(runtime.cudaHostRegister(array.ctypes.data, array.nbytes, 1))  # 1: for every device
        if status == 0:
            weakref.finalize(array, _unpin, array.ctypes.data, device).atexit = False
            return
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=device)  # the next kernel reports the failure again, and clears it
    warnings.warn(f"could not pin host memory (CUDA error {status}), so waking will be slower", stacklevel=2)


def _unpin(address: int, device: torch.device) -> None:
    with _current(device):
        torch.get_device_module(device).cudart().cudaHostUnregister(address)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class Upload:
    """Host memory on its way to the device, beside whatever the device is computing.

    Call `wait()` before using the bytes: it holds the compute stream, not the host, until they are there. Neither
    side's memory can be freed before that, and an upload that is dropped waits by itself.
    """

    def __init__(self, sources: Sequence[torch.Tensor], device: torch.device) -> None:
        # Allocated on the compute stream, and so safe to free there. Its queued work may still use what these blocks
        # held before, so the copies wait for it.
        self.memory: list[torch.Tensor] = []
        with _current(device):
            side = _side_stream(device)
            try:
                self.memory.extend(torch.empty(len(source), dtype=torch.uint8, device=device) for source in sources)
                side.wait_stream(torch.accelerator.current_stream(device))
                with side:
                    for target, source in zip(self.memory, sources, strict=True):
                        target.copy_(source, non_blocking=True)
                self.wait = weakref.finalize(self, _land, device, self.memory, sources)
                self.wait.atexit = False
            except BaseException:
                side.synchronize()
                self.memory.clear()  # the traceback would keep them
                raise


def _land(device: torch.device, memory: list[torch.Tensor], sources: object) -> None:
    """Make the compute stream wait for an upload. `sources` is passed only to keep them alive until then."""
    with _current(device):
        torch.accelerator.current_stream(device).wait_stream(_side_stream(device))
    memory.clear()


def synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type != "cpu":
            with _current(device):
                torch.accelerator.synchronize(device)


def return_device_memory(devices: Iterable[torch.device]) -> None:
    """Release the freed blocks that torch keeps for itself, so that another process can have them."""
    for device in filter(in_use, devices):
        with _current(device):
            if device.type == "cuda":
                torch._C._cuda_clearCublasWorkspaces()  # each would hold on to the block that it was cut from
            torch.accelerator.empty_cache()


def return_host_memory() -> None:
    """Release the freed host memory that glibc keeps for itself."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
