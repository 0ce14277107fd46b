"""The pipelines of vLLM-Omni that give trajectories, and what a family needs to know of a running one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

from lora.names import denoisers_of
from rollout.errors import NoTrajectory
from rollout.request import Request, check_float

Outline = dict[str, Any]  # plain values, as it crosses vLLM-Omni's RPC


def _packed(pipeline: Any) -> Outline:
    model = pipeline.transformer
    return _image(pipeline) | {"model": {"in_channels": model.in_channels, "guidance_embeds": model.guidance_embeds}}


def _sd3(pipeline: Any) -> Outline:
    if pipeline.scheduler.config.get("use_dynamic_shifting"):
        raise NoTrajectory("with use_dynamic_shifting, vLLM-Omni shifts SD3's schedule by its channels, not its size")
    model = pipeline.transformer
    sizes = {"in_channels": model.in_channels, "patch_size": model.patch_size}
    return _image(pipeline) | {"default_sample_size": model.sample_size, "model": sizes}


def _image(pipeline: Any) -> Outline:
    return {
        "default_sample_size": pipeline.default_sample_size,
        "vae_scale_factor": pipeline.vae_scale_factor,
        "scheduler": dict(pipeline.scheduler.config),
    }


def _wan(pipeline: Any) -> Outline:
    """vLLM-Omni does not read the checkpoint's own boundary, so each request tells it."""
    from diffusers import DiffusionPipeline

    ratio = pipeline.boundary_ratio
    if ratio is None:
        ratio = DiffusionPipeline.load_config(pipeline.od_config.model).get("boundary_ratio")
    model = pipeline.transformer_config
    return {
        "vae_scale_factor_spatial": pipeline.vae_scale_factor_spatial,
        "vae_scale_factor_temporal": pipeline.vae_scale_factor_temporal,
        "scheduler": {"num_train_timesteps": pipeline.scheduler.config.num_train_timesteps},
        "model": {"in_channels": model.in_channels, "patch_size": list(model.patch_size)},
        "config": {
            "boundary_ratio": ratio if "transformer_2" in denoisers_of(pipeline) else None,
            "expand_timesteps": pipeline.expand_timesteps,
        },
    }


def _for_wan(request: Request, extra_args: Mapping[str, Any]) -> Request:
    """vLLM-Omni does not clean text as diffusers does, and fails on an empty prompt, though not on a space."""
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean

    def cleaned(texts: Sequence[str] | str) -> list[str]:
        return [prompt_clean(text) or " " for text in ([texts] if isinstance(texts, str) else texts)]

    inputs = dict(request.inputs or {})
    if request.prompts and "negative_prompt_embeds" in inputs:
        raise ValueError("negative_prompt_embeds would be ignored: vLLM-Omni's Wan reads it only beside prompt_embeds")
    if (shift := check_float("flow_shift", extra_args.get("flow_shift", 1))) <= 0:
        raise ValueError(f"flow_shift must be above 0, not {shift}")
    if (solver := extra_args.get("sample_solver", "unipc")) not in ("unipc", "euler"):
        raise ValueError(f"sample_solver must be 'unipc' or 'euler', not {solver!r}")
    if "negative_prompt" in inputs:
        inputs["negative_prompt"] = cleaned(inputs["negative_prompt"])
    return dataclasses.replace(request, prompts=request.prompts and cleaned(request.prompts), inputs=inputs)


class Model(NamedTuple):
    family: str
    outline: Callable[[Any], Outline]
    ignores: tuple[str, ...] = ()  # inputs of the family's that this pipeline does not read
    defaults: Mapping[str, Any] = MappingProxyType({})  # inputs for which its default stands, not the family's
    extra_args: tuple[str, ...] = ()  # those of vLLM-Omni's that it reads
    # Given a request that the family has checked, and its extra_args.
    adapted: Callable[[Request, Mapping[str, Any]], Request] = lambda request, _: request


# By exact class: a subclass, such as a distilled model's, samples in its own way.
MODELS = {
    "QwenImagePipeline": Model("qwen-image", _packed, defaults={"max_sequence_length": 1024}),
    "FluxPipeline": Model("flux", _packed, ("prompt_2", "negative_prompt_2")),
    "StableDiffusion3Pipeline": Model(
        "sd3", _sd3, ("prompt_2", "prompt_3", "negative_prompt_2", "negative_prompt_3", "clip_skip", "mu")
    ),
    "Wan22Pipeline": Model("wan", _wan, ("sigmas",), extra_args=("flow_shift", "sample_solver"), adapted=_for_wan),
}


def outline_of(pipeline: Any, config: Any) -> Outline:
    """On a rank. Raises `NoTrajectory` if this pipeline, as it is set up, can give none."""
    name = type(pipeline).__name__
    if name not in MODELS:
        raise NoTrajectory(f"vLLM-Omni's {name} gives media but no trajectory; those that do are {', '.join(MODELS)}")
    if getattr(pipeline, "is_dmd", False):
        raise NoTrajectory("vLLM-Omni samples a distilled Wan with no scheduler, so it gives no trajectory")
    if config.cache_backend not in (None, "none"):
        raise NoTrajectory(
            f"cache_backend={config.cache_backend!r} reuses earlier steps' predictions, which no trainer can score, "
            "so it gives no trajectory"
        )
    if config.parallel_config.pipeline_parallel_size > 1:
        raise NoTrajectory("with pipeline parallelism vLLM-Omni gives media but no trajectory")
    return {"name": name, "stepwise": bool(config.step_execution), **MODELS[name].outline(pipeline)}


def as_stock_pipeline(outline: Outline) -> SimpleNamespace:
    """Enough of diffusers' pipeline for the family to check a request, so that it means the same on both back ends."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    parts = {
        "transformer": SimpleNamespace(config=SimpleNamespace(**outline["model"])),
        "scheduler": FlowMatchEulerDiscreteScheduler.from_config(outline["scheduler"]),
        "config": SimpleNamespace(**outline.get("config", {})),
        "text_encoder": True,
    }
    return SimpleNamespace(**outline | parts)
