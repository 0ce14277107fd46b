"""From a trainer's model, or a mapping of tensors, to a manifest and buckets."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora.errors import brief_errors, listing
from lora.names import joined
from lora.peft.layers import note_packed
from weightsync import refs
from weightsync.base_tensors import dtype_name
from weightsync.errors import UpdateError
from weightsync.versions import checked_version
from weightsync.weights import gathering, marks
from weightsync.weights.buckets import Bucket, BucketWriter, Held
from weightsync.weights.choosing import TensorChoice, choose
from weightsync.weights.manifest import Entry, Piece, WeightsManifest
from weightsync.weights.update import WeightsRefs, WeightsUpdate
from weightsync.weights.values import TensorHasher, bytes_of


class Outgoing(NamedTuple):
    component: str
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Iterator[Tensor]  # its values in order, on the host, at most a bucket at a time


class Source(NamedTuple):
    """The tensors to send. If they are sharded, each rank must go through all the tensors' pieces, in order."""

    tensors: Iterator[Outgoing]
    leads: bool  # false on all but one of the ranks that it is sharded over


def source_of(source: Any, component: str | None) -> Source:
    """Choose the tensors to send. Whatever cannot be sent is refused here, before any collective."""
    choice = choose(source, component)
    return Source(_outgoing(choice), gathering.leads(one.tensor for one in choice.tensors))


def _outgoing(choice: TensorChoice) -> Iterator[Outgoing]:
    streams = gathering.pieces_of([(one.tensor, one.dtype) for one in choice.tensors])
    for one, pieces in zip(choice.tensors, streams, strict=True):
        yield Outgoing(one.component, one.name, one.dtype, tuple(one.tensor.shape), pieces)
    note_packed(choice.copies)


@brief_errors
def pack_weights(source: Any, *, version: int, component: str | None = None) -> WeightsUpdate:
    """A copy of some weights, on the host, for `update_weights`.

    `source` is a module or a pipeline, whose parameters that require grad are taken, LoRA's aside, with the stored
    buffers of each component that has any; or a mapping of names to tensors. `component` says which of the engine's it
    is, where that is not the denoiser, or picks one of a pipeline's. `version` is a whole number from 0, and should
    rise. Under FSDP2 every rank must call this.
    """
    version = checked_version(version)
    manifest, buckets = fill(source_of(source, component), version, lambda bucket: [one.copy() for one in bucket])
    marks.leave(source, component, manifest)
    return WeightsUpdate(manifest.encode(), buckets)


@brief_errors
def publish_weights(source: Any, *, version: int, component: str | None = None) -> WeightsRefs:
    """Pack as `pack_weights` does, but put each bucket in Ray's object store as soon as it is full.

    Under FSDP2 every rank must call this. The first alone uses Ray, and only its refs can be pushed.
    """
    version, found = checked_version(version), source_of(source, component)
    if not found.leads:
        manifest, _ = fill(found, version, lambda bucket: None)
        marks.leave(source, component, manifest)
        return WeightsRefs(manifest.encode(), ())
    failures: list[Exception] = []

    def put_or_go_on(bucket: Bucket) -> Any:
        """Other ranks may be waiting for this one to gather the rest."""
        try:
            return None if failures else refs.put(bucket)
        except Exception as error:
            failures.append(error)

    manifest, buckets = fill(found, version, put_or_go_on)
    if failures:
        buckets.clear()  # or the traceback would keep the store full
        raise failures.pop()
    marks.leave(source, component, manifest)
    return WeightsRefs.of(manifest, buckets)


def fill(source: Source, version: int, put: Callable[[Bucket], Held]) -> tuple[WeightsManifest, list[Held]]:
    """`put` must copy a bucket, whose arrays may be the model's own memory. Another thread examines it meanwhile."""
    examining: list[Future[None]] = []

    def put_and_catch_up(bucket: Bucket) -> Held:
        held = put(bucket)
        while examining:  # or the pieces that wait for it would pile up
            examining.pop().result()
        return held

    filler, placed = BucketWriter(put_and_catch_up), []
    with ThreadPoolExecutor(1) as pool:
        for tensor in source.tensors:
            examiner = TensorHasher(dtype_name(tensor.dtype), tensor.shape)
            pieces: list[Piece] = []
            for data in map(bytes_of, tensor.pieces):
                examining.append(pool.submit(examiner.see, data))
                pieces += filler.add(data)
            placed.append((tensor, examiner, tuple(pieces)))
        filler.flush()
    if names := [joined(one.component, one.name) for one, examiner, _ in placed if not examiner.finite]:
        raise UpdateError(f"the weights have non-finite values (NaN or Inf) in:{listing(names)}")
    entries = (
        Entry(one.component, one.name, dtype_name(one.dtype), one.shape, examiner.digest, pieces)
        for one, examiner, pieces in placed
    )
    return WeightsManifest.of(version, entries), filler.held
