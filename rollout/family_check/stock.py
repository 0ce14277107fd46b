"""The stock pipeline's own call, stepped as our sampler steps."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.runners import sound
from rollout.sampling.samplers import sampler_named
from rollout.sampling.spec import SamplingSpec
from rollout.sampling.stepping import Sampler
from rollout.travel import map_nested


def run(
    pipeline: Any, arguments: dict[str, Any], spec: SamplingSpec, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Its pixels, from 0 to 255, and any sound."""
    arguments = map_nested(lambda one: one.to(device) if isinstance(one, Tensor) else one, dict(arguments))
    scheduler, guider = pipeline.scheduler, getattr(pipeline, "guider", None)
    try:
        if guider is not None and "guidance_scale" in arguments:  # such a pipeline's call does not take it
            pipeline.guider = copy.copy(guider)
            pipeline.guider.guidance_scale = arguments.pop("guidance_scale")
        if isinstance(sampler_named(spec.sampler), Sampler):
            pipeline.scheduler = _first_order(scheduler, spec)
        output = pipeline(**arguments, output_type="np")
    except Exception as error:
        error.add_note(f"This is the stock call, with {list(arguments)}. The family's `stock_arguments` chooses those")
        raise
    finally:
        pipeline.scheduler = scheduler
        if guider is not None:
            pipeline.guider = guider
    media = torch.from_numpy(np.array(output[0]))
    return (media * 255).round(), sound.of_output(output, 1)


def _first_order(scheduler: Any, spec: SamplingSpec) -> Any:
    """Its own noise levels, stepped by Euler or DDIM."""
    from diffusers import DDIMScheduler

    if spec.schedule.prediction != "flow":
        return DDIMScheduler.from_config(scheduler.config, clip_sample=spec.schedule.clip is not None)
    options = {"solver_order": 1, "disable_corrector": list(range(len(spec.schedule.timesteps)))}
    options = {name: value for name, value in options.items() if name in scheduler.config}
    return type(scheduler).from_config(scheduler.config, **options) if options else scheduler
