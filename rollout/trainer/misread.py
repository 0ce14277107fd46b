"""A pushed state dict or file that has the trainer's tensors, but not all of them, or not their scales or dtype.

Its digest is not the trainer's, so it would pass for an older version. Only the process that read it can tell.
"""

import math
from typing import Any

from lora import marks
from lora.layout import Layer
from lora.names import DENOISERS, joined, unwrapped
from rollout.families import Denoisers
from rollout.peft_layers import PeftAdapter, active_in
from rollout.policy import Applied
from rollout.trainer import causes
from rollout.trainer.batching import is_sharded


def differences(denoisers: Denoisers, trained: Applied, *, exact: bool) -> list[str]:
    """Empty unless the engine's adapter was made of one that the trainer has on. No collective is involved.

    A sharded trainer has no whole tensors to compare, so there the layers' names and ranks must show it.
    """
    reading = marks.reading_of(trained.digest)
    if reading is None:
        return []
    sharded, candidates = is_sharded(denoisers), []
    for adapter in active_in(denoisers.modules):
        own = {(site.component, unwrapped(site.path)): site.layer for site in adapter.sites}
        own = {place: layer for place, layer in own.items() if adapter.name in getattr(layer, "lora_A", ())}
        pushed = {_place(layer, denoisers): layer for layer in reading.layers}
        if not all(place in own and _has_rank(own[place], adapter.name, layer) for place, layer in pushed.items()):
            continue
        first = next(iter(pushed))
        if not sharded and not reading.is_from(own[first], adapter.name, rounded=True):
            continue
        found = _missing([joined(*place) for place in own if place not in pushed])
        found += _rescaled(adapter, {layer: own[place] for place, layer in pushed.items()}, trained)
        if exact:  # another dtype only rounds
            dtype = reading.probe["down"].dtype
            if pushed[first].follows and (sharded or reading.is_from(own[first], adapter.name, rounded=False)):
                dtype = denoisers.dtype(first[0])  # nothing was lost, and the engine computes in its layer's
            found += causes.factor_dtype(denoisers.modules[first[0]], adapter.name, dtype)
        candidates.append(found)
    return min(candidates, key=len, default=[])


def _place(layer: Layer, denoisers: Denoisers) -> tuple[str, str]:
    is_main = layer.component in ("", *DENOISERS) and layer.component not in denoisers.modules
    return next(iter(denoisers.modules)) if is_main else layer.component, layer.name


def _has_rank(own: Any, adapter_name: str, pushed: Layer) -> bool:
    return bool(pushed.targets) or own.r[adapter_name] == pushed.rank


def _missing(paths: list[str]) -> list[str]:
    if not paths:
        return []
    return [
        f"a partial adapter: the state dict or file that was pushed lacks the trainer's {causes.some_of(paths)}. "
        "Push Adapter.from_peft(model)"
    ]


def _rescaled(adapter: PeftAdapter, pairs: dict[Layer, Any], trained: Applied) -> list[str]:
    """A weight from `set_adapters` may be in the pushed scales, in the request's, or in neither."""

    def unlike(factor: float) -> list[Layer]:
        return [
            layer
            for layer, own in pairs.items()
            if not layer.targets and not math.isclose(layer.scale * factor, own.scaling[adapter.name], rel_tol=1e-6)
        ]

    layers = min(map(unlike, (1.0, trained.scale or 1.0, adapter.weight())), key=len)
    if not layers:
        return []
    if all(layer.scale == 1 for layer in pairs):
        return [causes.GUESSED_SCALE]
    first = layers[0]
    return [
        f"another scale: the engine has {first.path} at {first.scale:g}, and the trainer at "
        f"{pairs[first].scaling[adapter.name]:g}. The config that came with the pushed tensors has another lora_alpha, "
        "alpha_pattern or use_rslora. Push Adapter.from_peft(model)"
    ]
