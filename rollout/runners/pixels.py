"""Rollouts that hold pixels and no trajectory, from a loop that is not ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout.errors import NoTrajectory
from rollout.groups import Ticket
from rollout.policy import Policy
from rollout.request import Request
from rollout.sampling import noise
from rollout.sampling.spec import Conditioning, Sample, SamplingSpec


def refuse_trajectory(request: Request, who: str) -> None:
    asked = {
        "sampler": request.sampler is not None,
        "eta": bool(request.eta),
        "window": request.window is not None and request.window[0] < request.window[1],
        "shared_noise": request.shared_noise,
    }
    if names := [name for name, present in asked.items() if present]:
        raise NoTrajectory(f"{who} gives media but no trajectory, so the request cannot have {' or '.join(names)}")


def torch_seed(request: Request, sample: int) -> int:
    return noise.key(request.seed, *divmod(sample, request.group_size), noise.START) % 2**63


def samples_of(
    request: Request,
    ticket: Ticket,
    policy: Policy,
    batch: Sequence[int],
    spec: SamplingSpec | None = None,
    conditionings: dict[int, Conditioning] | None = None,
) -> list[Sample]:
    return [
        Sample(
            call=ticket.call,
            origin=ticket.origin,
            seed=request.seed,
            prompt=request.prompts[group] if request.prompts else None,
            group=group,
            groups=request.groups,
            member=member,
            label=group,
            batch=batch[0],
            position=position,
            batch_size=len(batch),
            policy=policy,
            spec=spec,
            conditioning=conditionings[group] if conditionings else None,
        )
        for position, (group, member) in enumerate(divmod(sample, request.group_size) for sample in batch)
    ]


def quantised(pixels: torch.Tensor) -> torch.Tensor:
    """From [B, C, ...] in −1 to 1, to uint8 [B, ..., C], on the same device."""
    return (pixels.float() / 2 + 0.5).clamp_(0, 1).mul_(255).round_().to(torch.uint8).movedim(1, -1).contiguous()


def as_bytes(output: Any) -> torch.Tensor:
    """From a pipeline's PIL images, or its arrays in 0 to 1, to uint8."""
    array = np.array(output)
    return torch.from_numpy(array if array.dtype == np.uint8 else (array.clip(0, 1) * 255).round().astype(np.uint8))
