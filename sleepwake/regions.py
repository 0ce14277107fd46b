"""Stretches of memory, the tensors that look into them, and checksums of their bytes.

Moving a region repoints its tensors, so they stay the same objects: ties, views and compiled graphs survive. An
offloaded weight is an ordinary host tensor, safe to read, where a storage resized to nothing would crash the process.

A write through `.data`, NumPy or a fused kernel leaves no trace but its bytes. To download those would cost as much as
`.to("cpu")`, so the device sums them, and only the sums travel.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import xxhash

from sleepwake.tensors import TensorRef, is_recast

_DOWNLOAD_BYTES = 4 << 20  # long enough to hide a copy's latency, and short enough for the allocator to reuse its pages
_WORD_BYTES = 8
_MIN_SUMMED_BYTES = 512


class View:
    """One tensor's place and form within a region, as they were when the region was made."""

    def __init__(self, ref: TensorRef, region_start: int) -> None:
        tensor = ref.tensor
        self.ref = ref
        self.form = tensor.dtype, tensor.shape, tensor.stride()
        self.offset = (tensor.data_ptr() - region_start) // tensor.itemsize
        self.nbytes = _extent(tensor)[1] - tensor.data_ptr()  # from its first value to its last
        self._recast = is_recast(ref.module)
        self._edits = _edits(ref)

    @property
    def edited(self) -> bool:
        """Whether it has changed in a way that shows without reading it."""
        tensor = self.ref.tensor
        dtype = self.form[0] if self._recast else tensor.dtype  # a forward pass that failed may have left it cast
        return _edits(self.ref) != self._edits or (dtype, tensor.shape, tensor.stride()) != self.form

    @property
    def dropped(self) -> bool:
        """Whether it was a parameter or a buffer, and its module no longer holds it."""
        ref = self.ref
        table = ref.module._parameters if ref.weight else ref.module._buffers
        return ref.registered and not any(held is ref.outer for held in table.values())

    def present_bytes(self) -> torch.Tensor:
        """Return the tensor's bytes from its first value to its last, wherever it now is."""
        tensor = self.ref.tensor
        if tensor.dtype != self.form[0]:
            tensor = tensor.detach().to(self.form[0])
        return _raw(tensor, tensor.data_ptr(), tensor.data_ptr() + self.nbytes)

    def fills(self, region: "Region") -> bool:
        """Tell whether the tensor's values, in order, are all the region's bytes."""
        return self.ref.tensor.is_contiguous() and self.ref.tensor.nbytes == region.nbytes

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """Return a new tensor of this form and offset in `storage`."""
        dtype, shape, stride = self.form
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, self.offset, shape, stride)

    def point_at(self, storage: torch.UntypedStorage) -> None:
        tensor = self.ref.tensor
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = self.over(storage)


class Region:
    """Memory that one or more overlapping tensors share."""

    def __init__(self, members: Sequence[TensorRef]) -> None:
        extents = [_extent(ref.tensor) for ref in members]
        widest = max(members, key=lambda ref: ref.tensor.itemsize).tensor
        first = min(start for start, _ in extents)
        self.address = first - (first - widest.data_ptr()) % widest.itemsize
        self.nbytes = max(stop for _, stop in extents) - self.address
        self.views = [View(ref, self.address) for ref in members]
        self.weight = any(ref.weight for ref in members)
        self.source = members[0].tensor.device
        self.home = self.source  # where it is when in use
        self.offload_group: object = None  # what it is loaded together with
        self.recast = any(is_recast(ref.module) for ref in members)
        self.start = 0  # within its chunk

    @property
    def kind(self) -> tuple[str, torch.device, bool]:
        """The key by which regions are grouped into chunks.

        Buffers lie apart, so that one that changes leaves the weights' chunks shared.
        """
        return self.views[0].ref.component, self.home, self.weight

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the region's present bytes in order, each once. On the host they are the tensors' own memory."""
        done = self.address
        for tensor in sorted((view.ref.tensor for view in self.views), key=torch.Tensor.data_ptr):
            start, stop = _extent(tensor)
            if start > done:
                yield np.zeros(start - done, dtype=np.uint8)
            for at in range(max(start, done), stop, _DOWNLOAD_BYTES):
                yield _raw(tensor, at, min(at + _DOWNLOAD_BYTES, stop)).cpu().numpy()
            done = max(done, stop)

    def place_of(self, view: View) -> slice:
        """Return where the view's bytes are in the chunk."""
        start = self.start + view.offset * view.form[0].itemsize
        return slice(start, start + view.nbytes)

    def write_from(self, memory: torch.Tensor) -> None:
        """Copy the region's bytes from `memory`, a whole chunk, into its tensors in place. This counts as no edit."""
        shortest_first = sorted(self.views, key=lambda view: view.nbytes)
        longest_by_address = {view.ref.tensor.data_ptr(): view for view in shortest_first}
        for view in longest_by_address.values():
            tensor = view.ref.tensor
            _raw(tensor, *_extent(tensor)).copy_(memory[self.place_of(view)])

    def sample(self) -> tuple[int, bytes]:
        """Return a place in the chunk, and a few of the region's present bytes from there."""
        tensor = self.views[0].ref.tensor
        start, stop = _extent(tensor)
        return self.start + start - self.address, _raw(tensor, start, min(stop, start + 4096)).cpu().numpy().tobytes()

    def storage_in(self, memory: torch.UntypedStorage, origin: int = 0) -> torch.UntypedStorage:
        """Return the region's own storage within `memory`, which holds the chunk from byte `origin`.

        Saving a tensor in that storage saves nothing else.
        """
        return memory[self.start - origin : self.start - origin + self.nbytes]

    def point_into(self, memory: torch.UntypedStorage, origin: int = 0) -> None:
        """Point the region's tensors into `memory`, which holds the chunk from byte `origin`."""
        storage = self.storage_in(memory, origin)
        for view in self.views:
            view.point_at(storage)


