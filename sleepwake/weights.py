"""A model's frozen weights: copied to the host once, and from then on only ever copied from there."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from sleepwake import transfer
from sleepwake.chunk import Chunk, fill_all, runs
from sleepwake.errors import SleepError, WeightChanged
from sleepwake.regions import Region, View, regions_of
from sleepwake.tensors import TensorRef


class Slab(NamedTuple):
    """Neighbouring regions of one chunk, which go to the device in one copy."""

    chunk: Chunk
    regions: list[Region]

    def host_bytes(self) -> torch.Tensor:
        first, last = self.regions[0], self.regions[-1]
        return self.chunk.pinned()[first.start : last.start + last.nbytes]

    def point_at(self, memory: torch.Tensor) -> None:
        """Point the regions' tensors into `memory`, a copy of `host_bytes()`."""
        origin = self.regions[0].start
        for region in self.regions:
            region.point_into(memory.untyped_storage(), origin)

    def point_at_host(self) -> None:
        self.chunk.point_at_host(self.regions)


class Weights:
    """The host copy of a model's tensors, in chunks, and which of them are loaded on a device.

    `device`, if given, is the home of parameters and buffers that are found on the host. `offload_group_of` names a
    region's offload group: the regions that are loaded and evicted together.
    """

    def __init__(self, device: torch.device | None, offload_group_of: Callable[[Sequence[TensorRef]], object]) -> None:
        self._given_device = device
        self._offload_group_of = offload_group_of
        self.chunks: list[Chunk] = []
        self._slabs: dict[object, list[Slab]] = {}
        self._loaded: dict[object, list[transfer.Upload]] = {}
        self.devices: set[torch.device] = set()  # those that have held weights; to touch another would make a context

    @property
    def loaded(self) -> set[object]:
        return set(self._loaded)

    def regions(self) -> Iterator[Region]:
        for chunk in self.chunks:
            yield from chunk.regions

    def views(self) -> Iterator[View]:
        for region in self.regions():
            yield from region.views

    def update(self, present: Sequence[TensorRef], *, accept_changes: bool = False) -> None:
        """Bring the host copy in line with the model. Buffers may change; a changed parameter is an error."""
        present_ids = {id(ref.tensor) for ref in present}
        parameters = {ref.name: ref.tensor for ref in present if ref.weight}
        kept: dict[Chunk, list[Region]] = {chunk: [] for chunk in self.chunks}
        kept_ids: set[int] = set()
        homes: dict[int, torch.device] = {}  # by id, for the tensors of regions that must be copied again
        written = self._written(set(self.regions()))
        for chunk in self.chunks:
            for region in chunk.regions:
                changed = _first_changed(region, parameters, written)
                ours = changed and id(_current_tensor(changed, parameters)) in present_ids
                if changed and ours and region.weight and not accept_changes:
                    raise _changed_error(changed)
                ids = {id(view.ref.tensor) for view in region.views}
                if not changed and ids <= present_ids:
                    kept[chunk].append(region)
                    kept_ids |= ids
                else:
                    for view in region.views:
                        homes[id(_current_tensor(view, parameters))] = region.home

        uncopied = [ref for ref in present if id(ref.tensor) not in kept_ids]
        if not homes and not uncopied:
            return
        for chunk, regions in kept.items():
            chunk.regions = regions
        try:
            self._copy_to_host(uncopied, homes)
        finally:
            self._regroup()

    def settle(self, regions: Iterable[Region], homes: Mapping[int, torch.device]) -> None:
        """Tell new regions where they belong. `homes` has that, by a tensor's id, for those that were known before."""
        for region in regions:
            members = [view.ref for view in region.views]
            if region.source.type == "cpu":
                wanted = self._given_device if any(ref.registered for ref in members) else None
                region.home = homes.get(id(members[0].tensor)) or wanted or region.source
            else:
                self.devices.add(region.source)
            region.offload_group = self._offload_group_of(members)

    def swap(self, leaving: Collection[Region], new: Sequence[Chunk]) -> None:
        """Replace the `leaving` regions with the `new` chunks. Tensors on a device keep the values that they have."""
        transfer.synchronize(self.devices)
        pinned = {chunk.home for chunk in self.chunks if chunk.is_pinned}
        for chunk in new:
            chunk.point_at_stored()
        outdated = []
        for chunk in self.chunks:
            chunk.regions = [region for region in chunk.regions if region not in leaving]
            if not chunk.regions:
                outdated.append(None if chunk.private else chunk.host)
                chunk.close()
        self.chunks += new
        self._regroup()
        transfer.return_host_memory()
        # Unmapping a file frees its pages, which is slow, and nothing need wait for it.
        threading.Thread(target=outdated.clear, name="lorasync-unmap").start()
        for chunk in new:
            if chunk.home in pinned and chunk.host is not None:  # now, so that the next wake costs what the last did
                with contextlib.suppress(RuntimeError):
                    chunk.pinned()

    def disturbed(self, regions: Collection[Region]) -> bool:
        """Tell whether `update` might have work to do. It reads only these regions, and does not walk the model."""
        return any(view.edited or view.dropped for view in self.views()) or bool(self._written(regions))

    def would_lose(self, wanted: Iterable[object], unreached: Collection[object]) -> bool:
        """Tell whether loading only the `wanted` offload groups would move a tensor that has been written to.

        Only forward passes have had the `unreached` groups since they were last read. Those write to no parameter, and
        to no tensor on the host, and to read a device is to wait for it.
        """
        for offload_group in self._loaded.keys() ^ set(wanted):
            self.wait(offload_group)
            for chunk, regions in self._slabs.get(offload_group, ()):
                if offload_group not in unreached or (offload_group in self._loaded and not regions[0].weight):
                    if chunk.changed(regions):
                        return True
                elif any(view.edited for region in regions for view in region.views):
                    return True
        return False

    def load(self, offload_group: object) -> None:
        """Start the group's copy to the device. If it does not fit, nothing has changed."""
        if offload_group in self._loaded or offload_group not in self._slabs:
            return
        by_device: dict[torch.device, list[Slab]] = defaultdict(list)
        for slab in self._slabs[offload_group]:
            by_device[slab.chunk.home].append(slab)
        self._loaded[offload_group] = []
        try:
            for device, slabs in by_device.items():
                sources = [slab.host_bytes() for slab in slabs]
                self.devices.add(device)
                self._loaded[offload_group].append(transfer.Upload(sources, device))
        except BaseException:
            self.evict(offload_group)
            raise
        for upload, slabs in zip(self._loaded[offload_group], by_device.values(), strict=True):
            for slab, memory in zip(slabs, upload.memory, strict=True):
                slab.point_at(memory)

    def wait(self, offload_group: object) -> None:
        """Make the compute stream wait until the group's copy has reached the device."""
        for upload in self._loaded.get(offload_group, ()):
            upload.wait()

    def evict(self, offload_group: object) -> None:
        """Point the group's tensors back at the host copy. Nothing is copied."""
        self.wait(offload_group)
        self._loaded.pop(offload_group, None)
        for slab in self._slabs.get(offload_group, ()):
            slab.point_at_host()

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
        """Make sure that every chunk is on disk. If that fails, the files that are new are released."""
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
        def restore(chunk: Chunk, share: bool) -> None:
            chunk.restore_host(share)
            chunk.point_at_host()

        self._fill([chunk for chunk in self.chunks if chunk.host is None], restore)

    def close(self) -> None:
        """Release the files. Tensors keep what they point at."""
        transfer.synchronize(self.devices)
        for chunk in self.chunks:
            chunk.close()
        self.chunks = []
        self._slabs = {}
        self._loaded = {}

    def _written(self, regions: Collection[Region]) -> set[View]:
        for offload_group in self._loaded:
            self.wait(offload_group)
        written: set[View] = set()
        for chunk in self.chunks:
            written |= chunk.changed([region for region in chunk.regions if region in regions])
        return written

    def _copy_to_host(self, tensors: Sequence[TensorRef], homes: Mapping[int, torch.device]) -> None:
        regions = regions_of(tensors)
        self.settle(regions, homes)
        self._fill(chunks_of(regions), self._add_chunk)
        transfer.return_host_memory()

    def _fill(self, chunks: Sequence[Chunk], fill: Callable[[Chunk, bool], None]) -> None:
        """Call `fill` on each chunk. Once any chunk of the model is in private memory, later ones are too."""
        fill_all(chunks, fill, may_share=not any(chunk.private for chunk in self.chunks))

    def _add_chunk(self, chunk: Chunk, share: bool) -> None:
        chunk.copy_to_host(share)
        self.chunks.append(chunk)
        assert chunk.host is not None
        for region in chunk.regions:
            if region.source.type == "cpu":  # free the original now, so the host never holds the model twice
                region.point_into(chunk.host.untyped_storage())

    def _regroup(self) -> None:
        self.chunks = [chunk for chunk in self.chunks if chunk.regions]
        self._slabs = {}
        for chunk in self.chunks:
            if chunk.home.type == "cpu":
                continue
            for slab in _slabs_of(chunk):
                offload_group = slab.regions[0].offload_group
                self._slabs.setdefault(offload_group, []).append(slab)


