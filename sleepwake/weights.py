"""A model's frozen weights: copied to the host once, and from then on only ever copied from there."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from sleepwake import transfer
from sleepwake.census import Found, is_recast
from sleepwake.chunk import Chunk, runs
from sleepwake.errors import SleepError
from sleepwake.regions import Region, View, regions_of

Slab = tuple[Chunk, list[Region]]  # neighbours that go to the device in one copy


class Weights:
    """`device`, if given, is the home of parameters and buffers that are found on the host.

    `unit_of` says which regions are loaded and evicted together.
    """

    def __init__(self, device: torch.device | None, unit_of: Callable[[Sequence[Found]], object]) -> None:
        self._device = device
        self._unit_of = unit_of
        self.chunks: list[Chunk] = []
        self._slabs: dict[object, list[Slab]] = {}
        self._loaded: dict[object, list[transfer.Upload]] = {}

    @property
    def devices(self) -> set[torch.device]:
        return {chunk.home for chunk in self.chunks}

    def regions(self) -> Iterable[Region]:
        return (region for chunk in self.chunks for region in chunk.regions)

    def update(self, present: Sequence[Found], *, accept_changes: bool = False) -> None:
        """Bring the host copy in line with the model. Buffers may change; a changed parameter is an error."""
        by_id = {id(found.tensor) for found in present}
        by_name = {found.name: found.tensor for found in present if found.weight}
        homes: dict[int, torch.device] = {}
        valid: dict[Chunk, list[Region]] = {chunk: [] for chunk in self.chunks}
        for chunk in self.chunks:
            for region in chunk.regions:
                replaced = [v for v in region.views if by_name.get(v.found.name, v.found.tensor) is not v.found.tensor]
                changed = replaced + self._changed(chunk, region)
                if changed and region.weight and not accept_changes:
                    raise _changed_error(changed[0])
                if not changed and all(id(view.found.tensor) in by_id for view in region.views):
                    valid[chunk].append(region)
                else:
                    homes |= {id(by_name.get(view.found.name, view.found.tensor)): region.home for view in region.views}
        known = {id(view.found.tensor) for regions in valid.values() for region in regions for view in region.views}
        if homes or not known >= by_id:
            for chunk, regions in valid.items():
                chunk.regions = regions
            try:
                self._copy_to_host([found for found in present if id(found.tensor) not in known], homes)
            finally:
                self._regroup()

    def disturbed(self) -> bool:
        """Whether `update` might have work to do. It does not walk the model, so it is quick enough for every wake."""
        return any(view.edited or view.moved or view.dropped for region in self.regions() for view in region.views)

    def load(self, unit: object) -> None:
        """Start the unit's copy to the device. If it does not fit, nothing has changed."""
        if unit in self._loaded or unit not in self._slabs:
            return
        by_device: dict[torch.device, list[Slab]] = defaultdict(list)
        for slab in self._slabs[unit]:
            by_device[slab[0].home].append(slab)
        self._loaded[unit] = []
        try:
            for device, slabs in by_device.items():
                self._loaded[unit].append(transfer.Upload([_bytes_of(slab) for slab in slabs], device))
        except BaseException:
            self.evict(unit)
            raise
        for upload, slabs in zip(self._loaded[unit], by_device.values(), strict=True):
            for (_, regions), memory in zip(slabs, upload.memory, strict=True):
                for region in regions:
                    region.point_into(memory.untyped_storage(), regions[0].start)
            upload.memory.clear()  # the tensors own it now

    def wait(self, unit: object) -> None:
        for upload in self._loaded.get(unit, ()):
            upload.wait()

    def evict(self, unit: object) -> None:
        self.wait(unit)
        self._loaded.pop(unit, None)
        for chunk, regions in self._slabs.get(unit, ()):
            assert chunk.host is not None
            for region in regions:
                region.point_into(chunk.host.untyped_storage())

    def keep_only(self, units: Iterable[object]) -> None:
        for unit in self._loaded.keys() - set(units):
            self.evict(unit)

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

    def _copy_to_host(self, tensors: Sequence[Found], homes: dict[int, torch.device]) -> None:
        groups: dict[object, dict[object, list[Region]]] = defaultdict(lambda: defaultdict(list))
        for region in regions_of(tensors):
            members = [view.found for view in region.views]
            if region.source.type == "cpu":
                wanted = self._device if any(found.registered for found in members) else None
                region.home = homes.get(id(members[0].tensor)) or wanted or region.source
            region.unit = self._unit_of(members)
            region.recast = any(is_recast(found.module) for found in members)
            # Buffers lie apart, so that one that changes leaves the weights' chunks whole and shared.
            groups[members[0].component, region.home, region.weight][region.unit].append(region)
        for units in groups.values():
            for run in runs([region for regions in units.values() for region in regions]):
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
                if last is None or last.unit != region.unit or last.recast or region.recast:
                    self._slabs.setdefault(region.unit, []).append((chunk, []))
                self._slabs[region.unit][-1][1].append(region)
                last = region


def _bytes_of(slab: Slab) -> torch.Tensor:
    chunk, regions = slab
    assert chunk.host is not None
    return chunk.host[regions[0].start : regions[-1].start + regions[-1].nbytes]


def _same_values(view: View, chunk: Chunk, region: Region) -> bool:
    """A round trip through `.to` gives a weight new memory, as does assigning to `.data`. Only its bytes can tell."""
    if chunk.host is None:
        return False
    tensor = view.found.tensor.detach()
    saved = view.over(region.storage_in(chunk.host.untyped_storage())).to(tensor.device)
    return torch.equal(*(one.contiguous().view(-1).view(torch.uint8) for one in (tensor, saved)))


def _changed_error(view: View) -> SleepError:
    return SleepError(
        f"the base weight {view.found.name} has changed since it was copied to the host, and going on would lose the "
        "change. Base weights are taken as frozen; if you mean it, call Sleeper.accept_changes() first"
    )
