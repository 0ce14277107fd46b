"""All that is particular to an accelerator: pinning, the side stream, and handing memory back."""

import contextlib
import ctypes
import functools
import warnings
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
import torch


def pins(device: torch.device) -> bool:
    return device.type == "cuda"


def pin(array: np.ndarray, device: torch.device) -> None:
    """Register our own pages, as torch's pinned allocator rounds sizes up to a power of two and cannot share."""
    if not pins(device):
        return
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device):
        status = int(runtime.cudaHostRegister(array.ctypes.data, array.nbytes, 1))  # 1: for every device
        if status == 0:
            weakref.finalize(array, runtime.cudaHostUnregister, array.ctypes.data).atexit = False
            return
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=device)  # the next kernel reports the failure again, and clears it
    warnings.warn(f"could not pin host memory (CUDA error {status}), so waking will be slower", stacklevel=2)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class Upload:
    """Host memory on its way to the device, beside whatever the device is computing."""

    def __init__(self, sources: Sequence[torch.Tensor], device: torch.device) -> None:
        self._device = device
        # Allocated on the compute stream, and so safe to free there. Its queued work may still use what these blocks
        # held before, so the copies wait for it.
        self.memory: list[torch.Tensor] = []
        try:
            self.memory.extend(torch.empty(len(source), dtype=torch.uint8, device=device) for source in sources)
        except BaseException:
            self.memory.clear()  # the traceback would keep them
            raise
        side = _side_stream(device)
        side.wait_stream(torch.accelerator.current_stream(device))
        with side:
            for target, source in zip(self.memory, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._done: torch.Event | None = side.record_event()

    def wait(self) -> None:
        """Hold the compute stream, not the host, until the bytes are there. Call it before using or freeing them."""
        if self._done is not None:
            torch.accelerator.current_stream(self._device).wait_event(self._done)
            self._done = None


def synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)


def return_device_memory(devices: Iterable[torch.device]) -> None:
    """Torch keeps freed blocks for itself; another process can have them only after this."""
    kinds = {device.type for device in devices} - {"cpu"}
    if "cuda" in kinds:
        torch._C._cuda_clearCublasWorkspaces()  # each would hold on to the block that it was cut from
    if kinds:
        torch.accelerator.empty_cache()


def return_host_memory() -> None:
    """glibc does the same with freed host memory."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
