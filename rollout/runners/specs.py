"""Checking a request against a model's family, before any work."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollout import limits
from rollout.families import Family
from rollout.families.family import Settings
from rollout.request import Request
from rollout.sampling import samplers
from rollout.sampling.precision import Precision
from rollout.sampling.spec import SamplingSpec


def spec_for(family: Family, pipeline: Any, request: Request, samples: int) -> tuple[SamplingSpec, tuple[int, ...]]:
    """How the request is to be sampled, and the shape of one latent. A back end that is exact has to say so."""
    settings = settings_for(family, pipeline, request)
    shape = tuple(family.latent_shape(pipeline, settings))
    start, stop = request.window or (0, request.steps)
    limits.check_bytes("latents", 4 * math.prod(shape), samples * (stop - start + 2))
    schedule = family.schedule(pipeline, request.steps, settings)
    sampler, eta = samplers.choose(request.sampler, request.eta, schedule)
    spec = SamplingSpec(
        family=family.name,
        settings=settings,
        schedule=schedule,
        sampler=sampler,
        eta=eta,
        window=(start, stop),
        shared_noise=request.shared_noise,
        precision=Precision.current(),
        exact=False,
        batch_invariant=False,
        wide_outputs=None,
    )
    return spec, shape


def given_latents(
    family: Family, pipeline: Any, request: Request, settings: Settings, shape: tuple[int, ...]
) -> Tensor | None:
    latents = family.given_latents(pipeline, request, settings)
    if latents is None:
        return None
    wanted = (request.groups if request.shared_noise else request.size, *shape)
    if not isinstance(latents, Tensor) or latents.shape != wanted:
        each = "group, as the noise is shared" if request.shared_noise else "sample"
        raise ValueError(
            f"latents must have the shape {wanted}, one for each {each}, not {tuple(getattr(latents, 'shape', ()))}"
        )
    return latents.detach().to("cpu", torch.float32).contiguous()


def latents_of_group(given: Tensor, request: Request, group: int, members: Sequence[int]) -> dict[int, Tensor]:
    """Copies, as a view would take the whole tensor along to another process."""
    if request.shared_noise:
        return {0: given[group].clone()}
    return {member: given[group * request.group_size + member].clone() for member in members}


def settings_for(family: Family, pipeline: Any, request: Request) -> Settings:
    """A `ValueError` if the family cannot take the request."""
    accepted = [*family.inputs, "latents"]
    if unknown := [name for name in request.inputs or () if name not in accepted]:
        raise ValueError(f"{unknown[0]} would be ignored: {family.name} takes the inputs {accepted}")
    return family.settings(pipeline, request)
