"""The tensors that a trainer's model, or a mapping, has to send."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora.peft.layers import note_packed
from weightsync.weights import gathering
from weightsync.weights.choosing import Choice, choose


class Outgoing(NamedTuple):
    component: str
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Iterator[Tensor]  # its values in order, on the host, at most a bucket at a time


class Source(NamedTuple):
    """Where it is sharded, each rank must go through all the tensors' pieces, in order."""

    tensors: Iterator[Outgoing]
    leads: bool  # false on all but one of the ranks that it is sharded over


def source_of(source: Any, component: str | None) -> Source:
    """Whatever cannot be sent is refused here, before any collective."""
    choice = choose(source, component)
    return Source(_outgoing(choice), gathering.leads(one.tensor for one in choice.tensors))


def _outgoing(choice: Choice) -> Iterator[Outgoing]:
    streams = gathering.pieces_of([(one.tensor, one.dtype) for one in choice.tensors])
    for one, pieces in zip(choice.tensors, streams, strict=True):
        yield Outgoing(one.component, one.name, one.dtype, tuple(one.tensor.shape), pieces)
    note_packed(choice.copies)
