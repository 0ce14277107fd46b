"""How a sample was made: everything that repeating it needs, apart from its conditioning."""

from dataclasses import dataclass
from typing import Any

import torch

from rollout.policy import Policy
from rollout.sampling.precision import Precision
from rollout.sampling.samplers import SAMPLERS, StepInfo
from rollout.sampling.schedule import Schedule

Conditioning = dict[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class SamplingSpec:
    family: str
    settings: dict[str, Any]  # the family's own: sizes, guidance
    schedule: Schedule
    sampler: str
    eta: float
    window: tuple[int, int]
    shared_noise: bool
    precision: Precision
    exact: bool  # False if compiled or fused
    batch_invariant: bool
    wide_outputs: bool | None  # whether the denoiser gave float32 from narrower arithmetic; None in format 1

    @property
    def length(self) -> int:
        return self.window[1] - self.window[0]

    def step_info(self, step: int) -> StepInfo:
        return StepInfo(self.schedule, step, self.eta if self.window[0] <= step < self.window[1] else 0.0)

    def shares_prediction(self, step: int) -> bool:
        """A group's members part only after the window's first prediction, so that one is shared too."""
        return self.shared_noise and step == self.window[0]

    def stds(self) -> list[float]:
        return [SAMPLERS[self.sampler].std(self.step_info(step)) for step in range(*self.window)]


@dataclass(frozen=True, eq=False)
class Sample:
    call: str  # tells one call's batches from another's
    origin: str  # tells one request's groups from another's
    seed: int
    prompt: str | None
    group: int  # within its request
    groups: int  # how many its request has
    member: int
    label: int  # its group within the rollout
    batch: int  # the place, among its call's samples, of the batch's first
    position: int  # within the batch
    batch_size: int
    policy: Policy
    spec: SamplingSpec | None = None  # None where there is no trajectory
    conditioning: Conditioning | None = None  # one object for the whole group
    finite_pixels: bool = True  # before they became bytes
