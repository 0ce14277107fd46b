"""Where an update's tensors go on one rank, by the model's own `load_weights`, and writing them there."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lora.errors import LISTED
from lora.names import components_of, denoisers_of, joined
from rollout.backends.worker import StagedWeights, build_replacement
from rollout.omni.weights.shadow import Shadow
from rollout.omni.weights.tracing import TargetTensor, Trace, UnsupportedWrite, Write
from sleepwake import Sleeper
from weightsync.base import digest_of, dtype_name
from weightsync.errors import UpdateError
from weightsync.weights.binding import candidate_names, conflict, refuse, refuse_unplaced, why_unknown
from weightsync.weights.buckets import Bucket, bytes_of
from weightsync.weights.manifest import Entry, WeightsManifest
from weightsync.weights.update import Reader

Claims = dict[str, set[tuple[str, range]]]  # for each of the model's tensors, the names that have set parts of it


class Read(NamedTuple):
    """A part of one of an update's tensors, or of something made from it, that a rank takes."""

    name: str
    whole: tuple[str, tuple[int, ...]]  # the operation that made it, if any, and its shape
    part: tuple[Any, ...]
    numel: int


class LoadPlan:
    """The writes that an update makes on one rank.

    Making one raises `UpdateError` for what this rank can tell alone. `check` needs all the ranks' `reads`.
    """

    def __init__(self, manifest: WeightsManifest, pipeline: nn.Module, earlier: Claims) -> None:
        self.manifest = manifest
        self._components = components_of(pipeline)
        self._denoiser = next(iter(denoisers_of(pipeline)))
        refuse_unplaced(manifest, self._components, self._denoiser)
        self._shadow = Shadow(pipeline)
        self._faults: list[str] = []
        first_names = self._shadow.first_names()
        self.names = [first_names.get(name, name) for name in map(self._full_name, manifest.entries)]
        self._names = dict(zip(manifest.entries, self.names, strict=True))
        self.loaded = self._one_for_each_name()
        self.writes: dict[TargetTensor, list[Write]] = defaultdict(list)
        for write in self._trace_or_blame(self.loaded):
            self.writes[write.into.origin].append(write)
        self.claims = self._claims_with(earlier)
        refuse(manifest, self._faults)

    def reads(self) -> set[Read]:
        """Return the parts of the update's tensors that this rank takes."""
        reads = set()
        for write in itertools.chain.from_iterable(self.writes.values()):
            for window in write.source.lineage():
                whole = str(getattr(window.origin, "operation", "")), tuple(window.origin.shape)
                part = window.shape, window.stride, window.offset
                reads |= {Read(self._names[entry], whole, part, window.numel) for entry in window.entries()}
        return reads

    def check(self, reads: Iterable[Collection[Read]]) -> None:
        """Refuse a tensor unless the ranks between them take all of it. A loader skips names and rows that it lacks."""
        taken: dict[str, dict[Any, int]] = defaultdict(lambda: defaultdict(int))
        for read in set().union(*reads):
            taken[read.name][read.whole] += read.numel
        faults = []
        for entry in self.loaded:
            wholes = taken[self._names[entry]]
            if not wholes:
                faults.append(f"{entry.full_name}: {self._why_unknown(entry)}")
            elif any(numel < math.prod(shape) for (_, shape), numel in wholes.items()):
                faults.append(f"{entry.full_name}: it has the shape {list(entry.shape)}, and the engine's is smaller")
        refuse(self.manifest, faults)

    def _full_name(self, entry: Entry) -> str:
        if entry.component:
            return candidate_names(entry, self._components, self._denoiser)[0]
        head = entry.name.partition(".")[0]
        is_full = head in self._components and not hasattr(self._components[self._denoiser], head)
        return entry.name if is_full else joined(self._denoiser, entry.name)

    def _one_for_each_name(self) -> list[Entry]:
        first: dict[str, Entry] = {}
        for entry, name in self._names.items():
            fault = conflict(entry, first.setdefault(name, entry))
            if fault:
                self._faults.append(f"{entry.full_name}: {fault}")
        return list(first.values())

    def _trace_or_blame(self, entries: Sequence[Entry]) -> list[Write]:
        """Return the entries' writes, or else record which entries are at fault.

        A loader stops at its first fault and need not name it, so halves are tried until a message is full.
        """
        try:
            return self._trace(entries)
        except Exception as error:
            why = self._why_failed(entries[0], error)
        before = len(self._faults)
        if len(entries) > 1:
            for half in (entries[: len(entries) // 2], entries[len(entries) // 2 :]):
                if len(self._faults) < LISTED:
                    self._trace_or_blame(half)
        if len(self._faults) == before:
            others = f" with the {len(entries) - 1} after it" if len(entries) > 1 else ""
            self._faults.append(f"{entries[0].full_name}{others}: {why}")
        return []

    def _trace(self, entries: Sequence[Entry]) -> list[Write]:
        from vllm.model_executor.models.utils import AutoWeightsLoader

        model, trace = self._shadow.model, Trace()
        load = getattr(model, "load_weights", None) or AutoWeightsLoader(model).load_weights
        for meta, target in self._shadow.targets:
            trace.know(meta, target)
        weights = [(self._names[entry], trace.stand_in(entry)) for entry in entries]
        with torch.no_grad(), trace:
            load(iter(weights))
        del weights
        trace.check_nothing_kept()
        return trace.writes

    def _claims_with(self, earlier: Claims) -> Claims:
        """Add this update's claims. A sum of updates keeps the newest of each name, so no value may have two names."""
        claims = {name: set(claimed) for name, claimed in earlier.items()}
        for target, writes in self.writes.items():
            claimed = claims.setdefault(target.name, set())
            for write in writes:
                name = " and ".join(self._names[entry] for entry in write.source.entries())
                span = write.into.span
                other = next(_overlapping(claimed, name, span), None)
                if other:
                    self._faults.append(f"{name}: it sets the same values as {other}; keep to one of these names")
                claimed.add((name, span))
        return claims

    def _why_failed(self, entry: Entry, error: Exception) -> str:
        if isinstance(error, UnsupportedWrite):
            return str(error)
        if isinstance(error, KeyError) or "no module or parameter named" in str(error):
            return self._why_unknown(entry)
        return f"the model's load_weights does not take it with the shape {list(entry.shape)} ({error!r})"

    def _why_unknown(self, entry: Entry) -> str:
        return why_unknown(entry, self._components, self._denoiser or "model")


def _overlapping(claimed: Iterable[tuple[str, range]], name: str, span: range) -> Iterator[str]:
    return (other for other, its in claimed if other != name and its.start < span.stop and span.start < its.stop)


def stage(plan: LoadPlan, buckets: Sequence[Bucket], sleeper: Sleeper) -> StagedWeights:
    """Make the plan's writes in a new host copy. Nothing that serves is touched."""
    manifest = plan.manifest
    reader = Reader(manifest, buckets)
    for tied in set(manifest.entries) - set(plan.loaded):  # any of them may be the one that is kept for late joiners
        reader.verify(tied)
    writes = {id(target.tensor): target_writes for target, target_writes in plan.writes.items()}
    read = functools.lru_cache(1)(reader.tensor)
    digests = {}

    def values(tensor: torch.Tensor) -> Iterator[np.ndarray]:
        new = _host_tensor_for(tensor, writes[id(tensor)])
        for into, source in writes[id(tensor)]:
            given = source.values(read)
            written = into.over(new)
            written.copy_(given.reshape(into.shape))
            is_verified = isinstance(source.origin, Entry) and given.dtype == new.dtype
            if not is_verified and not all(bound.isfinite() for bound in written.aminmax()):
                raise UpdateError(
                    f"{manifest.title} has non-finite values (NaN or Inf) in {source.entries()[0].full_name} "
                    f"once it is loaded as {dtype_name(new.dtype)}, as the engine holds it"
                )
        digests[id(tensor)] = digest_of(new)
        yield bytes_of(new)

    replacement = build_replacement(manifest, sleeper, [target.tensor for target in plan.writes], values, threads=1)
    return StagedWeights(manifest.receipt, plan.names, replacement, digests)


def _host_tensor_for(tensor: torch.Tensor, writes: Sequence[Write]) -> torch.Tensor:
    """Return a tensor to write into. It has the old values if any stay, as when a packed layer gets only one member."""
    new = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    end = 0
    for into in sorted((write.into for write in writes), key=lambda window: window.offset):
        if into.offset == end and len(into.span) == into.numel:
            end = into.span.stop
    return new if end == new.numel() else new.copy_(tensor.detach())
