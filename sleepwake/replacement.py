"""New values for some of a sleeper's weights: built as new chunks beside the old, and then swapped in.

The old chunks are never written to, as other replicas map them, and on CUDA map them shared.

    made (the new chunks are complete; the model has not changed) -> committed, or discarded
"""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from sleepwake import chunk as chunks
from sleepwake.chunk import Chunk
from sleepwake.errors import SleepError
from sleepwake.regions import Region, View, regions_of
from sleepwake.tensors import TensorRef
from sleepwake.weights import Weights, chunks_of

logger = logging.getLogger(__name__)

Values = Callable[[torch.Tensor], Iterable[np.ndarray]]  # a weight's new bytes, in order and in its own dtype
_WASTE = 16  # a chunk is built anew once this part of it is outdated, or if it is this much smaller than a full one


class Replacement:
    """New chunks that hold new values for the `targets`, ready to be swapped in. No device memory is taken.

    The chunks go to `folder` if there is one, and otherwise to the host. `values` is called once for each target, in
    about the model's order, from up to `threads` threads.
    """

    def __init__(
        self,
        weights: Weights,
        present: Sequence[TensorRef],
        targets: Iterable[torch.Tensor],
        values: Values,
        folder: Path | None,
        threads: int,
    ) -> None:
        self._values, self._folder = values, folder
        self._targets = {id(tensor) for tensor in targets if tensor.numel()}
        if self._targets - {id(ref.tensor) for ref in present}:
            raise SleepError("some of these weights are not this sleeper's to replace")
        self._old_chunks = {region: chunk for chunk in weights.chunks for region in chunk.regions}
        copied = {id(view.ref.tensor) for view in weights.views()}
        uncopied = regions_of(ref for ref in present if id(ref.tensor) not in copied)
        changed = [region for region in (*self._old_chunks, *uncopied) if self._targets_in(region)]
        weights.settle([region for region in changed if region not in self._old_chunks], {})

        # In the model's order, so that replicas lay them out alike whatever they have been through.
        places = {id(ref.tensor): place for place, ref in enumerate(present)}
        moving = sorted(
            [*changed, *_carried_along(weights.chunks, set(changed))],
            key=lambda region: places.get(id(region.views[0].ref.tensor), -1),
        )
        self._originals = {copy.copy(region): region for region in moving}  # a chunk gives its regions new places
        self.changed = {region for region in self._originals if self._targets_in(region)}  # of the new chunks
        self.chunks = chunks_of(self._originals)
        try:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._fill, self.chunks))
        except BaseException:
            self.discard()
            raise
        del self._values  # which may hold an update's bytes
        private = sum(chunk.nbytes for chunk in self.chunks if chunk.private)
        if private:
            logger.warning(
                "%s has no room for %.0f MiB of new weights beside the old, so this process keeps a copy of its own",
                *(chunks.SHARED_MEMORY, private / 2**20),
            )

    @property
    def moving(self) -> set[Region]:
        """The regions that the new chunks stand in for."""
        return set(self._originals.values())

    def discard(self) -> None:
        for chunk in self.chunks:
            chunk.close()
        self.chunks = []

    def _fill(self, chunk: Chunk) -> None:
        stored: dict[Chunk, torch.Tensor] = {}
        chunk.fill(lambda region: self._bytes_of(region, stored), self._folder)

    def _bytes_of(self, region: Region, stored: dict[Chunk, torch.Tensor]) -> Iterable[np.ndarray]:
        targets = self._targets_in(region)
        if len(targets) == 1 and targets[0].fills(region):
            return self._values(targets[0].ref.tensor)
        memory = self._old_bytes(self._originals[region], stored)
        if targets:
            memory = self._overwritten(memory.clone(), targets)
        return [memory.numpy()]

    def _old_bytes(self, region: Region, stored: dict[Chunk, torch.Tensor]) -> torch.Tensor:
        if chunk := self._old_chunks.get(region):
            if chunk not in stored:
                stored[chunk] = chunk.stored()
            return stored[chunk][region.start : region.start + region.nbytes]
        return torch.from_numpy(np.concatenate(list(region.blocks())))

    def _overwritten(self, memory: torch.Tensor, targets: Sequence[View]) -> torch.Tensor:
        """Write the targets' new values into `memory`, for weights that are strided or share memory with others."""
        for view in targets:
            dtype, shape, _ = view.form
            data = np.concatenate(list(self._values(view.ref.tensor)))
            view.over(memory.untyped_storage()).copy_(torch.from_numpy(data).view(dtype).view(shape))
        return memory

    def _targets_in(self, region: Region) -> list[View]:
        views = {id(view.ref.tensor): view for view in region.views}
        return [view for identity, view in views.items() if identity in self._targets]


def at_risk(regions: Iterable[Region], targets: Iterable[torch.Tensor]) -> set[Region]:
    """Return the regions in which a replacement could lose a write. On a device it writes only to its targets'."""
    target_ids = set(map(id, targets))
    risky = set()
    for region in regions:
        replaced = [id(view.ref.tensor) in target_ids for view in region.views]
        if region.views[0].ref.tensor.is_cpu or (any(replaced) and not all(replaced)):
            risky.add(region)
    return risky


def _carried_along(old: Sequence[Chunk], changed: set[Region]) -> Iterator[Region]:
    """Yield the unchanged regions that move too, so that neither outdated bytes nor small chunks pile up."""
    kinds = {region.kind for region in changed}
    for chunk in old:
        staying = [region for region in chunk.regions if region not in changed]
        outdated = chunk.nbytes - sum(region.nbytes for region in staying)
        is_wasteful = len(staying) < len(chunk.regions) and outdated * _WASTE > chunk.nbytes
        is_small = chunk.regions[0].kind in kinds and chunk.nbytes * _WASTE < chunks.CHUNK_BYTES
        if is_wasteful or is_small:
            yield from staying
