"""An update's bytes in memory that vLLM-Omni's ranks can map, so that an RPC carries only where they are."""

import ctypes
import logging
import mmap
import os
import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

logger = logging.getLogger(__name__)

Address = dict[str, Any]
T = TypeVar("T")


class OutOfReach(Exception):
    """A rank is on another machine, or in another container."""


class Parcel:
    """A file with no name, which takes no room in /dev/shm and goes with its process."""

    def __init__(self, nbytes: int) -> None:
        name = f"lorasync-{uuid.uuid4().hex}"
        # From libc, as conda's builds of Python have no os.memfd_create. The flag is MFD_CLOEXEC.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, nbytes or 1)
        memory = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.bytes = np.frombuffer(memory, np.uint8, nbytes)
        self.address: Address = {"path": f"/proc/{os.getpid()}/fd/{descriptor}", "name": name, "nbytes": nbytes}


class Post:
    """The sender's side. It keeps one parcel for the next update, as new pages cost more than the copy."""

    def __init__(self) -> None:
        self._spare: dict[int, Parcel] = {}
        self._in_reach = True

    def pack(self, buffer: Any) -> Parcel:
        source = np.frombuffer(buffer, np.uint8)
        parcel = self._spare.pop(len(source), None) or Parcel(len(source))
        np.copyto(parcel.bytes, source)
        return parcel

    def send(self, parcel: Parcel, call: Callable[[Address | bytes], T]) -> T:
        """`call` takes what `Mailbox.opened` does to the ranks."""
        if self._in_reach:
            try:
                return call(parcel.address)
            except OutOfReach as error:
                logger.warning("updates will go through vLLM-Omni's RPC, which is slower: %s", error)
                self._in_reach = False
        return call(parcel.bytes.tobytes())

    def take_back(self, parcel: Parcel) -> None:
        """Once no rank holds its version. Until then one may still have to read it."""
        self._spare = {len(parcel.bytes): parcel}


class Mailbox:
    """A rank's side. The sender uses a parcel again, and mapping it costs as much as a copy, so the mapping is kept."""

    def __init__(self) -> None:
        self._mapped: dict[tuple[str, str], mmap.mmap] = {}

    def opened(self, sent: Address | bytes) -> np.ndarray:
        """The bytes, read-only."""
        self._mapped = {key: memory for key, memory in self._mapped.items() if is_there(*key)}
        if not isinstance(sent, dict):
            return np.frombuffer(sent, np.uint8)
        key = sent["path"], sent["name"]
        if key not in self._mapped:
            self._mapped[key] = _map(*key)
        return np.frombuffer(self._mapped[key], np.uint8, sent["nbytes"])


def _map(path: str, name: str) -> mmap.mmap:
    try:
        if not is_there(path, name):
            raise FileNotFoundError(f"{path} is missing or another file here")
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    except OSError as error:
        raise OutOfReach(f"a rank cannot map the sender's memory: {error}") from None


def is_there(path: str, name: str) -> bool:
    """On another machine, that number can be another process's."""
    try:
        return name in os.readlink(path)
    except OSError:
        return False
