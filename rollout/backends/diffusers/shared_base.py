"""Holding a trainer's frozen weights once, by pointing the engine's parameters at their memory.

The engine's parameters stay objects of its own, so nothing that it does to them reaches the trainer. It never moves or
writes to that memory. A weight becomes the engine's own again as soon as the trainer moves it, drops it or trains it.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lora import AdapterError, fsdp
from lora.peft.layers import merged_modules
from rollout.result.policy import Base
from sleepwake.offload import foreign_offload
from sleepwake.regions import checksums
from sleepwake.tensors import is_recast
from weightsync.base import BaseTensor, base_tensors


@dataclass
class _Pair:
    """One of the engine's tensors, and the trainer's whose memory it uses."""

    own: Tensor
    trainers: "weakref.ref[Tensor]"
    version: int  # torch's count of writes to the trainer's


class SharedBase:
    """The tensors that an engine's denoisers share with a trainer's, which are those with the same bits."""

    def __init__(
        self, denoisers: Mapping[str, nn.Module], trainers: Mapping[str, nn.Module], base: Base, device: torch.device
    ) -> None:
        self._pairs: dict[int, _Pair] = {}  # by the id of the engine's tensor
        self._trainers = [weakref.ref(model) for model in trainers.values()]
        for name, model in trainers.items():
            if foreign_offload(model) or foreign_offload(denoisers[name]):
                continue
            own = {tensor.name: tensor for tensor in base_tensors({name: denoisers[name]}) if _is_plain(tensor)}
            shards = fsdp.shards_of(model)
            for theirs in base_tensors({name: model}):
                if theirs.name not in own or theirs.trained or (theirs.module, theirs.attribute) in shards:
                    continue
                ours, weight = own[theirs.name].stored, base.weights[theirs.name]
                if not _is_plain(theirs) or (theirs.stored.device, theirs.stored.stride()) != (device, ours.stride()):
                    continue
                if (weight.dtype, weight.digest) == (theirs.dtype_name, theirs.digest()):
                    self._share(ours, theirs.stored)
        self._sums = self._checksums()

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def holds(self, tensor: Tensor) -> bool:
        """Return whether one of the engine's tensors is in the trainer's memory."""
        return id(tensor) in self._pairs

    @property
    def nbytes(self) -> int:
        return sum(pair.own.nbytes for pair in self._pairs.values())

    def refuse_merged(self) -> None:
        """Refuse to sample while the shared weights have the trainer's adapter in them, as it would count twice."""
        models = (reference() for reference in self._trainers)
        if self._pairs and any(merged_modules(model) for model in models if model is not None):
            raise AdapterError(
                "the trainer has merged an adapter into the base weights that it shares with this engine; unmerge it"
            )

    def let_go(self) -> bool:
        """Stop sharing what the trainer no longer has, or has begun to train. Return whether there was any."""
        count = len(self._pairs)
        for key, pair in list(self._pairs.items()):
            theirs = pair.trainers()
            if theirs is None or theirs.data_ptr() != pair.own.data_ptr():
                del self._pairs[key]
            elif theirs.requires_grad:
                pair.own.data = pair.own.clone()
                del self._pairs[key]
        return len(self._pairs) < count

    def was_written(self, *, thorough: bool) -> bool:
        """Return whether the trainer has written to any since the last call. `thorough` reads them on their device."""
        written = False
        for pair in self._pairs.values():
            theirs = pair.trainers()
            if theirs is not None and theirs._version != pair.version:
                pair.version, written = theirs._version, True
        if thorough:
            before, self._sums = self._sums, self._checksums()
            written |= any(before.get(key, now) != now for key, now in self._sums.items())
        return written

    def take_copies(self, tensors: Iterable[Tensor], device: torch.device | str) -> Callable[[], None]:
        """Give those tensors memory of their own on `device`, for new values. Return the call that undoes that."""
        taken: dict[int, tuple[_Pair, Tensor]] = {}

        def undo() -> None:
            for key, (pair, memory) in taken.items():
                pair.own.data = memory
                self._pairs[key] = pair

        try:
            for key in self._pairs.keys() & map(id, tensors):
                pair = self._pairs.pop(key)
                taken[key] = pair, pair.own.data
                pair.own.data = pair.own.to(device, copy=True)
        except BaseException:
            undo()
            raise
        return undo

    def _share(self, own: Tensor, theirs: Tensor) -> None:
        own.data = theirs.data
        self._pairs[id(own)] = _Pair(own, weakref.ref(theirs), theirs._version)

    def _checksums(self) -> dict[int, int]:
        flat = [pair.own.as_strided([pair.own.numel()], [1]).view(torch.uint8) for pair in self._pairs.values()]
        return dict(zip(self._pairs, checksums(flat), strict=True))


def _is_plain(tensor: BaseTensor) -> bool:
    """Return whether it is an ordinary stored tensor that its module holds, and keeps in the same memory."""
    stored = tensor.stored
    if type(stored) not in (Tensor, nn.Parameter) or not stored.numel() or stored.is_inference():
        return False
    return getattr(tensor.module, tensor.attribute, None) is stored and not is_recast(tensor.module)
