"""An update of weights: reading it back with every byte verified, and summing several.

In Ray's object store each bucket is an object, so that no process needs them all at once.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Self

import numpy as np
import torch

from weightsync.base import dtype_name
from weightsync.errors import UpdateError
from weightsync.on_ray import refs
from weightsync.update import AnyUpdate
from weightsync.versions import WEIGHTS, Header
from weightsync.weights import buckets
from weightsync.weights.buckets import Bucket, BucketWriter, Held, TensorHasher, blocks, bytes_of
from weightsync.weights.manifest import DTYPES, Entry, Piece, WeightsManifest


@dataclass(frozen=True, eq=False, repr=False)
class _AnyWeights(AnyUpdate):
    manifest: bytes = field(repr=False)
    is_weights = True
    name = WEIGHTS

    @functools.cached_property
    def header(self) -> Header:
        """The version and the digest in the manifest."""
        return WeightsManifest.decode(self.manifest).header

    @property
    def nbytes(self) -> int:
        """The size of the tensors."""
        return WeightsManifest.decode(self.manifest).nbytes

    def renamed(self, full_names: Sequence[str]) -> Self:
        """Return the same bytes, under the name that each tensor has on an engine."""
        return dataclasses.replace(self, manifest=WeightsManifest.decode(self.manifest).renamed(full_names).encode())


@dataclass(frozen=True, eq=False, repr=False)
class WeightsUpdate(_AnyWeights):
    """One version of some of a model's weights, as `pack_weights` makes it. Whoever receives it verifies every byte."""

    buckets: Sequence[Bucket] = field(repr=False)  # each may be fetched only when it is asked for

    def fetched(self, timeout: float) -> Self:
        """Return the update itself."""
        return self

    def published(self) -> "WeightsRefs":
        """Put the update in Ray's object store."""
        manifest = WeightsManifest.decode(self.manifest)
        numbers = range(len(self.buckets))  # iterating would hold each bucket while it fetched the next
        return WeightsRefs.of(manifest, [refs.put(self.buckets[number]) for number in numbers])


@dataclass(frozen=True)
class WeightsRefs(_AnyWeights):
    """An update of weights in Ray's object store, as `publish_weights` makes it, and small enough to pass anywhere.

    The bytes live while it does, and while the process that published it does.
    """

    buckets: tuple[Any, ...] = field(repr=False)  # of ray.ObjectRef
    owner: str | None = None  # None on a rank that only helped

    @classmethod
    def of(cls, manifest: WeightsManifest, buckets: Sequence[Any]) -> Self:
        """Make the refs for buckets that this process has put, or that outlive it."""
        return cls(manifest.encode(), tuple(buckets), refs.worker_id())

    def fetched(self, timeout: float) -> WeightsUpdate:
        """Return an update that fetches each bucket when it is asked for, within `timeout` seconds."""
        return WeightsUpdate(self.manifest, _LazyBuckets(self, timeout))


class _LazyBuckets(Sequence[Bucket]):
    def __init__(self, source: WeightsRefs, timeout: float) -> None:
        self._source, self._timeout = source, timeout

    def __len__(self) -> int:
        return len(self._source.buckets)

    def __getitem__(self, number: Any) -> Any:
        return refs.get([self._source.buckets[number]], self._source.header.title, self._timeout)[0]


class Term(NamedTuple, Generic[Held]):
    """One update in a sum, under the engine's own names."""

    manifest: WeightsManifest
    held: Sequence[Held]
    buckets: Sequence[Bucket]  # what each of `held` holds


