"""The weighted average of two adapters' tensors."""

import torch
from torch import Tensor

from lora.buffer import flat
from lora.buffer.layout import Layer, Layout
from lora.errors import AdapterError, listing
from lora.validation import check_float


def interpolated(start: Layout, start_buffer: Tensor, end: Layout, end_buffer: Tensor, weight: float) -> flat.Sources:
    """Return the layers of `start`, with each tensor moved `weight` of the way to that of `end`."""
    weight = check_float("weight", weight)
    if not 0 <= weight <= 1:
        raise ValueError(f"weight must be from 0 to 1, not {weight}")
    _check_alike(start, end)
    layers = []
    for layer, own, others in zip(start.layers, start.views(start_buffer), end.views(end_buffer), strict=True):
        tensors = {role: _lerp(own[role], others[role], weight) for role in own}
        layers.append((layer._replace(parts=flat.describe(tensors)), tensors))
    return layers


def _lerp(start: Tensor, end: Tensor, weight: float) -> Tensor:
    """Interpolate in float32 at least, as 16 bits would round a moving average's small steps away."""
    dtype = torch.float64 if torch.float64 in (start.dtype, end.dtype) else torch.float32
    return torch.lerp(start.to(dtype), end.to(dtype), weight)


def _check_alike(start: Layout, end: Layout) -> None:
    own, others = ({_signature(layer): layer.path for layer in layout.layers} for layout in (start, end))
    paths = own | others
    differing = sorted({paths[signature] for signature in own.keys() ^ others.keys()})
    if differing:
        raise AdapterError(
            "adapters can be averaged only if they have the same layers, shapes and scales, and these differ in:"
            f"{listing(differing)}"
        )


def _signature(layer: Layer) -> bytes:
    """Return what the digest takes from a layer's description, apart from its dtypes and flags."""
    parts = tuple(part._replace(dtype="float32") for part in layer.parts)
    return Layout([layer.unflagged._replace(parts=parts)]).fingerprint
