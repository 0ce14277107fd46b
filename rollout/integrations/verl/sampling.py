"""VeRL-Omni's sampling parameters as a request, and a rollout of one sample as its answer."""

import dataclasses
import math
import random
import secrets
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lora.errors import quoted
from lora.validation import check_choice, check_float, check_int
from rollout.request import Request
from rollout.result.rollout import Rollout
from rollout.sampling.samplers import sampler_named

Params = Mapping[str, Any]

_SDE_TYPES = {"sde": "flow", "dance_sde": "dance", "cps": "cps"}
_OUTPUT_TYPES = ("image", "latent", "both")
_DEFAULT_RANGE = (0, 5)
# Parameters of its other models and algorithms, with the one value that asks nothing of us.
_NEUTRAL = {"num_frames": 1, "aspect_ratio": None, "sde_contiguous": True, "sample_strategy": "random"}


@dataclasses.dataclass
class Output:
    """The fields of VeRL-Omni's `DiffusionOutput`, which the server could not import without all of vLLM-Omni."""

    diffusion_output: Tensor
    log_probs: Tensor | None
    stop_reason: str
    extra_fields: dict[str, Any]
    num_preempted: int | None = None


def request_for(params: Params, **arguments: Any) -> Request:
    """Make a request of the parameters and the family's `arguments`. A `ValueError` names what cannot be honoured."""
    for name, neutral in _NEUTRAL.items():
        if params.get(name) not in (None, neutral):
            raise ValueError(f"{name}={quoted(params[name])} is not supported; leave it at {neutral!r}")
    check_choice("output_type", _output_type(params), _OUTPUT_TYPES)
    sde_type = params.get("sde_type") or "sde"
    check_choice("sde_type", sde_type, _SDE_TYPES)
    sampler = _SDE_TYPES[sde_type]
    eta = check_float("noise_level", params.get("noise_level"))
    max_eta = sampler_named(sampler).max_eta
    if not 0 <= eta <= max_eta:
        raise ValueError(f"noise_level must be from 0 to {max_eta:g} with sde_type={sde_type}, not {eta}")
    steps = check_int("num_inference_steps", params.get("num_inference_steps"), 1)
    seed = secrets.randbits(63) if params.get("seed") is None else check_int("seed", params["seed"])
    return Request(
        steps=steps,
        seed=seed,
        sampler=sampler,
        eta=[eta] * steps,  # the trainer scores every step of the window as stochastic, even the last
        window=_window(params, steps, seed),
        height=params.get("height"),
        width=params.get("width"),
        **arguments,
    )


def completed(sample: Rollout, params: Params, labels: Mapping[str, Any]) -> Output:
    """Return a finished sample's answer. Each tensor is a copy, as a pickled view takes its whole batch along."""
    if not sample.finite.all():
        raise ValueError(f"the sample has NaN or Inf, with version {sample.version} of the adapter")
    start, stop = sample.windows[0]
    fields = {
        "all_latents": sample.latents[0].clone(),
        "all_timesteps": torch.tensor(sample.schedules[0].timesteps[start:stop], dtype=torch.float32),
    }
    for name, embeds in sample.conditioning[0].items():
        fields[name] = embeds.clone()
        if "pooled" not in name:
            fields[f"{name}_mask"] = torch.ones(len(embeds), dtype=torch.int64)
    if _output_type(params) == "both":
        fields["latents_clean"] = sample.final_latents[0].clone()
    result = sample.final_latents[0] if _output_type(params) == "latent" else sample.media[0].permute(2, 0, 1)
    log_probs = _log_probs(sample) if params.get("logprobs") else None
    return Output(result.clone(memory_format=torch.contiguous_format), log_probs, "completed", {**fields, **labels})


def aborted(params: Params, labels: Mapping[str, Any]) -> Output:
    """Return the empty answer of a call that was aborted."""
    dtype = torch.float32 if _output_type(params) == "latent" else torch.uint8
    return Output(torch.empty(0, dtype=dtype), None, "aborted", dict(labels))


def _output_type(params: Params) -> str:
    return params.get("output_type") or "image"


def _window(params: Params, steps: int, seed: int) -> tuple[int, int]:
    """Draw a sample's window from its seed. With no size it is every step but the last."""
    if params.get("sde_window_size") is None:
        return 0, steps - 1
    size = check_int("sde_window_size", params["sde_window_size"], 1)
    edges = params.get("sde_window_range") or _DEFAULT_RANGE
    if not hasattr(edges, "__len__") or len(edges) != 2:
        raise ValueError(f"sde_window_range must be [first, end], not {quoted(edges)}")
    first, end = (check_int("sde_window_range", edge, 0) for edge in edges)
    if not first + size <= end <= steps:
        raise ValueError(
            f"sde_window_range=[{first}, {end}] must have room for sde_window_size={size}, "
            f"and end within num_inference_steps={steps}"
        )
    start = random.Random(seed).randint(first, end - size)
    return start, start + size


def _log_probs(sample: Rollout) -> Tensor:
    """Return the log-probs on the trainer's scale.

    It scores a CPS step as −mean((x′ − μ)²), where ours is the Gaussian's density.
    """
    if sample.samplers[0][0] != "cps":
        return sample.log_probs[0].clone()
    stds = sample.stds[0].double()
    unnormalised = sample.log_probs[0].double() + (stds * math.sqrt(2 * math.pi)).log()
    return torch.where(stds > 0, 2 * stds**2 * unnormalised, 0).float()
