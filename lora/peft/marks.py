"""Telling, with no collective, whether a model's adapter is still as some `from_peft` found it.

Only values can tell: a parameter's `_version` stays put under fused Adam, `.data` swaps and FSDP. A snapshot leaves a
mark on the model, which is enough to take it again; under FSDP, where that would need the other ranks, the mark has a
hash of this rank's shards instead.
"""

import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from lora import fsdp, models
from lora.buffer import flat
from lora.buffer.layout import DTYPES, Layer, Layout
from lora.errors import AdapterError
from lora.formats.state_dict import Layers, is_narrow
from lora.names import chosen_components
from lora.peft.layers import local_tensor, lora_factors, lora_layers
from lora.peft.snapshot import snapshot

_KEPT = 32  # marks for each model, and readings in all
_PROBE = 64  # elements


@dataclass(frozen=True)
class Mark:
    """One snapshot, as one of its components remembers it."""

    digest: str
    adapter_name: str
    component: str | None
    dtype: torch.dtype | None
    roots: Mapping[str, "weakref.ref[nn.Module]"]
    probe: Tensor | None  # a few values of one B, where they were
    shards: str | None

    @property
    def pushed_dtype(self) -> torch.dtype | None:
        """The dtype of the snapshot's factors, if it is known."""
        return self.dtype or getattr(self.probe, "dtype", None)

    def may_hold(self, model: nn.Module) -> Tensor | None:
        """Return whether the probe is unchanged, as a tensor on the device, so with no wait. None means unknown."""
        now = _probe(model, self.adapter_name, fsdp.shards_of(model))
        if now is None or self.probe is None or now.shape != self.probe.shape:
            return None
        return (now == self.probe.to(now.device, now.dtype, non_blocking=self.probe.is_cpu)).all()

    def holds(self, model: nn.Module) -> bool:
        """Return whether the model still has this snapshot. This reads the whole adapter, or this rank's part of it."""
        shards = fsdp.shards_of(model)
        now = _probe(model, self.adapter_name, shards)
        if now is not None and self.probe is not None and now.dtype != self.probe.dtype:
            return bool(self.may_hold(model))  # it has been cast since, and only the probe can be compared
        if shards:
            # A rank that has no part of any B cannot tell, as the first step of training changes nothing else.
            return self.probe is not None and _hash_shards(model, self.adapter_name, shards) == self.shards
        roots = {}
        for name, reference in self.roots.items():
            root = reference()
            if root is not None:
                roots[name] = root
        source = roots.get("", roots) if len(roots) == len(self.roots) else model
        return digest_of(try_snapshot(source, self.adapter_name, self.component, self.dtype)) == self.digest


@dataclass(frozen=True)
class ReadAdapter:
    """An adapter that this process read from a state dict or a file, which may have been a trainer's."""

    digest: str
    layers: list[Layer]  # those that are not a text encoder's
    probe: Mapping[str, Tensor]  # a few values of the first one's A and B, by role

    def is_from(self, layer: Any, adapter_name: str, *, rounded: bool) -> bool:
        """Return whether the first layer has the values of PEFT's unsharded `layer`, perhaps `rounded`."""
        for role, factor in zip(("down", "up"), lora_factors(layer, adapter_name), strict=False):
            own, probe = factor.weight.detach().flatten()[:_PROBE], self.probe[role]
            if rounded:
                own = own.to(probe.dtype)
            if own.is_meta or not torch.equal(own.cpu().double(), probe.double()):
                return False
        return True


# By a model's first LoRA layer, which is the same object through any wrapper.
_marks: "weakref.WeakKeyDictionary[nn.Module, dict[str, Mark]]" = weakref.WeakKeyDictionary()
_readings: deque[ReadAdapter] = deque(maxlen=_KEPT)


def note_reading(digest: str, layout: Layout, buffer: Tensor) -> None:
    """Remember enough of a plain LoRA to tell, later, that it is a trainer's with layers or scales gone astray."""
    layers = [layer for layer in layout.layers if not layer.component.startswith("text_encoder")]
    if layers and all("down" in layer.shapes for layer in layers):
        number = layout.layers.index(layers[0])
        probe = {}
        for extent in layout.extents:
            if extent.layer == number:
                values = buffer[extent.start : extent.start + extent.nbytes].view(DTYPES[extent.part.dtype])
                probe[extent.part.role] = values[:_PROBE].clone()
        _readings.append(ReadAdapter(digest, layers, probe))


