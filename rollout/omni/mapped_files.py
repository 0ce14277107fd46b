"""An update's bytes in files that vLLM-Omni's ranks map, so that an RPC carries only where they are.

An adapter goes into memory, in an `AdapterBuffer`. Weights go to disk, in a `BucketFile`, so that their sum takes
no memory.
"""

import ctypes
import functools
import logging
import mmap
import os
import tempfile
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from weightsync.errors import UpdateError
from weightsync.weights.buckets import Bucket
from weightsync.weights.manifest import WeightsManifest
from weightsync.weights.update import Term, WeightsUpdate, summed

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SHARED = mmap.MAP_SHARED | mmap.MAP_POPULATE


class OutOfReach(Exception):
    """A rank cannot map the sender's file, as it is on another machine or in another container."""


@dataclass(frozen=True)
class Address:
    """Where another process finds some arrays of bytes, one after the other."""

    path: str
    name: str  # on another machine, the path can be another process's file
    offset: int
    sizes: tuple[int, ...]

    def exists(self) -> bool:
        """Tell whether this process sees the sender's file."""
        try:
            return self.name in os.readlink(self.path)
        except OSError:
            return False

    def mapped(self) -> list[np.ndarray]:
        """Return the arrays, read-only."""
        nbytes = sum(self.sizes)
        if not nbytes:
            return [np.frombuffer(b"", np.uint8) for _ in self.sizes]
        try:
            if not self.exists():
                raise FileNotFoundError(f"{self.path} is missing or another file here")
            with open(self.path, "rb") as file:
                memory = mmap.mmap(file.fileno(), nbytes, _SHARED, mmap.PROT_READ, offset=self.offset)
        except OSError as error:
            raise OutOfReach(f"a rank cannot map the sender's file: {error}") from None
        return np.split(np.frombuffer(memory, np.uint8), np.cumsum(self.sizes)[:-1])


class _File:
    """A file with no name, which goes with its process. With no `folder` it is in memory, but not in /dev/shm."""

    def __init__(self, folder: str | None = None) -> None:
        self._name = f"lorasync-{uuid.uuid4().hex}"
        if folder:
            os.makedirs(folder, exist_ok=True)
            self.descriptor, path = tempfile.mkstemp(prefix=self._name, dir=folder)
            os.unlink(path)
        else:
            # From libc, as conda's builds of Python have no os.memfd_create. The flag is MFD_CLOEXEC.
            self.descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(self._name.encode(), 1)
            if self.descriptor < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.descriptor)

    def address(self, offset: int, sizes: Sequence[int]) -> Address:
        return Address(f"/proc/{os.getpid()}/fd/{self.descriptor}", self._name, offset, tuple(sizes))


class AdapterBuffer:
    """Shared memory for one adapter's bytes."""

    def __init__(self, nbytes: int) -> None:
        self._file = _File()
        os.ftruncate(self._file.descriptor, nbytes or 1)
        self.bytes = np.frombuffer(mmap.mmap(self._file.descriptor, 0, _SHARED), np.uint8, nbytes)
        self.address = self._file.address(0, [nbytes])


class AdapterSender:
    """The sender of adapters. It keeps one buffer for the next update, as new pages cost more than the copy."""

    def __init__(self) -> None:
        self._spare: dict[int, AdapterBuffer] = {}
        self._in_reach = True

    def pack(self, buffer: Any) -> AdapterBuffer:
        """Copy an adapter's bytes into shared memory."""
        source = np.frombuffer(buffer, np.uint8)
        shared = self._spare.pop(len(source), None) or AdapterBuffer(len(source))
        np.copyto(shared.bytes, source)
        return shared

    def send(self, shared: AdapterBuffer, call: Callable[[Address | bytes], T]) -> T:
        """Give `call` the buffer's address, or its bytes if the ranks cannot map it."""
        if self._in_reach:
            try:
                return call(shared.address)
            except OutOfReach as error:
                logger.warning("updates will go through vLLM-Omni's RPC, which is slower: %s", error)
                self._in_reach = False
        return call(shared.bytes.tobytes())

    def recycle(self, shared: AdapterBuffer) -> None:
        """Keep a buffer for the next update. No rank may still hold its version."""
        self._spare = {len(shared.bytes): shared}


class AdapterReader:
    """A rank's reader of adapters. It keeps each buffer mapped, as they are reused and mapping costs a copy's time."""

    def __init__(self) -> None:
        self._mapped: dict[Address, np.ndarray] = {}

    def opened(self, sent: Address | bytes) -> np.ndarray:
        """Return the bytes that `AdapterSender.send` sent, read-only."""
        self._mapped = {address: array for address, array in self._mapped.items() if address.exists()}
        if not isinstance(sent, Address):
            return np.frombuffer(sent, np.uint8)
        if sent not in self._mapped:
            (self._mapped[sent],) = sent.mapped()
        return self._mapped[sent]


class BucketFile:
    """The sender's file of buckets of weights. Once a bucket's address is dropped, its room goes to another."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder or tempfile.gettempdir()
        self._end = 0
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets, by the room at each

    def hold(self, update: WeightsUpdate) -> Term[Address]:
        """Write an update's buckets, fetching one at a time. The ranks verify them."""
        manifest = WeightsManifest.decode(update.manifest)
        addresses = [self._put(update.buckets[number]) for number in range(len(update.buckets))]
        return Term(manifest, addresses, MappedBuckets(addresses))

    def added(self, total: Term[Address] | None, later: Term[Address], names: Sequence[str]) -> Term[Address]:
        """Return the sum of two updates, under the engine's `names` for the later one's tensors."""
        later = later._replace(manifest=later.manifest.renamed(names))
        manifest, addresses = summed([total, later] if total else [later], self._put)
        return Term(manifest, addresses, MappedBuckets(addresses))

    @functools.cached_property
    def _file(self) -> _File:
        return _File(self._folder)

    def _put(self, bucket: Bucket) -> Address:
        try:
            arrays = [np.frombuffer(array, np.uint8) for array in bucket]
        except (TypeError, ValueError):
            arrays = []  # the ranks will name what it lacks
        sizes = [len(array) for array in arrays]
        room = max(1 << (sum(sizes) - 1).bit_length(), mmap.ALLOCATIONGRANULARITY)
        if not self._free[room]:
            self._free[room].append(self._end)
            self._end += room
        try:
            address = self._file.address(self._free[room].pop(), sizes)
            weakref.finalize(address, self._free[room].append, address.offset)
            with open(self._file.descriptor, "r+b", closefd=False) as file:
                file.seek(address.offset)
                file.writelines(array.data for array in arrays)
        except OSError as error:
            raise UpdateError(
                f"the weights cannot be written under {self._folder}, where vLLM-Omni's ranks read them ({error}); "
                "give sleep_dir a folder with room for them"
            ) from None
        return address


class MappedBuckets(Sequence[Bucket]):
    """The buckets at some addresses. Each is mapped when it is asked for."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._addresses = addresses

    def __len__(self) -> int:
        return len(self._addresses)

    def __getitem__(self, number: Any) -> Any:
        try:
            return self._addresses[number].mapped()
        except OutOfReach as error:
            raise UpdateError(
                f"weights reach vLLM-Omni's ranks only on the sender's machine and in its container: {error}"
            ) from None
