"""Files that processes share by content, their mappings, and how much room there is for them."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import resource
import uuid
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

BLOCK = 256 << 10  # stays in a core's cache while it is read, hashed and written
_PROCESSES = Path("/proc")
_PAGE_MAP = "/proc/self/pagemap"
_MAX_MARGIN = 1 << 30

# Python's own `mmap` keeps a descriptor open for each mapping, and a large model has hundreds. Some builds of Python
# also lack `os.memfd_create`.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class Room(NamedTuple):
    """The space in a file system, in bytes."""

    size: int
    free: int  # as the file system says
    promised: int  # of that, what Ray's object stores may yet write

    @property
    def spare(self) -> int:
        """What weights may take; negative if too much is gone already. NCCL and data loaders are left a margin."""
        return self.free - self.promised - min(self.size // 20, _MAX_MARGIN)


def room_in(folder: Path) -> Room:
    """Return the room in the folder's file system, or none if it cannot be read.

    Ray's object store is one sparse file in /dev/shm. The file system counts its unwritten pages as free, and if they
    are taken, the next process to write to the store dies of SIGBUS.
    """
    try:
        system, device = os.statvfs(folder), folder.stat().st_dev
    except OSError:
        return Room(0, 0, 0)
    unwritten = {
        file.st_ino: max(file.st_size - 512 * file.st_blocks, 0) for file in _object_stores() if file.st_dev == device
    }
    return Room(system.f_blocks * system.f_frsize, system.f_bavail * system.f_frsize, sum(unwritten.values()))


def _object_stores() -> Iterator[os.stat_result]:
    """Yield the status of each Ray object store's file. Ray unlinks it at once, so it is found through its process."""
    for process in _PROCESSES.glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if (process / "comm").read_bytes() == b"raylet\n":
                for descriptor in (process / "fd").iterdir():
                    with contextlib.suppress(OSError):
                        if descriptor.readlink().name.startswith("plasma"):
                            yield descriptor.stat()


class SharedFile:
    """An open file, named by its contents, that the last process to hold it deletes.

    Each holder keeps a shared lock, which the kernel drops if it dies. Whoever can get the exclusive lock is the last.
    Where there are no locks, as on some Lustre and NFS mounts, a file has no name: it is neither shared nor left
    behind.
    """

    def __init__(self, descriptor: int, path: Path) -> None:
        self.descriptor = descriptor
        self._paths = [path]
        self.close = weakref.finalize(self, _release, descriptor, self._paths, os.getpid())

    @property
    def path(self) -> Path:
        return self._paths[0]

    @classmethod
    def create(cls, folder: Path, nbytes: int) -> "SharedFile":
        """Create a file with its space reserved, so that a full disk is an error now and not a SIGBUS later."""
        file = None
        while file is None:  # another process's sweep may take it before we have the lock
            file = cls._open(folder / f"{_prefix()}new-{uuid.uuid4().hex}", os.O_CREAT | os.O_EXCL)
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.descriptor, 0, nbytes)
            else:
                os.ftruncate(file.descriptor, nbytes)
        except OSError:
            file.close()
            raise
        return file

    @classmethod
    def join(cls, folder: Path, digest: str) -> "SharedFile | None":
        """Open another holder's file, if there is one and it really has these contents."""
        try:
            file = cls._open(folder / f"{_prefix()}{digest}", 0)
        except OSError:
            return None
        if file and (os.fstat(file.descriptor).st_uid != os.getuid() or file.digest() != digest):
            file.close()
            return None
        return file

    @classmethod
    def _open(cls, path: Path, flags: int) -> "SharedFile | None":
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
        _allow_more_files(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        except OSError:
            if flags & os.O_CREAT:
                path.unlink()
                return cls(descriptor, path)
            os.close(descriptor)
            raise
        if _is_name_of(path, descriptor):
            return cls(descriptor, path)
        os.close(descriptor)
        return None

    def share(self, digest: str) -> "SharedFile":
        """Offer this file to others, or give it up for the equal one that they already hold."""
        if not _is_name_of(self.path, self.descriptor):
            return self
        path = self.path.with_name(f"{_prefix()}{digest}")
        try:
            os.link(self.path, path)
            self.path.unlink()
        except OSError:
            if theirs := SharedFile.join(path.parent, digest):
                self.close()
                return theirs
            self.path.replace(path)  # theirs is damaged, or the file system has no links
        self._paths[0] = path
        return self

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the file's bytes in order. Each block is overwritten by the next."""
        buffer, at = np.empty(BLOCK, dtype=np.uint8), 0
        while count := os.preadv(self.descriptor, [buffer.data], at):
            yield buffer[:count]
            at += count

    def digest(self) -> str:
        hasher = xxhash.xxh3_128()
        for block in self.blocks():
            hasher.update(block.data)
        return hasher.hexdigest()


def offered(folder: Path, nbytes: int) -> list[Path]:
    """Return the shared files of this size that are in the folder now."""
    paths = []
    for path in folder.glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError):
            if path.stat().st_size == nbytes:
                paths.append(path)
    return paths


def being_written(folder: Path) -> bool:
    """Tell whether any process is still writing a shared file in the folder."""
    return any(folder.glob(f"{_prefix()}new-*"))


def sweep(folder: Path) -> None:
    """Delete what killed processes left."""
    for path in folder.glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError):
            _release(os.open(path, os.O_RDWR | os.O_NOFOLLOW), [path], os.getpid())


def _prefix() -> str:
    return f"lorasync-weights-1-{os.getuid()}-"  # 1 is the format: raw bytes, named by their xxh3_128 hash


def _allow_more_files(descriptor: int) -> None:
    """Raise the soft limit on open files when it is near.

    Each 512 MiB of weights holds one or two open, and the usual limit is 1,024.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor > soft * 3 // 4:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))


def _is_name_of(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _release(descriptor: int, paths: list[Path], owner: int) -> None:
    """Close the descriptor, and delete the file if no other process holds it."""
    if os.getpid() == owner:  # a forked child shares its parent's lock, and must leave it be
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_name_of(paths[0], descriptor):
                paths[0].unlink()
    os.close(descriptor)


def memory_file() -> int:
    """Return the descriptor of a new, empty file that has no name and takes no room in /dev/shm."""
    return _checked(_libc.memfd_create(b"lorasync-weights", 1))  # 1: closed on exec


def write_all(descriptor: int, blocks: Iterable[np.ndarray]) -> None:
    """Append the blocks. For a file in memory that takes half the time of faulting pages in through a mapping."""
    with open(descriptor, "wb", closefd=False) as stream:
        stream.writelines(block.data for block in blocks)


def mapped(descriptor: int, nbytes: int, *, shared: bool = False) -> np.ndarray:
    """Map a file's bytes, which outlive the descriptor. Unless they are `shared`, a write reaches nobody else."""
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
