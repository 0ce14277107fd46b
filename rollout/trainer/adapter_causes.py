"""Deciding whether the trainer holds the adapter that made a rollout, for `replay`'s check and for `diagnose`.

Three things can show that it does, and they are tried in this order:

1. a mark, which `from_peft` left on this model;
2. the digest of a snapshot, if the push came from another process;
3. what this process remembers of a state dict or a file, if that lost some of the trainer's layers, scales or dtype.

Only `take_snapshots` can involve a collective.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from lora import fsdp
from lora.buffer.layout import Layer
from lora.formats.state_dict import Layers
from lora.names import DENOISERS, components_of, joined, unwrapped
from lora.peft import layers, marks
from rollout.families import Denoisers
from rollout.result.base_weights import repeats_casts
from rollout.result.policy import Applied, Policy
from rollout.trainer.causes import some_of
from rollout.trainer.scoring import is_sharded
from weightsync.base import dtype_name

_OTHER_DTYPE = "another dtype"
_GUESSED_SCALE = (
    "a guessed scale: the engine has the trainer's tensors with alpha equal to rank, as a state dict or a file with no "
    "config is read. Push Adapter.from_peft(model), or give from_state_dict the LoraConfig"
)


class Snapshot(NamedTuple):
    """One of the trainer's LoRAs, as its parameters are stored and as its forward pass sees them."""

    stored: Layers
    computed: Layers


class Match(NamedTuple):
    """The finding that the engine's adapter was made from the trainer's."""

    causes: list[str]  # why they compute differently all the same
    misread: bool = False  # something was lost on the way, so the engine's is another adapter


def take_snapshots(model: Any, denoisers: Denoisers) -> dict[str, Snapshot]:
    """Snapshot each LoRA that is on. Under FSDP2 this gathers, in the same way whatever a rank's rollout is."""
    first = next(iter(denoisers.modules.values()))
    snapshots = {}
    for name in layers.enabled_lora_names(denoisers.modules.values()):
        stored = marks.try_snapshot(model, name)
        dtype = layers.fsdp_dtype(first, name)
        snapshots[name] = Snapshot(stored, marks.try_snapshot(model, name, dtype=dtype) if dtype else stored)
    return snapshots


def marks_of(denoisers: Denoisers, trained: Applied) -> dict[nn.Module, marks.Mark]:
    """Return the marks that the snapshot of the engine's adapter left on these denoisers."""
    marked = {denoiser: marks.find(denoiser, trained.digest) for denoiser in denoisers.modules.values()}
    return {denoiser: mark for denoiser, mark in marked.items() if mark}


def match(
    model: Any, denoisers: Denoisers, policy: Policy, snapshots: Mapping[str, Snapshot], *, exact: bool
) -> Match | None:
    """Find the engine's adapter in the trainer, or return None if the trainer has another one.

    `snapshots` may be empty. Without `exact`, a misreading that only rounds is passed over.
    """
    trained = policy.trained
    assert trained is not None

    def remaining(causes: list[str]) -> list[str]:
        """Leave out a dtype that the engine has cast as the trainer does."""
        return [cause for cause in causes if not (repeats_casts(policy.base) and cause.startswith(_OTHER_DTYPE))]

    marked = marks_of(denoisers, trained)
    causes = _by_marks(model, denoisers, trained, marked) if marked else None
    if causes is None:
        causes = _by_digest(denoisers, trained, snapshots)
    if causes is not None:
        return Match(left_out(denoisers, trained) + remaining(causes))
    if not marked:
        causes = remaining(_by_reading(denoisers, trained, exact))
        if causes:
            return Match(causes, misread=True)
    if any(trained.digest in marks.digests_of(snapshot.computed, None) for snapshot in snapshots.values()):
        return Match([_GUESSED_SCALE], misread=True)  # read by another process
    return None


def left_out(denoisers: Denoisers, trained: Applied) -> list[str]:
    """Name the denoisers that have the trained adapter too, but were not in the snapshot that was pushed."""
    marked = marks_of(denoisers, trained)
    adapter_name = next((mark.adapter_name for mark in marked.values()), None)
    return [
        f"an adapter that was not served: the trainer's {name} has {adapter_name!r} too, and the push left that out. "
        "Call Adapter.from_peft on an object that has all the denoisers"
        for name, denoiser in denoisers.modules.items()
        if adapter_name and denoiser not in marked and next(layers.lora_layers(denoiser, adapter_name), None)
    ]


def _by_marks(
    model: Any, denoisers: Denoisers, trained: Applied, marked: Mapping[nn.Module, marks.Mark]
) -> list[str] | None:
    """Return the causes that remain if the marks show that the trainer has the engine's adapter, or else None."""

    def all_hold() -> bool:
        return all(mark.holds(denoiser) for denoiser, mark in marked.items())

    enabled = layers.enabled_lora_names(denoisers.modules.values())
    if any(mark.adapter_name not in enabled for mark in marked.values()):
        return None
    denoiser, mark = next(iter(marked.items()))
    causes = _other_dtype(denoiser, mark.adapter_name, mark.pushed_dtype)
    with _without_weight(model, denoisers, trained) as weighted:
        if mark.adapter_name in weighted and all_hold():
            return causes
    return causes + _unapplied_scale(trained) if all_hold() else None


def _by_digest(denoisers: Denoisers, trained: Applied, snapshots: Mapping[str, Snapshot]) -> list[str] | None:
    """Return the causes that remain if a snapshot has the digest of the engine's adapter, or else None."""
    scale = trained.scale or 1.0
    computed = [snapshot.computed for snapshot in snapshots.values()]
    if scale != 1 and any(trained.digest in marks.digests_of(factors, scale) for factors in computed):
        return []
    if any(trained.digest in marks.digests_of(factors) for factors in computed):
        return _unapplied_scale(trained)
    first = next(iter(denoisers.modules.values()))
    for name, snapshot in snapshots.items():
        if snapshot.stored is not snapshot.computed and trained.digest in marks.digests_of(snapshot.stored):
            return _other_dtype(first, name, None) + _unapplied_scale(trained)
    return None