def regions_of(tensors: Iterable[TensorRef]) -> list[Region]:
    """Group overlapping tensors into regions, in the model's order, so that replicas lay their weights out alike."""
    refs = list(tensors)
    by_device: dict[torch.device, list[tuple[int, int, int]]] = defaultdict(list)
    for number, ref in enumerate(refs):
        start, stop = _extent(ref.tensor)
        by_device[ref.tensor.device].append((start, stop, number))
    groups: list[list[int]] = []
    for extents in by_device.values():
        groups += _overlapping(extents)
    regions = []
    for group in sorted(groups, key=min):
        regions.append(Region([refs[number] for number in sorted(group)]))
    return regions


def checksums(stretches: Sequence[torch.Tensor]) -> list[int]:
    """Return a checksum of each flat tensor of bytes, with one download from each device."""
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for number, stretch in enumerate(stretches):
        by_device[stretch.device].append(number)
    by_number: dict[int, int] = {}
    for numbers in by_device.values():
        together = [stretches[number] for number in numbers]
        try:
            values = _device_checksums(together)
        except torch.OutOfMemoryError:  # sleep is how a full device is emptied, so it must need no room there
            values = [_device_checksums([stretch.cpu()])[0] for stretch in together]
        by_number.update(zip(numbers, values, strict=True))
    return [by_number[number] for number in range(len(stretches))]


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the addresses at which the tensor's values start and stop."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _raw(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Return the bytes between two addresses in the tensor's storage."""
    storage = tensor.untyped_storage()
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(storage, start - storage.data_ptr(), (stop - start,), (1,))


def _edits(ref: TensorRef) -> int:
    return sum(tensor._version for tensor in (ref.tensor, ref.outer) if not tensor.is_inference())


def _overlapping(extents: Iterable[tuple[int, int, int]]) -> list[list[int]]:
    """Group the numbers of the (start, stop, number) extents that overlap, directly or through others."""
    groups: list[list[int]] = []
    reach = 0
    for start, stop, number in sorted(extents):
        if start >= reach:
            groups.append([])
        groups[-1].append(number)
        reach = max(reach, stop)
    return groups


def _device_checksums(stretches: Sequence[torch.Tensor]) -> list[int]:
    sums = [_sums(stretch) for stretch in stretches]
    downloaded = torch.cat([part for parts in sums for part in parts]).cpu()
    lengths = [sum(map(len, parts)) for parts in sums]
    return [xxhash.xxh3_64_intdigest(own_sums.numpy().data) for own_sums in downloaded.split(lengths)]


def _sums(stretch: torch.Tensor) -> list[torch.Tensor]:
    """Return the sums of the rows and of the columns of a square of 64-bit words, and the bytes left over.

    Sums of integers are exact in any order. With both kinds, values that only change places show too.
    """
    if len(stretch) < _MIN_SUMMED_BYTES:
        return [stretch]
    words = len(stretch) // _WORD_BYTES
    width = math.isqrt(words) | 1  # odd, so that it is out of step with the weight's own rows
    end = words // width * width * _WORD_BYTES
    body = stretch[:end]
    if body.data_ptr() % _WORD_BYTES or body.storage_offset() % _WORD_BYTES:
        body = body.clone()
    square = body.view(torch.int64).view(-1, width)
    return [square.sum(0).view(torch.uint8), square.sum(1).view(torch.uint8), stretch[end:]]
