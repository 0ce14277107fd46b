"""From a trainer's model or a mapping of tensors, on any device and any number of ranks, to a manifest and buckets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from lora import fsdp
from lora.errors import brief_errors, listing
from lora.names import joined
from lora.peft.layers import note_packed
from weightsync.base import dtype_name
from weightsync.errors import UpdateError
from weightsync.on_ray import refs
from weightsync.versions import checked_version
from weightsync.weights import buckets, marks
from weightsync.weights.buckets import Bucket, BucketWriter, Held, TensorHasher, bytes_of
from weightsync.weights.choosing import TensorChoice, choose
from weightsync.weights.manifest import Entry, Piece, WeightsManifest
from weightsync.weights.update import WeightsRefs, WeightsUpdate

_ALIGNMENT = 8  # the widest dtype's size


class Outgoing(NamedTuple):
    """A tensor on its way into buckets."""

    component: str
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Iterator[Tensor]  # its values in order, on the host, at most a bucket at a time


class Source(NamedTuple):
    """The tensors to send. If they are sharded, each rank must go through all the tensors' pieces, in order."""

    tensors: Iterator[Outgoing]
    leads: bool  # false on all but one of the ranks that it is sharded over


class _RowShard(NamedTuple):
    """A tensor that is sharded by rows, so that each rank's values are one stretch of the whole's."""

    local: Tensor
    first: int  # where this rank's stretch begins
    numel: int  # of the whole
    dtype: torch.dtype


class _Cut(NamedTuple):
    """The values from `start` to `stop` of a tensor, which lie from the byte `at` in a gather."""

    rows: _RowShard
    start: int
    stop: int
    at: int

    @property
    def end(self) -> int:
        return self.at + (self.stop - self.start) * self.rows.dtype.itemsize

    def within(self, buffer: Tensor) -> Tensor:
        return buffer[self.at : self.end].view(self.rows.dtype)


@brief_errors
def pack_weights(source: Any, *, version: int, component: str | None = None) -> WeightsUpdate:
    """Make an update for `update_weights` from a copy, on the host, of some weights.

    `source` is a module or a pipeline, whose parameters that require grad are taken, LoRA's aside, with the stored
    buffers of each component that has any; or a mapping of names to tensors. `component` says which of the engine's it
    is, where that is not the denoiser, or picks one of a pipeline's. `version` is an integer from 0, and should rise.
    Under FSDP2 every rank must call this.
    """
    version = checked_version(version)
    manifest, buckets = fill(source_of(source, component), version, lambda bucket: [one.copy() for one in bucket])
    marks.record_push(source, component, manifest)
    return WeightsUpdate(manifest.encode(), buckets)


@brief_errors
def publish_weights(source: Any, *, version: int, component: str | None = None) -> WeightsRefs:
    """Pack weights, and put each bucket in Ray's object store as soon as it is full.

    `source`, `version` and `component` are as for `pack_weights`. Under FSDP2 every rank must call this. The first
    alone uses Ray, and only its refs can be pushed.
    """
    version = checked_version(version)
    outgoing = source_of(source, component)
    if not outgoing.leads:
        manifest, _ = fill(outgoing, version, lambda bucket: None)
        marks.record_push(source, component, manifest)
        return WeightsRefs(manifest.encode(), ())
    failures: list[Exception] = []

    def put_or_go_on(bucket: Bucket) -> Any:
        """Put the bucket, and keep any failure for later, as other ranks may be waiting to gather the rest."""
        try:
            return None if failures else refs.put(bucket)
        except Exception as error:
            failures.append(error)

    manifest, buckets = fill(outgoing, version, put_or_go_on)
    if failures:
        buckets.clear()  # or the traceback would keep the store full
        raise failures.pop()
    marks.record_push(source, component, manifest)
    return WeightsRefs.of(manifest, buckets)


def fill(source: Source, version: int, put: Callable[[Bucket], Held]) -> tuple[WeightsManifest, list[Held]]:
    """Cut the source into buckets, and return the manifest and what `put` returned for each bucket.

    `put` must copy a bucket, whose arrays may be the model's own memory. Another thread hashes it meanwhile.
    """
    hashing: list[Future[None]] = []

    def put_and_catch_up(bucket: Bucket) -> Held:
        held = put(bucket)
        while hashing:  # or the pieces that wait for it would pile up
            hashing.pop().result()
        return held

    writer = BucketWriter(put_and_catch_up)
    placed = []
    with ThreadPoolExecutor(1) as pool:
        for tensor in source.tensors:
            hasher = TensorHasher(dtype_name(tensor.dtype), tensor.shape)
            pieces: list[Piece] = []
            for data in map(bytes_of, tensor.pieces):
                hashing.append(pool.submit(hasher.see, data))
                pieces += writer.add(data)
            placed.append((tensor, hasher, tuple(pieces)))
        writer.flush()
    names = [joined(sent.component, sent.name) for sent, hasher, _ in placed if not hasher.finite]
    if names:
        raise UpdateError(f"the weights have non-finite values (NaN or Inf) in:{listing(names)}")
    entries = (
        Entry(sent.component, sent.name, dtype_name(sent.dtype), sent.shape, hasher.digest, pieces)
        for sent, hasher, pieces in placed
    )
    return WeightsManifest.of(version, entries), writer.held