def _by_reading(denoisers: Denoisers, trained: Applied, exact: bool) -> list[str]:
    """Say what a pushed state dict or file lost of an adapter that the trainer has on, if it was made of one.

    A sharded trainer has no full tensors to compare, so there the layers' names and ranks must show it.
    """
    reading = marks.reading_of(trained.digest)
    if reading is None:
        return []
    sharded = is_sharded(denoisers)
    candidates = []
    for adapter in layers.active_adapters(denoisers.modules):
        held = {(site.component, unwrapped(site.path)): site.layer for site in adapter.sites}
        held = {place: layer for place, layer in held.items() if adapter.name in layers.lora_names(layer)}
        pushed = {_place(layer, denoisers): layer for layer in reading.layers}
        if not all(place in held and _has_rank(held[place], adapter.name, layer) for place, layer in pushed.items()):
            continue
        first = next(iter(pushed))
        if not sharded and not reading.is_from(held[first], adapter.name, rounded=True):
            continue
        causes = _missing([joined(*place) for place in held if place not in pushed])
        causes += _rescaled(adapter, {layer: held[place] for place, layer in pushed.items()}, trained)
        if exact:  # another dtype only rounds
            dtype = reading.probe["down"].dtype
            if pushed[first].follows and (sharded or reading.is_from(held[first], adapter.name, rounded=False)):
                dtype = denoisers.dtype(first[0])  # nothing was lost, and the engine computes in its layer's
            causes += _other_dtype(denoisers.modules[first[0]], adapter.name, dtype)
        candidates.append(causes)
    return min(candidates, key=len, default=[])


def _place(layer: Layer, denoisers: Denoisers) -> tuple[str, str]:
    """Return the trainer's denoiser that a pushed layer is for, and the layer's name in it."""
    is_main = layer.component in ("", *DENOISERS) and layer.component not in denoisers.modules
    return next(iter(denoisers.modules)) if is_main else layer.component, layer.name


def _has_rank(trainer_layer: Any, adapter_name: str, pushed: Layer) -> bool:
    return bool(pushed.targets) or trainer_layer.r[adapter_name] == pushed.rank


def _missing(paths: list[str]) -> list[str]:
    if not paths:
        return []
    return [
        f"a partial adapter: the state dict or file that was pushed lacks the trainer's {some_of(paths)}. "
        "Push Adapter.from_peft(model)"
    ]


def _rescaled(adapter: layers.ActiveAdapter, pairs: dict[Layer, Any], trained: Applied) -> list[str]:
    """Compare the scales. A weight from `set_adapters` may be in the pushed ones, in the request's, or in neither."""

    def unlike(factor: float) -> list[Layer]:
        return [
            layer
            for layer, own in pairs.items()
            if not layer.targets and not math.isclose(layer.scale * factor, own.scaling[adapter.name], rel_tol=1e-6)
        ]

    differing = min(map(unlike, (1.0, trained.scale or 1.0, adapter.weight())), key=len)
    if not differing:
        return []
    if all(layer.scale == 1 for layer in pairs):
        return [_GUESSED_SCALE]
    first = differing[0]
    return [
        f"another scale: the engine has {first.path} at {first.scale:g}, and the trainer at "
        f"{pairs[first].scaling[adapter.name]:g}. The config that came with the pushed tensors has another lora_alpha, "
        "alpha_pattern or use_rslora. Push Adapter.from_peft(model)"
    ]


def _other_dtype(denoiser: nn.Module, adapter_name: str, pushed: torch.dtype | None) -> list[str]:
    """Compare the factors' dtypes. `pushed` is the engine's, or None if it has them as the trainer stores them."""
    layer = next(layers.lora_layers(denoiser, adapter_name), None)
    if layer is None:
        return []
    down = layers.lora_factors(layer, adapter_name)[0]
    stored = layers.local_tensor(down, "weight", fsdp.shards_of(denoiser)).dtype
    trainer_dtype = layers.fsdp_dtype(denoiser, adapter_name) or stored
    engine_dtype = pushed or stored
    if trainer_dtype == engine_dtype:
        return []
    return [
        f"{_OTHER_DTYPE}: the trainer computes the adapter in {dtype_name(trainer_dtype)}, and the engine was given "
        f"it in {dtype_name(engine_dtype)}. Push Adapter.from_peft(model, dtype={trainer_dtype})"
    ]


def _unapplied_scale(trained: Applied) -> list[str]:
    if trained.scale in (None, 1):
        return []
    return [
        f"the rollout was made with lora_scale={trained.scale:g}, or that scale for {trained.name!r} in its stack, "
        "which the trainer does not apply. Sample at 1"
    ]


@contextlib.contextmanager
def _without_weight(model: Any, denoisers: Denoisers, trained: Applied) -> Iterator[set[str]]:
    """Take the rollout's scale off the adapters to which `set_adapters` gave it, and yield their names."""
    roots = dict(denoisers.modules) if isinstance(model, nn.Module) else components_of(model)
    adapters = [] if trained.scale in (None, 1) else layers.active_adapters(roots)
    weighted = [adapter for adapter in adapters if adapter.weight() == trained.scale]
    with contextlib.ExitStack() as stack:
        for adapter in weighted:
            stack.enter_context(adapter.unweighted())
        yield {adapter.name for adapter in weighted}
