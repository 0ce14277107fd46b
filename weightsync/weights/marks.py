"""Telling, with no collective, whether a trainer's weights are the ones that an engine was given.

A whole tensor is hashed, and compared with the engine's. A shard cannot be, so each push from a sharded model leaves a
mark in its process, with the hashes of this rank's shards.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lora import fsdp
from lora.names import chosen_components
from weightsync.base import BaseTensor, base_tensors, digest_of, dtype_name
from weightsync.weights.manifest import WeightsManifest


class WeightsMark(NamedTuple):
    """What this rank held when it pushed one version of sharded weights."""

    version: int
    sent: frozenset[str]  # the digests of the whole tensors
    shards: Mapping[str, str]  # each one's digest, and the dtype in which its tensor was sent


_marks: deque[WeightsMark] = deque(maxlen=32)


class Trained(NamedTuple):
    """A weight that requires grad, LoRA's aside."""

    tensor: BaseTensor
    shard: Tensor | None  # this rank's part, if it is sharded

    @property
    def size(self) -> int:
        """How many of its values this rank has."""
        return int((self.tensor.stored if self.shard is None else self.shard).numel())

    def is_as_pushed(self, dtype: str, digest: str | None, version: int | None) -> bool:
        """Tell whether it gives what an engine held, in `dtype`, at weights `version`. This reads this rank's part."""
        if self.shard is None:
            return digest_of(self.tensor.stored.detach().to(self.tensor.dtype).to(getattr(torch, dtype))) == digest
        own = digest_of(self.shard)
        marks = [mark for mark in _marks if own in mark.shards]
        # What the engine has cast has another digest there, and only the version tells.
        return any(digest in mark.sent if mark.shards[own] == dtype else mark.version == version for mark in marks)


def trained_in(components: Mapping[str, nn.Module]) -> list[Trained]:
    """Return the components' weights that require grad, LoRA's aside. No value is read."""
    shards: fsdp.Shards = {}
    for root in components.values():
        shards |= fsdp.shards_of(root)
    trained = []
    for tensor in base_tensors(components):
        if tensor.trained:
            shard = shards.get((tensor.module, tensor.attribute))
            trained.append(Trained(tensor, shard.local if shard else _local_shard(tensor.stored)))
    return trained


def record_push(source: Any, component: str | None, manifest: WeightsManifest) -> None:
    """Leave the mark of `manifest`, which has just been made from `source`. Only shards are read."""
    if not torch.distributed.is_initialized():
        return
    source = dict(source) if isinstance(source, Mapping) else source
    if isinstance(source, dict) and all(isinstance(one, Tensor) for one in source.values()):
        parts = [(_local_shard(tensor), tensor.dtype) for tensor in source.values()]
    else:
        trained = trained_in(chosen_components(source, component))
        parts = [(weight.shard, weight.tensor.dtype) for weight in trained]
    shards = {digest_of(part): dtype_name(dtype) for part, dtype in parts if part is not None and part.numel()}
    if shards:
        _marks.append(WeightsMark(manifest.version, frozenset(entry.digest for entry in manifest.entries), shards))


def _local_shard(tensor: Any) -> Tensor | None:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else None