def chunks_of(regions: Iterable[Region]) -> list[Chunk]:
    """Lay the regions out in chunks, which are still empty."""
    alike: dict[object, list[Region]] = defaultdict(list)
    for region in regions:
        alike[region.kind].append(region)
    chunks: list[Chunk] = []
    for same_kind in alike.values():
        chunks += [Chunk(run) for run in runs(_by_offload_group(same_kind))]
    return chunks


def _by_offload_group(regions: Iterable[Region]) -> list[Region]:
    """Return the same regions, with those of each offload group side by side."""
    groups: dict[object, list[Region]] = defaultdict(list)
    for region in regions:
        groups[region.offload_group].append(region)
    return list(chain.from_iterable(groups.values()))


def _slabs_of(chunk: Chunk) -> list[Slab]:
    slabs: list[Slab] = []
    for region in chunk.regions:
        if slabs and _travel_together(slabs[-1].regions[-1], region):
            slabs[-1].regions.append(region)
        else:
            slabs.append(Slab(chunk, [region]))
    return slabs


def _travel_together(one: Region, other: Region) -> bool:
    # A recast weight leaves its memory at the first forward pass, and must not hold its neighbours'.
    return one.offload_group == other.offload_group and not one.recast and not other.recast


def _current_tensor(view: View, parameters: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return the parameter that now has the view's name, or else the view's own tensor."""
    return parameters.get(view.ref.name, view.ref.tensor)


def _first_changed(region: Region, parameters: Mapping[str, torch.Tensor], written: Collection[View]) -> View | None:
    """Return a view whose tensor has been replaced, or else one whose values are no longer the host copy's."""
    for view in region.views:
        if _current_tensor(view, parameters) is not view.ref.tensor:
            return view
    return next((view for view in region.views if view in written), None)


def _changed_error(view: View) -> SleepError:
    advice = ". To train a LoRA, make the Sleeper with keep_trainable=True" if "lora_" in view.ref.name else ""
    return WeightChanged(
        f"the base weight {view.ref.name} has changed since it was copied to the host, and going on would lose the "
        f"change. Base weights are taken as frozen; if you mean it, call Sleeper.accept_changes() first{advice}"
    )
