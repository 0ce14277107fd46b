"""LTX-2's guidance: away from up to three weaker passes, by one scale for the video and another for the sound."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollout.families.call_arguments import note
from rollout.families.family import Settings
from rollout.families.guidance import NEGATIVE
from rollout.request import Request, check_float, check_int

_BLOCKS = "spatio_temporal_guidance_blocks"
_DEFAULTS = {  # the video's, and the sound's, whose name starts with "audio_"
    "guidance_scale": (3.0, 7.0),
    "stg_scale": (1.0, 1.0),
    "modality_scale": (3.0, 3.0),
    "guidance_rescale": (0.7, 0.7),
}
_OFF = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0}  # a pass is made if either scale is above this
INPUTS = (*list(_DEFAULTS)[1:], *(f"audio_{name}" for name in _DEFAULTS), _BLOCKS)


def settings(config: Any, request: Request) -> Settings:
    """`weights` has each weaker pass that is made, by its scale's name. Weights and `rescales` are [video, sound]."""
    inputs = dict(request.inputs or {})
    if request.guidance_scale is not None:
        inputs["guidance_scale"] = request.guidance_scale
    weights = {}
    for name, off in _OFF.items():
        if max(scales := _scales(inputs, name)) > off:
            weights[name] = [scale - off for scale in scales]
    blocks = _perturbed_blocks(config, inputs, "stg_scale" in weights)
    if not blocks:
        weights.pop("stg_scale", None)  # the stock pipeline makes the pass, and gets the same prediction again
    rescales = []
    for stream, rescale in enumerate(_scales(inputs, "guidance_rescale")):
        moved = any(both[stream] for both in weights.values())
        rescales.append(rescale if moved else 0.0)
    return {"weights": weights, "rescales": rescales, "perturbed_blocks": blocks}


def _scales(inputs: Mapping[str, Any], name: str) -> list[float]:
    scales = []
    for key, default in zip((name, f"audio_{name}"), _DEFAULTS[name], strict=True):
        scales.append(check_float(key, inputs.get(key, default)))
        if scales[-1] < 0:
            raise ValueError(f"{key} must not be negative, but is {scales[-1]}")
    if scales[0] > _OFF.get(name, 0.0) and not scales[1]:
        note(f"audio_{name} of 0 or None does not turn it off: the stock pipeline takes {name} for it")
    return [scales[0], scales[1] or scales[0]]


def _perturbed_blocks(config: Any, inputs: Mapping[str, Any], on: bool) -> list[int]:
    """Those in which spatio-temporal guidance skips self-attention."""
    if not isinstance(given := inputs.get(_BLOCKS, [28]), list | tuple) or (on and not given):
        raise ValueError(f"{_BLOCKS} must be a list of one or more blocks' numbers, not {given!r:.200}")
    blocks = sorted({check_int(_BLOCKS, block, 0) for block in given})
    if not on or not config.perturbed_attn:  # LTX-2.0 cannot skip it
        return []
    return [block for block in blocks if block < config.num_layers]


def guide(
    run: Callable[..., Sequence[Tensor]], streams: Sequence[Tensor], sigmas: Tensor, settings: Settings
) -> list[Tensor]:
    """The velocities of the video's and the sound's tokens. `run(side, **options)` predicts both, in float32."""
    passes: dict[str, dict[str, Any]] = {
        "guidance_scale": {"side": NEGATIVE},
        "stg_scale": {"side": "", _BLOCKS: settings["perturbed_blocks"]},
        "modality_scale": {"side": "", "isolate_modalities": True},
    }
    made = [name for name in passes if name in settings["weights"]]
    if settings.get("detached"):
        whole = run("")
        with torch.no_grad():
            weaker = {name: run(**passes[name]) for name in made}
    else:
        weaker = {name: run(**passes[name]) for name in made}
        whole = run("")  # last, as the others skip layers, and DDP looks for unused ones in the last pass alone
    velocities = []
    for stream, (tokens, plain) in enumerate(zip(streams, whole, strict=True)):
        guided = plain
        for name in made:
            guided = guided + settings["weights"][name][stream] * (plain - weaker[name][stream])
        if rescale := settings["rescales"][stream]:
            guided = guided + rescale * _to_plain_spread(tokens, plain, guided, sigmas)
        velocities.append(guided)
    return velocities


def _to_plain_spread(tokens: Tensor, plain: Tensor, guided: Tensor, sigmas: Tensor) -> Tensor:
    """What to add to `guided`, for the clean sample that it predicts to have the deviation that `plain`'s has."""
    clean = tokens - sigmas * guided
    ratio = (tokens - sigmas * plain).std((1, 2), keepdim=True) / clean.std((1, 2), keepdim=True)
    return (1 - ratio) * clean / sigmas.clamp(min=1e-6)  # at σ = 0 the ratio is 1
