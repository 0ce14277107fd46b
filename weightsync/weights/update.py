"""One version of some weights, as a manifest and buckets, and reading it back with every byte verified."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from weightsync.base_tensors import dtype_name
from weightsync.errors import UpdateError
from weightsync.weights.buckets import Bucket
from weightsync.weights.manifest import DTYPES, Entry, WeightsManifest
from weightsync.weights.values import Examiner, blocks, bytes_of

Named = TypeVar("Named", bound=Any)  # an update, or refs to one


@dataclass(frozen=True, eq=False)
class WeightsUpdate:
    """One version of some of a model's weights, as `pack_weights` makes it. Whoever receives it verifies every byte."""

    manifest: bytes = field(repr=False)
    buckets: Sequence[Bucket] = field(repr=False)  # each may be fetched only when it is asked for

    @property
    def version(self) -> int:
        """The number that orders the updates of an engine's weights."""
        return WeightsManifest.decode(self.manifest).version

    @property
    def digest(self) -> str:
        """A hash of the tensors' names, dtypes, shapes and values, as the manifest states it."""
        return WeightsManifest.decode(self.manifest).digest


def renamed(update: Named, full_names: Sequence[str]) -> Named:
    """The same bytes, under the name that each tensor has on an engine."""
    return dataclasses.replace(update, manifest=WeightsManifest.decode(update.manifest).renamed(full_names).encode())


class Reader:
    """It holds one bucket at a time. Each thread needs its own."""

    def __init__(self, manifest: WeightsManifest, buckets: Sequence[Bucket]) -> None:
        self.digests: dict[Entry, str] = {}  # of those that it has read to the end, in the dtype that it gave them in
        self._title, self._buckets = manifest.title, buckets
        self._open: dict[int, Bucket] = {}

    def read(self, entry: Entry, dtype: torch.dtype | None = None) -> Iterator[np.ndarray]:
        """The tensor's bytes in order, cast to `dtype`. They are known to be right only once this has ended."""
        own = DTYPES[entry.dtype]
        dtype = dtype or own
        sent = Examiner(entry.dtype, entry.shape)
        given = sent if dtype == own else Examiner(dtype_name(dtype), entry.shape)
        for piece in self._pieces(entry):
            for block in blocks(piece):
                sent.see(block)
                if given is not sent:
                    block = bytes_of(torch.from_numpy(block.copy()).view(own).to(dtype))
                    given.see(block)
                yield block
        if sent.digest != entry.digest:
            raise UpdateError(
                f"{self._title} is corrupt: the bytes of {entry.full_name} have the digest {sent.digest}, "
                f"not {entry.digest}"
            )
        if not (sent.finite and given.finite):
            when = f" once it is cast to {dtype_name(dtype)}, as the engine holds it" if sent.finite else ""
            raise UpdateError(f"{self._title} has non-finite values (NaN or Inf) in {entry.full_name}{when}")
        self.digests[entry] = given.digest

    def verify(self, entry: Entry) -> None:
        for _ in self.read(entry):
            pass

    def tensor(self, entry: Entry, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A verified copy of the whole."""
        whole = torch.empty(entry.shape, dtype=dtype or DTYPES[entry.dtype], device="cpu")
        into, at = bytes_of(whole), 0
        for block in self.read(entry, dtype):
            into[at : at + len(block)] = block
            at += len(block)
        return whole

    def _pieces(self, entry: Entry) -> Iterator[np.ndarray]:
        for number, slot, nbytes in entry.pieces:
            try:
                if number not in self._open:
                    self._open = {}
                    self._open = {number: self._buckets[number]}
                data = np.frombuffer(self._open[number][slot], dtype=np.uint8)
                if len(data) != nbytes:
                    raise ValueError(f"it has {len(data):,} bytes where there should be {nbytes:,}")
            except (IndexError, TypeError, ValueError) as error:
                raise UpdateError(
                    f"{self._title} is corrupt or has not all come: bucket {number} lacks its part of "
                    f"{entry.full_name} ({error})"
                ) from None
            yield data
