"""A step x′ = μ + s·ε. One function both draws and scores it, so the two cannot drift apart."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from rollout.sampling.schedule import Schedule


class StepInfo(NamedTuple):
    """Where a step starts."""

    schedule: Schedule
    step: int
    eta: float  # 0 outside the window

    @property
    def sigma(self) -> float:
        return self.schedule.sigmas[self.step]

    @property
    def next_sigma(self) -> float:
        return self.schedule.sigmas[self.step + 1]


class Sampler(ABC):
    """A Gaussian step. Its methods run on the engine and on the trainer, and must depend on their arguments alone.

    `info` has the step's `sigma`, `next_sigma` and `eta`, its number as `step`, and the whole `schedule`.
    """

    suits: ClassVar[tuple[str, ...]] = ("flow",)  # "flow" models, "noise" models, or both
    default_eta: ClassVar[float] = 1.0
    max_eta: ClassVar[float] = math.inf
    quiet_last_step: ClassVar[bool] = False  # whether one eta for all the steps leaves the last deterministic

    @abstractmethod
    def std(self, info: StepInfo) -> float:
        """s, which is 0 where `info.eta` is."""

    @abstractmethod
    def mean(self, info: StepInfo, latents: Tensor, prediction: Tensor) -> Tensor:
        """μ, for a float32 batch. A flow model's `prediction` is the velocity; see `info.schedule.prediction`."""


class Solver(ABC):
    """A deterministic step that remembers the last one. It has no density, so nothing has to replay it."""

    suits: ClassVar[tuple[str, ...]] = ("flow", "noise")
    default_eta = max_eta = 0.0
    quiet_last_step = False

    def std(self, info: StepInfo) -> float:
        return 0.0

    @abstractmethod
    def solve(self, info: StepInfo, x: Tensor, prediction: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        """The next latents, and what to remember as `earlier`."""


class Step(NamedTuple):
    latents: Tensor
    log_prob: Tensor
    mean: Tensor
    solver_state: Tensor | None


def step(
    sampler: Sampler | Solver,
    info: StepInfo,
    latents: Tensor,
    prediction: Tensor,
    next_sample: Callable[[Tensor, float], Tensor],
    solver_state: Tensor | None = None,
) -> Step:
    """Take a step in float32. `next_sample(mean, std)` gives the next latents: a new draw, or the recorded one."""
    prediction = prediction.float().contiguous()
    if isinstance(sampler, Solver):
        mean, solver_state = sampler.solve(info, latents, prediction, solver_state)
    else:
        mean, solver_state = sampler.mean(info, latents, prediction), None
    if not isinstance(mean, Tensor) or (mean.shape, mean.dtype) != (latents.shape, latents.dtype):
        found = f"{mean.dtype} of {list(mean.shape)}" if isinstance(mean, Tensor) else f"a {type(mean).__name__}"
        raise ValueError(f"{type(sampler).__name__}.mean must give float32 of {list(latents.shape)}, not {found}")
    std = sampler.std(info)
    if std == 0:
        return Step(mean, mean.new_zeros(len(mean)), mean, solver_state)
    landed = next_sample(mean, std)
    squared = (landed.detach() - mean).square().flatten(1).mean(1)
    return Step(landed, squared * (-0.5 / std**2) - math.log(std * math.sqrt(2 * math.pi)), mean, solver_state)


def clean_and_noise(info: StepInfo, x: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """x̂₀ and ε̂ of a noise model. Coefficients are rounded to float32 as DDIMScheduler's are."""
    schedule = info.schedule
    alpha = np.float32(schedule.alphas[info.step][0])
    signal, noise = float(np.sqrt(alpha)), float(np.sqrt(np.float32(1) - alpha))
    if schedule.prediction == "epsilon":
        clean, epsilon = (x - noise * prediction) / signal, prediction
    elif schedule.prediction == "sample":
        clean, epsilon = prediction, (x - signal * prediction) / noise
    else:
        clean, epsilon = signal * x - noise * prediction, signal * prediction + noise * x
    return clean if schedule.clip is None else clean.clamp(-schedule.clip, schedule.clip), epsilon
