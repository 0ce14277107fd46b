"""A plan's writes, made with verified values into a new host copy, one of the model's tensors at a time."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from rollout.omni.weights.plan import LoadPlan
from rollout.omni.weights.tracing import Write
from rollout.runtime.new_weights import StagedWeights, prepared
from sleepwake import Sleeper
from weightsync.base_tensors import digest_of, dtype_name
from weightsync.errors import UpdateError
from weightsync.weights.buckets import Bucket
from weightsync.weights.manifest import Entry
from weightsync.weights.update import Reader
from weightsync.weights.values import bytes_of


def stage(plan: LoadPlan, buckets: Sequence[Bucket], sleeper: Sleeper) -> StagedWeights:
    """Nothing that serves is touched."""
    manifest, reader = plan.manifest, Reader(plan.manifest, buckets)
    for tied in set(manifest.entries) - set(plan.loaded):  # any of them may be the one that is kept for late joiners
        reader.verify(tied)
    writes = {id(target.tensor): its for target, its in plan.writes.items()}
    read = functools.lru_cache(1)(reader.tensor)
    digests = {}

    def values(tensor: torch.Tensor) -> Iterator[np.ndarray]:
        new = _start_of(tensor, writes[id(tensor)])
        for into, source in writes[id(tensor)]:
            given, written = source.values(read), into.over(new)
            written.copy_(given.reshape(into.shape))
            is_verified = isinstance(source.origin, Entry) and given.dtype == new.dtype
            if not is_verified and not all(bound.isfinite() for bound in written.aminmax()):
                raise UpdateError(
                    f"{manifest.title} has non-finite values (NaN or Inf) in {source.entries()[0].full_name} "
                    f"once it is loaded as {dtype_name(new.dtype)}, as the engine holds it"
                )
        digests[id(tensor)] = digest_of(new)
        yield bytes_of(new)

    replacement = prepared(manifest, sleeper, [target.tensor for target in plan.writes], values, threads=1)
    return StagedWeights(manifest.receipt, plan.names, replacement, digests)


def _start_of(tensor: torch.Tensor, writes: Sequence[Write]) -> torch.Tensor:
    """Its old values where any are to stay, as when an update has one member of a packed layer."""
    new = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    end = 0
    for into in sorted((write.into for write in writes), key=lambda window: window.offset):
        if into.offset == end and len(into.span) == into.numel:
            end = into.span.stop
    return new if end == new.numel() else new.copy_(tensor.detach())
