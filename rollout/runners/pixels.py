"""Rollouts that hold pixels and no trajectory, from a loop that is not ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout.errors import NoTrajectory
from rollout.finite import finite_rows
from rollout.policy import Policy
from rollout.request import Request
from rollout.result import Rollout
from rollout.runners.labels import GroupLabel
from rollout.runtime.batch import BatchRows
from rollout.sampling import noise


def trajectory_fields(request: Request) -> list[str]:
    """Those of its fields that only our own step can honour."""
    asked = {
        "sampler": request.sampler is not None,
        "eta": request.eta is not None and bool(np.any(request.eta)),
        "window": request.window is not None and request.window[0] < request.window[1],
        "shared_noise": request.shared_noise and not request.starts,
        "tail_steps": request.tail_steps is not None,
        "decode=False": not request.decode,
        "a rollout's latents to branch from or decode": bool(request.starts),
    }
    return [name for name, present in asked.items() if present]


def refuse_trajectory(request: Request, who: str) -> None:
    if names := trajectory_fields(request):
        raise NoTrajectory(f"{who} gives media but no trajectory, so the request cannot have {' or '.join(names)}")


def generators(label: GroupLabel, rows: BatchRows, draw: int = noise.START) -> list[torch.Generator]:
    """One for each sample, for a loop that draws its own noise."""
    seeds = [noise.key(*label.noise(member), draw) % 2**63 for _, member in rows.identities()]
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def quantised(pixels: torch.Tensor) -> torch.Tensor:
    """From [B, C, ...] in −1 to 1, to uint8 [B, ..., C], on the same device."""
    return (
        (pixels.float() / 2 + 0.5)
        .nan_to_num_(0)
        .clamp_(0, 1)
        .mul_(255)
        .round_()
        .to(torch.uint8)
        .movedim(1, -1)
        .contiguous()
    )


def rollout_of(
    output: Any,
    label: GroupLabel,
    rows: BatchRows,
    policy: Policy,
    finite: Sequence[bool] | None = None,
    *,
    audio: torch.Tensor | None = None,
    audio_rate: int | None = None,
) -> Rollout:
    """From what a pipeline gave for one batch of one prompt: PIL images, or arrays in 0 to 1.

    `finite` is what was seen of the pixels before they became pictures.
    """
    media = torch.from_numpy(np.array(output))
    if media.dim() == 6:  # video can come as one array for the whole batch
        media = media[0]
    if len(media) != len(rows.samples):
        raise RuntimeError(f"this pipeline gave {len(media)} outputs for {len(rows.samples)}; use max_batch_size=1")
    if media.dtype != torch.uint8:
        finite = finite_rows(media).tolist()
        media = media.nan_to_num_(0).clamp_(0, 1).mul_(255).round_().to(torch.uint8)
    if finite is None or len(finite) != len(media):
        finite = [all(finite or ())] * len(media)
    samples = [
        label.sample(rows, position, policy, finite_pixels=one, audio_rate=audio_rate)
        for position, one in enumerate(finite)
    ]
    tensors = {"media": media} if audio is None else {"media": media, "audio": audio}
    return Rollout(samples, tensors, policy.version, policy.digest)
