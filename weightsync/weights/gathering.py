"""Bringing tensors' values to the host a bucket at a time, from any device, and from all the ranks that share them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from lora import fsdp
from weightsync.weights import buckets

_ALIGNMENT = 8  # the widest dtype's size


class _Rows(NamedTuple):
    """A tensor that is sharded by rows, so that each rank's values are one stretch of the whole's."""

    local: Tensor
    first: int  # where this rank's stretch begins
    numel: int  # of the whole
    dtype: torch.dtype


class _Cut(NamedTuple):
    """The values from `start` to `stop` of a tensor, which lie from the byte `at` in a gather."""

    rows: _Rows
    start: int
    stop: int
    at: int

    @property
    def end(self) -> int:
        return self.at + (self.stop - self.start) * self.rows.dtype.itemsize

    def within(self, buffer: Tensor) -> Tensor:
        return buffer[self.at : self.end].view(self.rows.dtype)


def leads(tensors: Iterable[Any]) -> bool:
    """Whether this is the lowest of the ranks that share them."""
    meshes = {tensor.device_mesh for tensor in tensors if fsdp.is_distributed(tensor)}
    return not meshes or distributed.get_rank() == min(int(mesh.mesh.min()) for mesh in meshes)


def pieces_of(tensors: Sequence[tuple[Any, torch.dtype]]) -> list[Iterator[Tensor]]:
    """For each, its values in that dtype as flat host tensors. They are read lazily, and must be read in order."""
    found = []
    queues: dict[Any, list[_Rows]] = {}
    streams: dict[Any, Iterator[Tensor]] = {}
    for tensor, dtype in tensors:
        axis = _row_axis(tensor)
        if axis is None:
            found.append(_from_whole(tensor, dtype))
            continue
        mesh = tensor.device_mesh
        group = mesh.get_group(axis)
        if group not in queues:
            queues[group] = []
            streams[group] = _gathered(queues[group], group, mesh.device_type)
        queues[group].append(_rows_of(tensor, axis, dtype))
        found.append(_taken(streams[group], tensor.numel()))
    return found


def _row_axis(tensor: Any) -> int | None:
    """The mesh axis along which its rows are dealt, if it is replicated along all others, as in FSDP2 and HSDP."""
    if not fsdp.is_distributed(tensor) or not tensor.numel():
        return None
    from torch.distributed.tensor import Shard

    cuts = [(axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(cuts) != 1:
        return None
    axis, placement = cuts[0]
    return axis if type(placement) is Shard and placement.dim == 0 else None


def _rows_of(tensor: Any, axis: int, dtype: torch.dtype) -> _Rows:
    mesh, count = tensor.device_mesh, tensor.shape[0]
    rows_each = -(-count // mesh.size(axis))
    first = mesh.get_local_rank(axis) * rows_each * (tensor.numel() // count)
    return _Rows(tensor.detach().to_local(), first, tensor.numel(), dtype)


def _taken(stream: Iterator[Tensor], numel: int) -> Iterator[Tensor]:
    while numel:
        piece = next(stream)
        numel -= len(piece)
        yield piece


def _gathered(queue: Sequence[_Rows], group: Any, device: str) -> Iterator[Tensor]:
    for cuts in _bucketfuls(queue):
        buffer = _gather(cuts, group, device)
        yield from [cut.within(buffer) for cut in cuts]


def _bucketfuls(queue: Sequence[_Rows]) -> Iterator[list[_Cut]]:
    size = max(buckets.BUCKET_BYTES // _ALIGNMENT, 1) * _ALIGNMENT
    cuts: list[_Cut] = []
    at = 0
    for rows in queue:
        start = 0
        while start < rows.numel:
            stop = min(rows.numel, start + (size - at) // rows.dtype.itemsize)
            cuts.append(_Cut(rows, start, stop, at))
            start, at = stop, -(-cuts[-1].end // _ALIGNMENT) * _ALIGNMENT
            if at == size:
                yield cuts
                cuts, at = [], 0
    if cuts:
        yield cuts


def _gather(cuts: Sequence[_Cut], group: Any, device: str) -> Tensor:
    """Each rank writes its own bytes among zeros, and the greatest of each byte is kept.

    An all-gather takes as much from every rank, and a bucket in the middle of a large tensor is all one rank's.
    """
    buffer = torch.zeros(cuts[-1].end, dtype=torch.uint8, device=device)
    for cut in cuts:
        local, first = cut.rows.local, cut.rows.first
        start, stop = max(cut.start, first), min(cut.stop, first + local.numel())
        if start < stop:
            own = local.reshape(-1)[start - first : stop - first]
            cut.within(buffer)[start - cut.start : stop - cut.start].copy_(own)
    distributed.all_reduce(buffer, distributed.ReduceOp.MAX, group)
    return buffer.cpu()


def _from_whole(tensor: Any, dtype: torch.dtype) -> Iterator[Tensor]:
    if not tensor.numel():
        return
    if fsdp.is_distributed(tensor):
        replicated = all(placement.is_replicate() for placement in tensor.placements)
        tensor = tensor.detach().to_local() if replicated else fsdp.whole(tensor)
    for block in _blocks(tensor.detach(), max(buckets.BUCKET_BYTES // dtype.itemsize, 1)):
        on_host = block.to(dtype).cpu().resolve_neg().contiguous()
        yield on_host.as_strided([on_host.numel()], [1])  # `view` lets a lone value keep any stride


def _blocks(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most so many values, in order. Flattening a strided tensor would copy all of it."""
    if tensor.numel() <= most:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(most)
    elif rows := most // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _blocks(row, most)
