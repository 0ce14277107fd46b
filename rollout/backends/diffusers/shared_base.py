"""Holding a trainer's frozen weights once, by pointing the engine's tensors at their memory.

Sharing must not show in a rollout. So the engine never moves or writes to that memory. It takes a copy of its own
before a push, or once the trainer has moved a weight or begun to train it. If the trainer writes to a weight, the
engine loads the original again.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lora import AdapterError, fsdp
from rollout.backends.diffusers.edits import sample_hashes
from rollout.result.policy import Base
from sleepwake.offload import foreign_offload
from sleepwake.regions import checksums
from sleepwake.tensors import is_recast
from weightsync.base import BaseTensor, base_tensors, digest_of

Modules = Mapping[str, nn.Module]


@dataclass(eq=False)
class _Pair:
    """One of the engine's tensors, and the trainer's module whose memory it uses."""

    name: str
    own: Tensor
    digest: str | None  # of the values that it must have
    module: "weakref.ref[nn.Module]"
    # What was last read of it. A write through `.data`, as in PEFT's merge, shows only in the values.
    version: int | None = None
    sample: int | None = None
    checksum: int | None = None
    suspect: bool = False

    @property
    def trainers(self) -> Tensor | None:
        """The trainer's tensor of this name, if it is still in the shared memory."""
        tensor = getattr(self.module(), self.name.rpartition(".")[2], None)
        return tensor if tensor is not None and tensor.data_ptr() == self.own.data_ptr() else None

    def note(self, reading: str, value: int) -> None:
        """Record a reading. If it has changed, the weight may have too."""
        self.suspect |= getattr(self, reading) not in (None, value)
        setattr(self, reading, value)