def source_of(source: Any, component: str | None) -> Source:
    """Choose the tensors to send. Whatever cannot be sent is refused here, before any collective."""
    choice = choose(source, component)
    return Source(_outgoing(choice), _leads(chosen.tensor for chosen in choice.tensors))


def _outgoing(choice: TensorChoice) -> Iterator[Outgoing]:
    streams = _pieces_of([(chosen.tensor, chosen.dtype) for chosen in choice.tensors])
    for chosen, pieces in zip(choice.tensors, streams, strict=True):
        yield Outgoing(chosen.component, chosen.name, chosen.dtype, tuple(chosen.tensor.shape), pieces)
    note_packed(choice.copies)


def _leads(tensors: Iterable[Any]) -> bool:
    """Tell whether this is the lowest of the ranks that share the tensors."""
    meshes = {tensor.device_mesh for tensor in tensors if fsdp.is_distributed(tensor)}
    return not meshes or distributed.get_rank() == min(int(mesh.mesh.min()) for mesh in meshes)


def _pieces_of(tensors: Sequence[tuple[Any, torch.dtype]]) -> list[Iterator[Tensor]]:
    """Return each tensor's values in its dtype, as flat host tensors. They are read lazily, and must be in order."""
    pieces = []
    queues: dict[Any, list[_RowShard]] = {}
    streams: dict[Any, Iterator[Tensor]] = {}
    for tensor, dtype in tensors:
        axis = _row_axis(tensor)
        if axis is None:
            pieces.append(_from_whole(tensor, dtype))
            continue
        mesh = tensor.device_mesh
        group = mesh.get_group(axis)
        if group not in queues:
            queues[group] = []
            streams[group] = _gathered(queues[group], group, mesh.device_type)
        queues[group].append(_row_shard(tensor, axis, dtype))
        pieces.append(_taken(streams[group], tensor.numel()))
    return pieces


def _row_axis(tensor: Any) -> int | None:
    """Return the mesh axis that shards the rows, if the tensor is replicated on all others, as in FSDP2 and HSDP."""
    if not fsdp.is_distributed(tensor) or not tensor.numel():
        return None
    from torch.distributed.tensor import Shard

    cuts = [(axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(cuts) != 1:
        return None
    axis, placement = cuts[0]
    return axis if type(placement) is Shard and placement.dim == 0 else None


def _row_shard(tensor: Any, axis: int, dtype: torch.dtype) -> _RowShard:
    mesh = tensor.device_mesh
    count = tensor.shape[0]
    rows_each = -(-count // mesh.size(axis))
    first = mesh.get_local_rank(axis) * rows_each * (tensor.numel() // count)
    return _RowShard(tensor.detach().to_local(), first, tensor.numel(), dtype)


def _taken(stream: Iterator[Tensor], numel: int) -> Iterator[Tensor]:
    while numel:
        piece = next(stream)
        numel -= len(piece)
        yield piece


def _gathered(queue: Sequence[_RowShard], group: Any, device: str) -> Iterator[Tensor]:
    for cuts in _bucketfuls(queue):
        buffer = _gather(cuts, group, device)
        yield from [cut.within(buffer) for cut in cuts]


def _bucketfuls(queue: Sequence[_RowShard]) -> Iterator[list[_Cut]]:
    """Cut the queued tensors into gathers of at most a bucket each."""
    size = max(buckets.BUCKET_BYTES // _ALIGNMENT, 1) * _ALIGNMENT
    cuts: list[_Cut] = []
    at = 0
    for rows in queue:
        start = 0
        while start < rows.numel:
            stop = min(rows.numel, start + (size - at) // rows.dtype.itemsize)
            cuts.append(_Cut(rows, start, stop, at))
            start = stop
            at = -(-cuts[-1].end // _ALIGNMENT) * _ALIGNMENT
            if at == size:
                yield cuts
                cuts, at = [], 0
    if cuts:
        yield cuts


def _gather(cuts: Sequence[_Cut], group: Any, device: str) -> Tensor:
    """Gather the cuts to the host: each rank writes its own bytes among zeros, and the greatest of each is kept.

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
        tensor = tensor.detach().to_local() if replicated else fsdp.gather_full(tensor)
    for block in _blocks(tensor.detach(), max(buckets.BUCKET_BYTES // dtype.itemsize, 1)):
        on_host = block.to(dtype).cpu().resolve_neg().contiguous()
        yield on_host.as_strided([on_host.numel()], [1])  # `view` lets a lone value keep any stride


def _blocks(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Yield views of at most `limit` values, in order. Flattening a strided tensor would copy all of it."""
    if tensor.numel() <= limit:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(limit)
    elif rows := limit // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _blocks(row, limit)
