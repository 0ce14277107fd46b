"""Each sampler's step x′ = μ + s·ε. One function both draws and scores a step, so the two cannot drift apart."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rollout.sampling.schedule import Schedule


class StepInfo(NamedTuple):
    """Where a step starts."""

    schedule: Schedule
    step: int
    eta: float

    @property
    def sigma(self) -> float:
        return self.schedule.sigmas[self.step]

    @property
    def next_sigma(self) -> float:
        return self.schedule.sigmas[self.step + 1]


@dataclass(frozen=True)
class Sampler:
    suits: tuple[str, ...]  # "flow" models, "noise" models, or both
    default_eta: float
    max_eta: float
    std: Callable[[StepInfo], float]
    # From latents, prediction and what the last step remembered, to the mean and what to remember.
    mean: Callable[[StepInfo, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]
    multistep: bool = False


class Step(NamedTuple):
    latents: Tensor
    log_prob: Tensor
    mean: Tensor
    solver_state: Tensor | None


def step(
    sampler: Sampler,
    info: StepInfo,
    latents: Tensor,
    prediction: Tensor,
    next_sample: Callable[[Tensor, float], Tensor],
    solver_state: Tensor | None = None,
) -> Step:
    """Take a step in float32. `next_sample(mean, std)` gives the next latents: a new draw, or the recorded one."""
    mean, solver_state = sampler.mean(info, latents, prediction.float().contiguous(), solver_state)
    std = sampler.std(info)
    if std == 0:
        return Step(mean, mean.new_zeros(len(mean)), mean, solver_state)
    landed = next_sample(mean, std)
    squared = (landed.detach() - mean).square().flatten(1).mean(1)
    return Step(landed, squared * (-0.5 / std**2) - math.log(std * math.sqrt(2 * math.pi)), mean, solver_state)


def _sde(default_eta: float, diffusion: Callable[[StepInfo], float]) -> Sampler:
    def mean(info: StepInfo, x: Tensor, v: Tensor, solver_state: Tensor | None) -> tuple[Tensor, None]:
        if g := diffusion(info):
            v = v + (g * g / (2 * info.sigma)) * (x + (1 - info.sigma) * v)
        return x + (info.next_sigma - info.sigma) * v, None

    def std(info: StepInfo) -> float:
        return diffusion(info) * math.sqrt(info.sigma - info.next_sigma)

    return Sampler(("flow",), default_eta, math.inf, std, mean)


def _flow_diffusion(info: StepInfo) -> float:
    # The second σ stands in at the first step, where 1 − σ is zero or, as in Wan, very nearly.
    return info.eta * math.sqrt(info.sigma / (1 - min(info.sigma, info.schedule.sigmas[1])))


def _cps_std(info: StepInfo) -> float:
    return info.next_sigma * math.sin(info.eta * math.pi / 2)


def _cps_mean(info: StepInfo, x: Tensor, v: Tensor, solver_state: Tensor | None) -> tuple[Tensor, None]:
    if info.eta == 0:
        return x + (info.next_sigma - info.sigma) * v, None
    kept = info.next_sigma * math.cos(info.eta * math.pi / 2)
    return (1 - info.next_sigma) * (x - info.sigma * v) + kept * (x + (1 - info.sigma) * v), None


def _clean_and_noise(info: StepInfo, x: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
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


def _ddim_std(info: StepInfo) -> float:
    alpha, following = info.schedule.alphas[info.step]
    return info.eta * math.sqrt((1 - following) / (1 - alpha) * max(1 - alpha / following, 0))


def _ddim_mean(info: StepInfo, x: Tensor, prediction: Tensor, solver_state: Tensor | None) -> tuple[Tensor, None]:
    clean, epsilon = _clean_and_noise(info, x, prediction)
    following = np.float32(info.schedule.alphas[info.step][1])
    kept = np.sqrt(max(np.float32(1) - following - np.float32(_ddim_std(info) ** 2), np.float32(0)))
    return float(np.sqrt(following)) * clean + float(kept) * epsilon, None


def _dpm2_mean(info: StepInfo, x: Tensor, prediction: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
    """DPM-Solver++(2M): second order from the last step's x̂₀, at one call of the denoiser a step."""
    flow = info.schedule.prediction == "flow"

    def signal(sigma: float) -> float:
        return 1 - sigma if flow else math.sqrt(1 - sigma * sigma)

    def log_ratio(sigma: float) -> float:
        return math.log(signal(sigma) / sigma) if signal(sigma) else -math.inf

    clean = x - info.sigma * prediction if flow else _clean_and_noise(info, x, prediction)[0]
    estimate = clean
    if earlier is not None and info.step + 1 < len(info.schedule.timesteps):  # the last step is first order
        before, now, after = map(log_ratio, info.schedule.sigmas[info.step - 1 : info.step + 2])
        estimate = clean + (after - now) / (2 * (now - before)) * (clean - earlier)
    ratio = info.next_sigma / info.sigma
    return ratio * x + (signal(info.next_sigma) - ratio * signal(info.sigma)) * estimate, clean


SAMPLERS = {
    "flow": _sde(0.7, _flow_diffusion),
    "dance": _sde(0.3, lambda info: info.eta),
    "cps": Sampler(("flow",), 0.8, 1.0, _cps_std, _cps_mean),
    "ddim": Sampler(("noise",), 1.0, 1.0, _ddim_std, _ddim_mean),
    "dpm2": Sampler(("flow", "noise"), 0.0, 0.0, lambda info: 0.0, _dpm2_mean, multistep=True),
}


def choose(name: str | None, eta: float | None, schedule: Schedule) -> tuple[str, float]:
    kind = "flow" if schedule.prediction == "flow" else "noise"
    suitable = [candidate for candidate, sampler in SAMPLERS.items() if kind in sampler.suits]
    name = name or suitable[0]
    if name not in suitable:
        raise ValueError(f"the sampler {name!r} does not suit a {kind} model; choose from {suitable}")
    sampler = SAMPLERS[name]
    if eta is not None and eta > sampler.max_eta:
        raise ValueError(f"eta can be at most {sampler.max_eta:g} with the sampler {name!r}, not {eta}")
    return name, sampler.default_eta if eta is None else eta