def reading_of(digest: str) -> ReadAdapter | None:
    """Return what `note_reading` has kept of that adapter, if it is among the last few."""
    return next((reading for reading in tuple(_readings) if reading.digest == digest), None)


def record_snapshot(
    model: Any, digest: str, adapter_name: str, component: str | None, dtype: torch.dtype | None
) -> None:
    """Mark each component that a snapshot with these arguments has just read."""
    roots = chosen_components(model, component)
    roots = {name: root for name, root in roots.items() if next(lora_layers(root, adapter_name), None)}
    references = {name: weakref.ref(root) for name, root in roots.items()}
    for root in roots.values():
        shards = fsdp.shards_of(root)
        hashed = _hash_shards(root, adapter_name, shards) if shards else None
        probe = _probe(root, adapter_name, shards)
        marks = _marks.setdefault(next(lora_layers(root)), {})
        marks.pop(digest, None)
        marks[digest] = Mark(digest, adapter_name, component, dtype, references, probe, hashed)
        if len(marks) > _KEPT:
            del marks[next(iter(marks))]


def find(model: nn.Module, digest: str) -> Mark | None:
    """Return the mark that a snapshot with this digest left on the model, if it is among the last few."""
    first = next(lora_layers(model), None)
    return None if first is None else _marks.get(first, {}).get(digest)


def try_snapshot(
    model: Any, adapter_name: str, component: str | None = None, dtype: torch.dtype | None = None
) -> Layers:
    """Return a snapshot, or no layers where `Adapter.from_peft` would refuse. Under FSDP2 this gathers."""
    try:
        return snapshot(model, adapter_name, component, dtype)
    except AdapterError:
        return []


def digest_of(layers: Layers) -> str | None:
    """Return the digest that an `Adapter` of these layers would have, or None if they make no adapter."""
    try:
        return flat.examine(*flat.gather(layers))[0]
    except AdapterError:
        return None


def digests_of(layers: Layers, scale: float | None = 1.0) -> set[str]:
    """Return each digest that an adapter may have if these layers are it, applied at `scale`.

    It may have come from `from_peft`, or through a file or a state dict, with or without the adapter's name.
    With a `scale` of None it came without its config, and so was read with alpha equal to rank.
    """
    taken = [(layer._replace(scale=1.0 if scale is None else layer.scale / scale), parts) for layer, parts in layers]
    saved = [(layer._replace(follows=is_narrow(parts)), parts) for layer, parts in taken]
    named = [(layer._replace(live=models.depends_on_live_keys(layer.name)), parts) for layer, parts in saved]
    distinct = {tuple(layer for layer, _ in form): form for form in (taken, saved, named)}
    return set(filter(None, map(digest_of, distinct.values())))


def _probe(model: nn.Module, adapter_name: str, shards: fsdp.Shards) -> Tensor | None:
    """Return a copy of the first few values of the first B that this rank has a part of."""
    for layer in lora_layers(model, adapter_name):
        up = local_tensor(lora_factors(layer, adapter_name)[1], "weight", shards)
        if up.numel():
            return up.flatten()[:_PROBE].clone()
    return None


def _hash_shards(model: nn.Module, adapter_name: str, shards: fsdp.Shards) -> str:
    scales, pieces = [], []
    for layer in lora_layers(model, adapter_name):
        scales.append(float(layer.scaling[adapter_name]))
        for factor in lora_factors(layer, adapter_name):
            for name in ("weight", "bias"):
                if (factor, name) in shards or factor._parameters.get(name) is not None:
                    pieces.append(local_tensor(factor, name, shards).flatten())
    joined = torch.cat([piece.to(pieces[0].device, torch.float32) for piece in pieces]).cpu()
    hasher = xxhash.xxh3_128(repr(scales).encode())
    hasher.update(joined.numpy().data)
    return hasher.hexdigest()
