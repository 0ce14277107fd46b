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
    """Check that a registered family matches the stock diffusers pipeline, and that a trainer can replay it.

    The checks run in this order, and stop at the first failure:

    1. The family's media must have the size that the stock pipeline produces from its own noise.
    2. For one sample of each prompt at `eta=0`, every denoiser output must match the stock pipeline's within
       `tolerance`. A failure names the step, and shows both values of each denoiser argument that differs.
    3. The pixels must match within `max(1, 255 * tolerance)` on a scale of 0 to 255, and any sound must match within
       `tolerance`.
    4. The family must not have kept any state on `self`.
    5. Replay from the denoisers alone must reproduce the log-probs bit for bit, before and after the rollout is saved.
       `predict` must have a gradient, and must not read any of the `request_settings`.
    6. With batch invariance on, each sample must be the same alone and in a batch. Replay must also match when a
       batch's rows are at different steps, and must make the same denoiser calls at every step.

    The stock pipeline must accept `latents` or a `generator`. Its scheduler is stepped at first order for the
    comparison, unless the request has `sampler="dpm2"`.

    Check in float32. Most stock pipelines round their latents at each step, so in 16 bits even a correct family can
    exceed the tolerance. A tiny model with random weights is enough if each input changes its output by much more than
    the tolerance. To confirm that, introduce a fault such as a wrong guidance scale, and see that the check fails.

    Args:
        pipeline: A pipeline, a folder, a Hub id, or a function that returns a pipeline. Its weights are frozen, as an
            engine would freeze them, but it is not moved to another device.
        request: What to sample. Use a few steps and three prompts, two of which have the same length. Run the check
            with and without guidance, and once for each further input, such as a `generator`. The whole schedule is
            always checked, so `window`, `tail_steps` and the input `denoising_end` are ignored.
        tolerance: The largest difference allowed from the stock pipeline. For denoiser outputs and sound, a difference
            is divided by the largest absolute stock value if that is above 1. The default is 1e-4 for a float32
            denoiser and 5e-2 for a 16-bit one.
        batch_invariant: Whether the results in check 6 must be equal bit for bit. With `False`, they may differ by
            `tolerance`.

    Returns:
        The largest differences from the stock pipeline over all the prompts, under the keys `denoiser`, `pixels` (on a
        scale of 0 to 255) and, for a model with sound, `audio`.

    Raises:
        AssertionError: A check failed. The message says what differs, and usually which method to look at.
        ValueError: No registered family lists the pipeline's class in its `pipelines`.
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
