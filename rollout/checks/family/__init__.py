"""`check_family`: its stages, from the one that says most about a fault to the one that says least."""

import dataclasses
from typing import Any

import torch

from lora.errors import brief_errors
from lora.validation import check_flags, check_float
from rollout.backends.diffusers.loading import load_pipeline
from rollout.checks.family import stock, training
from rollout.checks.family.subject import FamilySubject
from rollout.families import family_for
from rollout.request import Request
from rollout.result.indexing import hashable


@brief_errors
@torch.no_grad()
def check_family(
    pipeline: Any, request: Request, *, tolerance: float | None = None, batch_invariant: bool = True
) -> dict[str, float]:
    """Check a pipeline's family against the stock call and its own replay, and return the largest gaps from stock.

    It raises `AssertionError` at the first difference, and says where that is. `pipeline` is what `Engine` takes, and
    is frozen but not moved. `request` is what to sample. `tolerance` is for the stock call alone: by default 1e-4 in
    float32, else 5e-2. Without `batch_invariant`, batching may change a sample by as much.
    """
    check_flags(batch_invariant=batch_invariant)
    if not isinstance(request, Request):
        raise TypeError(f"expected a pipeline and then a rollout.Request, but the second is a {type(request).__name__}")
    pipeline = load_pipeline(pipeline, None)
    family = family_for(pipeline)
    if not family:
        raise ValueError(f"no family names {type(pipeline).__name__} in its `pipelines`; call register_family first")
    subject = FamilySubject(pipeline, family)
    state = hashable(vars(family))
    default = 1e-4 if subject.dtype.itemsize >= 4 else 5e-2
    tolerance = default if tolerance is None else check_float("tolerance", tolerance)

    inputs = {name: value for name, value in (request.inputs or {}).items() if name != "denoising_end"}
    request = dataclasses.replace(request, window=None, tail_steps=None, decode=True, inputs=inputs)  # the whole run
    gaps = [stock.check(subject, request, group, tolerance) for group in range(request.groups)]
    changed = [name for name, value in hashable(vars(family)) if (name, value) not in state]
    if changed:
        raise subject.parts(f"from a trainer's copy of it, which lacks what it kept in self.{changed[0]}; use settings")

    request = dataclasses.replace(
        request,
        group_size=max(request.group_size, 2),
        sampler=None,
        eta=None,
        shared_noise=False,
        decode=False,
        inputs=stock.without_noise(request.inputs or {}),
    )
    training.check_replay(subject, request)
    training.check_batching(subject, request, tolerance, exact=batch_invariant)
    return {name: max(prompt_gaps[name] for prompt_gaps in gaps) for name in gaps[0]}