class SharedBase:
    """The tensors that an engine's denoisers share with a trainer's, which are those with the same bits.

    `load_again` returns new denoisers like the engine's first ones. It is None if the engine was given a pipeline.
    """

    def __init__(
        self, denoisers: Modules, trainers: Modules, device: torch.device, load_again: Callable[[], Modules] | None
    ) -> None:
        self._denoisers, self.device, self._load_again = dict(denoisers), device, load_again
        self._trainers = weakref.WeakValueDictionary(trainers)
        self._pairs: dict[int, _Pair] = {}  # by the id of the engine's tensor
        self._unequal: dict[str, tuple[int, int]] = {}  # the address and version at which the trainer's differed

    def holds(self, tensor: Tensor) -> bool:
        """Return whether one of the engine's tensors is in the trainer's memory."""
        return id(tensor) in self._pairs

    @property
    def nbytes(self) -> int:
        return sum(pair.own.nbytes for pair in self._pairs.values())

    def share(self, base: Base, *, is_current: bool = False) -> bool:
        """Share all that can be shared, and return whether there was any more.

        `is_current` says that nobody can have written to the engine's weights since `base` was made.
        """
        count = len(self._pairs)
        for component, trainer in list(self._trainers.items()):
            for own, theirs in self._candidates(component, trainer):
                digest, state = base.weights[own.name].digest, (theirs.stored.data_ptr(), theirs.stored._version)
                if own.name in base.pushed or self._unequal.get(own.name) == state:
                    continue
                if theirs.digest() == digest and (is_current or own.digest() == digest):
                    own.stored.data = theirs.stored.data
                    self._pairs[id(own.stored)] = _Pair(own.name, own.stored, digest, weakref.ref(theirs.module))
                else:
                    self._unequal[own.name] = state
        if len(self._pairs) > count:
            self.look(thorough=True)
        return len(self._pairs) > count

    def look(self, *, thorough: bool = False) -> bool:
        """Return whether the trainer may have written to a shared weight since `mend`. `thorough` reads every value."""
        pairs = list(self._pairs.values())
        for pair in pairs:
            if (theirs := pair.trainers) is not None:
                pair.note("version", theirs._version)
        for dtype in {pair.own.dtype for pair in pairs}:
            alike = [pair for pair in pairs if pair.own.dtype == dtype]
            for pair, sample in zip(alike, sample_hashes([pair.own for pair in alike]), strict=True):
                pair.note("sample", sample)
        if thorough:
            flat = [pair.own.as_strided([pair.own.numel()], [1]).view(torch.uint8) for pair in pairs]
            for pair, checksum in zip(pairs, checksums(flat), strict=True):
                pair.note("checksum", checksum)
        return any(pair.suspect for pair in pairs)

    def refuse_written(self) -> None:
        """Raise if the work that has just been done may have met a write."""
        if self.look():
            raise AdapterError(
                "the trainer wrote to weights that it shares with this engine while a request was running. Ask again, "
                "and load, swap or merge base weights only between requests"
            )

    def mend(self, home: torch.device | str, *, reloading: bool) -> bool:
        """Copy to `home` each weight that can no longer be shared, and return whether there was any.

        Without `reloading`, those that the trainer has written to are left for a later call.
        """
        count, written = len(self._pairs), []
        for pair in list(self._pairs.values()):
            theirs = pair.trainers
            leaves = theirs is None or theirs.requires_grad
            pair.suspect = (pair.suspect or leaves) and digest_of(pair.own) != pair.digest
            if pair.suspect:
                written.append(pair)
            elif leaves:  # a state dict or an optimiser may still have the memory
                self._take(pair, pair.own, home)
        if written and reloading:
            originals = self._originals(written)
            for pair in written:
                self._take(pair, originals[pair.name], home)
        return len(self._pairs) < count

    def take_copies(self, tensors: Iterable[Tensor], home: torch.device | str) -> Callable[[], None]:
        """Give those tensors memory of their own on `home`, for new values. Return the call that undoes that."""
        taken: list[tuple[_Pair, Tensor]] = []

        def undo() -> None:
            for pair, memory in taken:
                pair.own.data = memory
                self._pairs[id(pair.own)] = pair

        try:
            for key in self._pairs.keys() & map(id, tensors):
                pair = self._pairs[key]
                taken.append((pair, pair.own.data))
                self._take(pair, pair.own, home)
        except BaseException:
            undo()
            raise
        return undo

    def _take(self, pair: _Pair, values: Tensor, home: torch.device | str) -> None:
        pair.own.data = values.to(home, copy=True)
        del self._pairs[id(pair.own)]

    def _candidates(self, component: str, trainer: nn.Module) -> Iterable[tuple[BaseTensor, BaseTensor]]:
        """Yield each of the engine's tensors that is not yet shared and could be, with the trainer's."""
        denoiser = self._denoisers[component]
        unshared = {
            tensor.name: tensor
            for tensor in base_tensors({component: denoiser})
            if _is_plain(tensor) and not self.holds(tensor.stored)
        }
        if not unshared or foreign_offload(trainer) or foreign_offload(denoiser):
            return
        shards = fsdp.shards_of(trainer)
        for theirs in base_tensors({component: trainer}):
            own = unshared.get(theirs.name)
            if own is None or theirs.trained or (theirs.module, theirs.attribute) in shards or not _is_plain(theirs):
                continue
            is_alike = theirs.dtype == own.dtype and theirs.stored.stride() == own.stored.stride()
            if is_alike and theirs.stored.device == self.device:
                yield own, theirs

    def _originals(self, written: list[_Pair]) -> dict[str, Tensor]:
        """Return the values that those weights had, or raise if they cannot be had again."""
        loaded = base_tensors(self._load_again()) if self._load_again else ()
        originals = {tensor.name: tensor.stored for tensor in loaded}
        for pair in written:
            if pair.name not in originals or digest_of(originals[pair.name]) != pair.digest:
                raise AdapterError(
                    f"{pair.name}, which the engine shares with its trainer, has been written to, as by merging an "
                    "adapter, and the engine cannot load the original again. Undo that, or make a new engine. One "
                    "that is given the model's id or folder goes on after such a write, if the files have not changed"
                )
        return originals


def _is_plain(tensor: BaseTensor) -> bool:
    """Return whether it is an ordinary stored tensor that its module holds, and keeps in the same memory."""
    stored = tensor.stored
    if type(stored) not in (Tensor, nn.Parameter) or not stored.numel() or stored.is_inference():
        return False
    return getattr(tensor.module, tensor.attribute, None) is stored and not is_recast(tensor.module)