def summed(terms: Sequence[Term[Held]], put: Callable[[Bucket], Held]) -> tuple[WeightsManifest, list[Held]]:
    """Return the manifest and the buckets of the sum of these updates, in which each tensor's last values win.

    Buckets are kept as they are, unless they are partly outdated or could be joined. New ones go to `put`.
    """
    newest: dict[str, Entry] = {}
    sizes: Counter[int] = Counter()
    places: list[tuple[Term[Held], int]] = []  # each bucket's term, and its number there
    for term in terms:
        for entry in term.manifest.entries:
            pieces = tuple(piece._replace(bucket=len(places) + piece.bucket) for piece in entry.pieces)
            newest.pop(entry.full_name, None)  # so that the entries stay in the order of their bytes
            newest[entry.full_name] = entry._replace(pieces=pieces)
            for piece in pieces:
                sizes[piece.bucket] += piece.nbytes
        places += [(term, number) for number in range(len(term.held))]

    kept = {bucket: number for number, bucket in enumerate(_worth_keeping(list(newest.values()), sizes))}
    kept_places = [places[bucket] for bucket in kept]
    writer = BucketWriter(put, [term.held[number] for term, number in kept_places])
    opened: dict[int, Bucket] = {}
    entries = []
    for entry in newest.values():
        moved: list[Piece] = []
        for piece in entry.pieces:
            if piece.bucket in kept:
                moved.append(piece._replace(bucket=kept[piece.bucket]))
                continue
            if piece.bucket not in opened:
                term, number = places[piece.bucket]
                opened.clear()  # before the next is fetched
                opened[piece.bucket] = term.buckets[number]
            moved += writer.add(opened[piece.bucket][piece.slot].copy())  # a view would hold its whole bucket
        entries.append(entry._replace(pieces=tuple(moved)))
    writer.flush()
    return terms[-1].manifest._replace(entries=tuple(entries)), writer.held


def _worth_keeping(entries: Sequence[Entry], sizes: Counter[int]) -> list[int]:
    """Return the buckets that need no repacking: those with nothing outdated that are at least half full.

    If there is only one other, and nothing in it is outdated, it is kept too.
    """
    live: Counter[int] = Counter()
    for entry in entries:
        for piece in entry.pieces:
            live[piece.bucket] += piece.nbytes
    full = [bucket for bucket in live if live[bucket] == sizes[bucket] >= buckets.BUCKET_BYTES // 2]
    others = live.keys() - set(full)
    alone = len(others) == 1 and all(live[bucket] == sizes[bucket] for bucket in others)
    return sorted(live if alone else full)


def published_sum(updates: Sequence[WeightsRefs]) -> WeightsRefs:
    """Return the sum of updates that have the engine's names, and whose buckets last as long as this process."""
    terms = [
        Term(WeightsManifest.decode(one.manifest), one.buckets, _LazyBuckets(one, refs.TIMEOUT)) for one in updates
    ]
    return WeightsRefs.of(*summed(terms, refs.put))


def checked_weights(source: Any) -> WeightsUpdate | WeightsRefs:
    """Return what a caller gave `update_weights`, or raise if it is no update of weights."""
    if not isinstance(source, WeightsUpdate | WeightsRefs):
        raise TypeError(
            "expected what weightsync.pack_weights or weightsync.publish_weights returns, "
            f"got {type(source).__name__}; an adapter goes to update_lora"
        )
    if isinstance(source, WeightsRefs) and not source.buckets and source.owner is None:
        raise UpdateError("these refs hold no bytes: of a sharded model's ranks, push only those of the first")
    return source


class Reader:
    """A reader that verifies an update's tensors. It holds one bucket at a time, and each thread needs its own."""

    def __init__(self, manifest: WeightsManifest, buckets: Sequence[Bucket]) -> None:
        self.digests: dict[Entry, str] = {}  # of those that it has read to the end, in the dtype that it gave them in
        self._title, self._buckets = manifest.title, buckets
        self._open: dict[int, Bucket] = {}

    def read(self, entry: Entry, dtype: torch.dtype | None = None) -> Iterator[np.ndarray]:
        """Yield the tensor's bytes in order, cast to `dtype`. They are known to be right only once this has ended."""
        own = DTYPES[entry.dtype]
        dtype = dtype or own
        sent = TensorHasher(entry.dtype, entry.shape)
        given = sent if dtype == own else TensorHasher(dtype_name(dtype), entry.shape)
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
        """Return a verified copy of the tensor, on the host."""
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
