"""Files that processes share by content, and that go when the last holder does.

Each holder keeps a shared lock, which the kernel drops if it dies. Whoever can get the exclusive lock is the last.
Where there are no locks, as on some Lustre and NFS mounts, a file has no name: it is neither shared nor left behind.
"""

import contextlib
import fcntl
import os
import resource
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

BLOCK = 256 << 10  # stays in a core's cache while it is read, hashed and written


def _prefix() -> str:
    return f"lorasync-weights-1-{os.getuid()}-"  # 1 is the format: raw bytes, named by their xxh3_128 hash


class SharedFile:
    def __init__(self, descriptor: int, path: Path) -> None:
        self.descriptor = descriptor
        self._paths = [path]
        self.close = weakref.finalize(self, _release, descriptor, self._paths, os.getpid())

    @property
    def path(self) -> Path:
        return self._paths[0]

    @classmethod
    def create(cls, folder: Path, nbytes: int) -> "SharedFile":
        """With its space reserved, so that a full disk is an error now and not a SIGBUS later."""
        while not (file := cls._open(folder / f"{_prefix()}new-{uuid.uuid4().hex}", os.O_CREAT | os.O_EXCL)):
            pass  # another process's sweep took it before we had the lock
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
        """Another holder's file, if there is one and it really has these contents."""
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
        if _names(path, descriptor):
            return cls(descriptor, path)
        os.close(descriptor)
        return None

    def share(self, digest: str) -> "SharedFile":
        """Offer this file to others, or give it up for the equal one that they already hold."""
        if not _names(self.path, self.descriptor):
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
        """Its bytes in order. Each block is overwritten by the next."""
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
    """The files of this size that are there now."""
    found = []
    for path in folder.glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError):
            if path.stat().st_size == nbytes:
                found.append(path)
    return found


def being_written(folder: Path) -> bool:
    return any(folder.glob(f"{_prefix()}new-*"))


def sweep(folder: Path) -> None:
    """Delete what killed processes left."""
    for path in folder.glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError):
            _release(os.open(path, os.O_RDWR | os.O_NOFOLLOW), [path], os.getpid())


def _allow_more_files(descriptor: int) -> None:
    """Each 512 MiB of weights holds one or two open, and the usual soft limit is 1,024. It is raised only when near."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor > soft * 3 // 4:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))


def _names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _release(descriptor: int, paths: list[Path], owner: int) -> None:
    if os.getpid() == owner:  # a forked child shares its parent's lock, and must leave it be
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _names(paths[0], descriptor):
                paths[0].unlink()
    os.close(descriptor)
