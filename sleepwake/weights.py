"""A model's frozen weights: copied to the host once, and from then on only ever copied from there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from sleepwake import transfer
from sleepwake.chunk import Chunk, runs
from sleepwake.errors import SleepError
from sleepwake.regions import Region, View, regions_of
from sleepwake.tensors import TensorRef, is_recast

Slab = tuple[Chunk, list[Region]]  # neighbours that go to the device in one copy


class Weights:
    """`device`, if given, is the home of parameters and buffers that are found on the host.

    `offload_group_of` says which regions are loaded and evicted together.
    """

    def __init__(self, device: torch.device | None, offload_group_of: Callable[[Sequence[TensorRef]], object]) -> None:
        self._device = device
        self._offload_group_of = offload_group_of
        self.chunks: list[Chunk] = []
        self._slabs: dict[object, list[Slab]] = {}
        self._loaded: dict[object, list[transfer.Upload]] = {}

    @property
    def devices(self) -> set[torch.device]:
        return {chunk.home for chunk in self.chunks}

    def regions(self) -> Iterable[Region]:
        return (region for chunk in self.chunks for region in chunk.regions)

    def update(self, present: Sequence[TensorRef], *, accept_changes: bool = False) -> None:
        """Bring the host copy in line with the model. Buffers may change; a changed parameter is an error."""
        by_id = {id(ref.tensor) for ref in present}
        by_name = {ref.name: ref.tensor for ref in present if ref.weight}
        homes: dict[int, torch.device] = {}
        valid: dict[Chunk, list[Region]] = {chunk: [] for chunk in self.chunks}
        for chunk in self.chunks:
            for region in chunk.regions:
                replaced = [v for v in region.views if by_name.get(v.ref.name, v.ref.tensor) is not v.ref.tensor]
                changed = replaced + self._changed(chunk, region)
                if changed and region.weight and not accept_changes:
                    raise _changed_error(changed[0])
                if not changed and all(id(view.ref.tensor) in by_id for view in region.views):
                    valid[chunk].append(region)
                else:
                    homes |= {id(by_name.get(view.ref.name, view.ref.tensor)): region.home for view in region.views}
        known = {id(view.ref.tensor) for regions in valid.values() for region in regions for view in region.views}
        if homes or not known >= by_id:
            for chunk, regions in valid.items():
                chunk.regions = regions
            try:
                self._copy_to_host([ref for ref in present if id(ref.tensor) not in known], homes)
            finally:
                self._regroup()

    def disturbed(self) -> bool:
        """Whether `update` might have work to do. It does not walk the model, so it is quick enough for every wake."""
        return any(view.edited or view.moved or view.dropped for region in self.regions() for view in region.views)

    def load(self, offload_group: object) -> None:
        """Start the group's copy to the device. If it does not fit, nothing has changed."""
        if offload_group in self._loaded or offload_group not in self._slabs:
            return
        by_device: dict[torch.device, list[Slab]] = defaultdict(list)
        for slab in self._slabs[offload_group]:
            by_device[slab[0].home].append(slab)
        self._loaded[offload_group] = []
        try:
            for device, slabs in by_device.items():
                self._loaded[offload_group].append(transfer.Upload([_bytes_of(slab) for slab in slabs], device))
        except BaseException:
            self.evict(offload_group)
            raise
        for upload, slabs in zip(self._loaded[offload_group], by_device.values(), strict=True):
            for (_, regions), memory in zip(slabs, upload.memory, strict=True):
                for region in regions:
                    region.point_into(memory.untyped_storage(), regions[0].start)
            upload.memory.clear()  # the tensors own it now

    def wait(self, offload_group: object) -> None:
        for upload in self._loaded.get(offload_group, ()):
            upload.wait()

    def evict(self, offload_group: object) -> None:
        self.wait(offload_group)
        self._loaded.pop(offload_group, None)
        for chunk, regions in self._slabs.get(offload_group, ()):
            assert chunk.host is not None
            for region in regions:
                region.point_into(chunk.host.untyped_storage())

    def keep_only(self, offload_groups: Iterable[object]) -> None:
        for offload_group in self._loaded.keys() - set(offload_groups):
            self.evict(offload_group)

    def evict_all(self) -> None:
        transfer.synchronize(self.devices)
        self._loaded.clear()
        for chunk in self.chunks:
            if chunk.host is not None:
                chunk.point_at_host()

    def write(self, folder: Path) -> None:
        fresh = [chunk for chunk in self.chunks if not chunk.on_disk]
        try:
            for chunk in self.chunks:
                if chunk.host is not None:
                    chunk.write(folder)
        except SleepError:
            for chunk in fresh:
                chunk.forget_disk()
            raise

    def drop_host(self) -> None:
        for chunk in self.chunks:
            if chunk.host is not None and chunk.on_disk:
                chunk.drop_host()
        transfer.return_host_memory()

    def restore_host(self) -> None:
        for chunk in self.chunks:
            if chunk.host is None:
                chunk.restore_host()
                chunk.point_at_host()

    def close(self) -> None:
        """Let the files go. Tensors keep what they point at."""
        transfer.synchronize(self.devices)
        for chunk in self.chunks:
            chunk.free_host()
            chunk.forget_disk()
        self.chunks, self._slabs, self._loaded = [], {}, {}

    def _changed(self, chunk: Chunk, region: Region) -> list[View]:
        return [
            view
            for view in region.views
            if view.edited or (view.moved and not region.recast and not _same_values(view, chunk, region))
        ]

    def _copy_to_host(self, tensors: Sequence[TensorRef], homes: dict[int, torch.device]) -> None:
        groups: dict[object, dict[object, list[Region]]] = defaultdict(lambda: defaultdict(list))
        for region in regions_of(tensors):
            members = [view.ref for view in region.views]
            if region.source.type == "cpu":
                wanted = self._device if any(ref.registered for ref in members) else None
                region.home = homes.get(id(members[0].tensor)) or wanted or region.source
            region.offload_group = self._offload_group_of(members)
            region.recast = any(is_recast(ref.module) for ref in members)
            # Buffers lie apart, so that one that changes leaves the weights' chunks whole and shared.
            groups[members[0].component, region.home, region.weight][region.offload_group].append(region)
        for offload_groups in groups.values():
            for run in runs([region for regions in offload_groups.values() for region in regions]):
                self.chunks.append(chunk := Chunk(run))
                for region in run:
                    if region.source.type == "cpu":  # free the original now, so the host never holds the model twice
                        assert chunk.host is not None
                        region.point_into(chunk.host.untyped_storage())
        transfer.return_host_memory()

    def _regroup(self) -> None:
        self.chunks = [chunk for chunk in self.chunks if chunk.regions]
        self._slabs = {}
        for chunk in self.chunks:
            last = None
            for region in chunk.regions if chunk.home.type != "cpu" else ():
                # A recast weight leaves its memory at the first forward pass, and must not hold its neighbours'.
                if last is None or last.offload_group != region.offload_group or last.recast or region.recast:
                    self._slabs.setdefault(region.offload_group, []).append((chunk, []))
                self._slabs[region.offload_group][-1][1].append(region)
                last = region


def _bytes_of(slab: Slab) -> torch.Tensor:
    chunk, regions = slab
    assert chunk.host is not None
    return chunk.host[regions[0].start : regions[-1].start + regions[-1].nbytes]


def _same_values(view: View, chunk: Chunk, region: Region) -> bool:
    """A round trip through `.to` gives a weight new memory, as does assigning to `.data`. Only its bytes can tell."""
    if chunk.host is None:
        return False
    tensor = view.ref.tensor.detach()
    saved = view.over(region.storage_in(chunk.host.untyped_storage())).to(tensor.device)
    return torch.equal(*(one.contiguous().view(-1).view(torch.uint8) for one in (tensor, saved)))


def _changed_error(view: View) -> SleepError:
    return SleepError(
        f"the base weight {view.ref.name} has changed since it was copied to the host, and going on would lose the "
        "change. Base weights are taken as frozen; if you mean it, call Sleeper.accept_changes() first"
    )
