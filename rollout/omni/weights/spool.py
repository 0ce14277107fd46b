"""Buckets in a file that the ranks map, so that an RPC carries only where they are, and their sum takes no memory."""

import mmap
import os
import tempfile
import uuid
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout.omni.parcels import Address, is_there
from weightsync.errors import UpdateError
from weightsync.weights.buckets import Bucket
from weightsync.weights.manifest import WeightsManifest
from weightsync.weights.total import Term, summed
from weightsync.weights.update import WeightsUpdate


@dataclass(frozen=True, eq=False)
class Extent:
    """Where one bucket is. Once this is dropped, its room goes to another."""

    offset: int
    sizes: list[int]  # of its arrays


class Spool:
    """The sender's side. The file has no name, so it goes with its process."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder or tempfile.gettempdir()
        self._name = f"lorasync-{uuid.uuid4().hex}"
        self._descriptor: int | None = None
        self._end = 0
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets, by the room at each

    def hold(self, update: WeightsUpdate) -> Term[Extent]:
        """One bucket is fetched at a time. The ranks verify them."""
        manifest = WeightsManifest.decode(update.manifest)
        return self._term(manifest, [self._put(update.buckets[number]) for number in range(len(update.buckets))])

    def added(self, total: Term[Extent] | None, later: Term[Extent], names: Sequence[str]) -> Term[Extent]:
        """Their sum, under the engine's `names` for the later one's tensors."""
        later = later._replace(manifest=later.manifest.renamed(names))
        return self._term(*summed([total, later] if total else [later], self._put))

    def address(self, extents: Sequence[Extent]) -> Address:
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        return {"path": path, "name": self._name, "buckets": [[one.offset, one.sizes] for one in extents]}

    def _term(self, manifest: WeightsManifest, extents: Sequence[Extent]) -> Term[Extent]:
        return Term(manifest, extents, Spooled(self.address(extents)))

    def _put(self, bucket: Bucket) -> Extent:
        try:
            arrays = [np.frombuffer(array, np.uint8) for array in bucket]
        except (TypeError, ValueError):
            arrays = []  # the ranks will name what it lacks
        room = max(1 << (sum(map(len, arrays)) - 1).bit_length(), mmap.ALLOCATIONGRANULARITY)
        if not self._free[room]:
            self._free[room].append(self._end)
            self._end += room
        extent = Extent(self._free[room].pop(), [len(array) for array in arrays])
        weakref.finalize(extent, self._free[room].append, extent.offset)
        try:
            with open(self._opened(), "r+b", closefd=False) as file:
                file.seek(extent.offset)
                file.writelines(array.data for array in arrays)
        except OSError as error:
            raise UpdateError(
                f"the weights cannot be written under {self._folder}, where vLLM-Omni's ranks read them ({error}); "
                "give sleep_dir a folder with room for them"
            ) from None
        return extent

    def _opened(self) -> int:
        if self._descriptor is None:
            os.makedirs(self._folder, exist_ok=True)
            self._descriptor, path = tempfile.mkstemp(prefix=self._name, dir=self._folder)
            weakref.finalize(self, os.close, self._descriptor)
            os.unlink(path)
        return self._descriptor


class Spooled(Sequence[Bucket]):
    """A reader's side. Each bucket is mapped when it is asked for."""

    def __init__(self, address: Address) -> None:
        self._address = address

    def __len__(self) -> int:
        return len(self._address["buckets"])

    def __getitem__(self, number: Any) -> Any:
        path, (offset, sizes) = self._address["path"], self._address["buckets"][number]
        if not sum(sizes):
            return []
        try:
            if not is_there(path, self._address["name"]):
                raise FileNotFoundError(f"{path} is missing or another file here")
            with open(path, "rb") as file:
                memory = mmap.mmap(file.fileno(), sum(sizes), prot=mmap.PROT_READ, offset=offset)
        except OSError as error:
            raise UpdateError(
                f"weights reach vLLM-Omni's ranks only on the sender's machine and in its container: {error}"
            ) from None
        return np.split(np.frombuffer(memory, np.uint8), np.cumsum(sizes)[:-1])
