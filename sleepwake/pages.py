"""Files in memory, their mappings, and which pages of a mapping have been written to.

Python's own `mmap` keeps a descriptor open for each mapping, and a large model has hundreds. Some builds of Python also
lack `os.memfd_create`.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_PAGE_MAP = "/proc/self/pagemap"


def memory_file() -> int:
    """The descriptor of an empty file that has no name, and takes no room in /dev/shm."""
    return _checked(_libc.memfd_create(b"lorasync-weights", 1))  # 1: closed on exec


def write_all(descriptor: int, blocks: Iterable[np.ndarray]) -> None:
    """Append the blocks. For a file in memory that takes half the time of faulting pages in through a mapping."""
    with open(descriptor, "wb", closefd=False) as stream:
        stream.writelines(block.data for block in blocks)


def mapped(descriptor: int, nbytes: int, *, shared: bool = False) -> np.ndarray:
    """A file's bytes, which outlive the descriptor. Unless they are `shared`, a write to them reaches nobody else."""
    flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE
    address = _checked(_libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0))
    memory = (ctypes.c_uint8 * nbytes).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, nbytes).atexit = False
    return np.frombuffer(memory, dtype=np.uint8)  # type: ignore[call-overload]


class WrittenPages:
    """The pages of a private mapping, between two addresses, that may have been written to.

    Linux copies such a page at its first write, and its page map tells copies from the file's own. So none is read.
    """

    def __init__(self, start: int, stop: int) -> None:
        self._first = start // mmap.PAGESIZE
        count = (stop - 1) // mmap.PAGESIZE + 1 - self._first
        try:
            with open(_PAGE_MAP, "rb", buffering=0) as stream:
                entries = np.frombuffer(os.pread(stream.fileno(), 8 * count, 8 * self._first), dtype=np.uint64)
        except OSError:  # some sandboxes have none
            self._written = np.ones(count, dtype=bool)
        else:
            state = entries >> np.uint64(61)
            self._written = (state == 0b100) | (state == 0b010)  # in memory or in swap, and not the file's

    def any_between(self, start: int, stop: int) -> bool:
        first, last = start // mmap.PAGESIZE, (stop - 1) // mmap.PAGESIZE
        return bool(self._written[first - self._first : last + 1 - self._first].any())


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
