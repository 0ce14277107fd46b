"""Each sampler's step x′ = μ + s·ε. One function both draws and scores a step, so the two cannot drift apart."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rollout.sampling.schedule import Schedule


class Point(NamedTuple):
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
    deviation: Callable[[Point], float]
    # From latents, prediction and what the last step remembered, to the mean and what to remember.
    mean: Callable[[Point, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]
    multistep: bool = False


class Step(NamedTuple):
    latents: Tensor
    log_prob: Tensor
    mean: Tensor
    memory: Tensor | None


def step(
    sampler: Sampler,
    point: Point,
    latents: Tensor,
    prediction: Tensor,
    landing: Callable[[Tensor, float], Tensor],
    memory: Tensor | None = None,
) -> Step:
    """Take a step in float32. `landing(mean, deviation)` gives the next latents: a new draw, or the recorded one."""
    mean, memory = sampler.mean(point, latents, prediction.float().contiguous(), memory)
    deviation = sampler.deviation(point)
    if deviation == 0:
        return Step(mean, mean.new_zeros(len(mean)), mean, memory)
    landed = landing(mean, deviation)
    squared = (landed.detach() - mean).square().flatten(1).mean(1)
    return Step(landed, squared * (-0.5 / deviation**2) - math.log(deviation * math.sqrt(2 * math.pi)), mean, memory)


def _sde(default_eta: float, diffusion: Callable[[Point], float]) -> Sampler:
    def mean(point: Point, x: Tensor, v: Tensor, memory: Tensor | None) -> tuple[Tensor, None]:
        if g := diffusion(point):
            v = v + (g * g / (2 * point.sigma)) * (x + (1 - point.sigma) * v)
        return x + (point.next_sigma - point.sigma) * v, None

    def deviation(point: Point) -> float:
        return diffusion(point) * math.sqrt(point.sigma - point.next_sigma)

    return Sampler(("flow",), default_eta, math.inf, deviation, mean)


def _flow_diffusion(point: Point) -> float:
    # The second σ stands in at the first step, where 1 − σ is zero or, as in Wan, very nearly.
    return point.eta * math.sqrt(point.sigma / (1 - min(point.sigma, point.schedule.sigmas[1])))


def _cps_deviation(point: Point) -> float:
    return point.next_sigma * math.sin(point.eta * math.pi / 2)


def _cps_mean(point: Point, x: Tensor, v: Tensor, memory: Tensor | None) -> tuple[Tensor, None]:
    if point.eta == 0:
        return x + (point.next_sigma - point.sigma) * v, None
    kept = point.next_sigma * math.cos(point.eta * math.pi / 2)
    return (1 - point.next_sigma) * (x - point.sigma * v) + kept * (x + (1 - point.sigma) * v), None


def _clean_and_noise(point: Point, x: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """x̂₀ and ε̂ of a noise model. Coefficients are rounded to float32 as DDIMScheduler's are."""
    schedule = point.schedule
    alpha = np.float32(schedule.alphas[point.step][0])
    signal, noise = float(np.sqrt(alpha)), float(np.sqrt(np.float32(1) - alpha))
    if schedule.prediction == "epsilon":
        clean, epsilon = (x - noise * prediction) / signal, prediction
    elif schedule.prediction == "sample":
        clean, epsilon = prediction, (x - signal * prediction) / noise
    else:
        clean, epsilon = signal * x - noise * prediction, signal * prediction + noise * x
    return clean if schedule.clip is None else clean.clamp(-schedule.clip, schedule.clip), epsilon


def _ddim_deviation(point: Point) -> float:
    alpha, following = point.schedule.alphas[point.step]
    return point.eta * math.sqrt((1 - following) / (1 - alpha) * max(1 - alpha / following, 0))


def _ddim_mean(point: Point, x: Tensor, prediction: Tensor, memory: Tensor | None) -> tuple[Tensor, None]:
    clean, epsilon = _clean_and_noise(point, x, prediction)
    following = np.float32(point.schedule.alphas[point.step][1])
    kept = np.sqrt(max(np.float32(1) - following - np.float32(_ddim_deviation(point) ** 2), np.float32(0)))
    return float(np.sqrt(following)) * clean + float(kept) * epsilon, None


def _dpm2_mean(point: Point, x: Tensor, prediction: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
    """DPM-Solver++(2M): second order from the last step's x̂₀, at one call of the denoiser a step."""
    flow = point.schedule.prediction == "flow"

    def signal(sigma: float) -> float:
        return 1 - sigma if flow else math.sqrt(1 - sigma * sigma)

    def log_ratio(sigma: float) -> float:
        return math.log(signal(sigma) / sigma) if signal(sigma) else -math.inf

    clean = x - point.sigma * prediction if flow else _clean_and_noise(point, x, prediction)[0]
    estimate = clean
    if earlier is not None and point.step + 1 < len(point.schedule.timesteps):  # the last step is first order
        before, now, after = map(log_ratio, point.schedule.sigmas[point.step - 1 : point.step + 2])
        estimate = clean + (after - now) / (2 * (now - before)) * (clean - earlier)
    ratio = point.next_sigma / point.sigma
    return ratio * x + (signal(point.next_sigma) - ratio * signal(point.sigma)) * estimate, clean


SAMPLERS = {
    "flow": _sde(0.7, _flow_diffusion),
    "dance": _sde(0.3, lambda point: point.eta),
    "cps": Sampler(("flow",), 0.8, 1.0, _cps_deviation, _cps_mean),
    "ddim": Sampler(("noise",), 1.0, 1.0, _ddim_deviation, _ddim_mean),
    "dpm2": Sampler(("flow", "noise"), 0.0, 0.0, lambda point: 0.0, _dpm2_mean, multistep=True),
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
