"""A step x′ = μ + s·ε, and the samplers that define it. One function both draws and scores a step."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from lora.errors import brief_errors, quoted
from rollout.sampling.schedule import Schedule

Eta = float | tuple[float, ...]  # one for all the steps, or one for each


class StepInfo(NamedTuple):
    """One step's place in its schedule, and its `eta`."""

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
    """A Gaussian step x′ = μ + s·ε. Subclass it, and give an instance to `register_sampler`.

    Its methods run on the engine and on the trainer, and must depend on their arguments alone. Their `info` has the
    step's `sigma`, `next_sigma` and `eta`, its number as `step`, and the whole `schedule`.
    """

    suits: ClassVar[tuple[str, ...]] = ("flow",)  # "flow" models, "noise" models, or both
    default_eta: ClassVar[float] = 1.0
    max_eta: ClassVar[float] = math.inf
    quiet_last_step: ClassVar[bool] = False  # whether one eta for all the steps leaves the last deterministic

    @abstractmethod
    def std(self, info: StepInfo) -> float:
        """Return the standard deviation s of the step `info`. It must be 0 where `info.eta` is."""

    @abstractmethod
    def mean(self, info: StepInfo, latents: Tensor, prediction: Tensor) -> Tensor:
        """Return the mean μ of the step `info`, from a float32 batch of `latents` and the model's `prediction`.

        A flow model's `prediction` is the velocity. For other models, see `info.schedule.prediction`.
        """


class Solver(ABC):
    """A deterministic step that remembers the last one. It has no density, so nothing has to replay it."""

    suits: ClassVar[tuple[str, ...]] = ("flow", "noise")
    default_eta = max_eta = 0.0
    quiet_last_step = False

    def std(self, info: StepInfo) -> float:
        return 0.0

    @abstractmethod
    def solve(self, info: StepInfo, x: Tensor, prediction: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the next latents, and what the next step is to get as `earlier`."""


class Step(NamedTuple):
    """The result of one step, for a batch."""

    latents: Tensor
    log_prob: Tensor
    mean: Tensor
    solver_state: Tensor | None


def take_step(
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
        returned = f"{mean.dtype} of {list(mean.shape)}" if isinstance(mean, Tensor) else f"a {type(mean).__name__}"
        raise ValueError(f"{type(sampler).__name__}.mean must give float32 of {list(latents.shape)}, not {returned}")
    std = sampler.std(info)
    if std == 0:
        return Step(mean, mean.new_zeros(len(mean)), mean, solver_state)
    next_latents = next_sample(mean, std)
    squared = (next_latents.detach() - mean).square().flatten(1).mean(1)
    return Step(next_latents, squared * (-0.5 / std**2) - math.log(std * math.sqrt(2 * math.pi)), mean, solver_state)


def clean_and_noise(info: StepInfo, x: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """Return x̂₀ and ε̂ of a noise model. Coefficients are rounded to float32 as DDIMScheduler's are."""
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


class Dance(Sampler):
    """DanceGRPO's SDE step, whose diffusion coefficient is `eta` itself."""

    default_eta = 0.3
    quiet_last_step = True  # its noise does not shrink with σ, and no later step would remove it

    def diffusion(self, info: StepInfo) -> float:
        return info.eta

    def std(self, info: StepInfo) -> float:
        return self.diffusion(info) * math.sqrt(info.sigma - info.next_sigma)

    def mean(self, info: StepInfo, x: Tensor, v: Tensor) -> Tensor:
        g = self.diffusion(info)
        if g:
            v = v + (g * g / (2 * info.sigma)) * (x + (1 - info.sigma) * v)
        return x + (info.next_sigma - info.sigma) * v


class Flow(Dance):
    """Flow-GRPO's SDE step, whose diffusion coefficient is `eta` times √(σ / (1 − σ))."""

    default_eta = 0.7
    quiet_last_step = False

    def diffusion(self, info: StepInfo) -> float:
        # The second σ stands in at the first step, where 1 − σ is zero or, as in Wan, very nearly.
        return info.eta * math.sqrt(info.sigma / (1 - min(info.sigma, info.schedule.sigmas[1])))


class Cps(Sampler):
    """Coefficients-preserving sampling, which replaces a part of the predicted noise by new noise."""

    default_eta = 0.8
    max_eta = 1.0

    def std(self, info: StepInfo) -> float:
        return info.next_sigma * math.sin(info.eta * math.pi / 2)

    def mean(self, info: StepInfo, x: Tensor, v: Tensor) -> Tensor:
        if info.eta == 0:
            return x + (info.next_sigma - info.sigma) * v
        kept = info.next_sigma * math.cos(info.eta * math.pi / 2)
        return (1 - info.next_sigma) * (x - info.sigma * v) + kept * (x + (1 - info.sigma) * v)


class Ddim(Sampler):
    """DDIM's step, for noise models."""

    suits = ("noise",)
    max_eta = 1.0

    def std(self, info: StepInfo) -> float:
        alpha, following = info.schedule.alphas[info.step]
        return info.eta * math.sqrt((1 - following) / (1 - alpha) * max(1 - alpha / following, 0))

    def mean(self, info: StepInfo, x: Tensor, prediction: Tensor) -> Tensor:
        clean, epsilon = clean_and_noise(info, x, prediction)
        following = np.float32(info.schedule.alphas[info.step][1])
        kept = np.sqrt(max(np.float32(1) - following - np.float32(self.std(info) ** 2), np.float32(0)))
        return float(np.sqrt(following)) * clean + float(kept) * epsilon


class Dpm2(Solver):
    """DPM-Solver++(2M): second order from the last step's x̂₀, at one call of the denoiser a step."""

    def solve(self, info: StepInfo, x: Tensor, prediction: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        flow = info.schedule.prediction == "flow"
        signal = info.schedule.signal

        def log_ratio(sigma: float) -> float:
            return math.log(signal(sigma) / sigma) if signal(sigma) else -math.inf

        clean = x - info.sigma * prediction if flow else clean_and_noise(info, x, prediction)[0]
        estimate = clean
        if earlier is not None and info.step + 1 < len(info.schedule.timesteps):  # the last step is first order
            before, now, after = map(log_ratio, info.schedule.sigmas[info.step - 1 : info.step + 2])
            estimate = clean + (after - now) / (2 * (now - before)) * (clean - earlier)
        ratio = info.next_sigma / info.sigma
        return ratio * x + (signal(info.next_sigma) - ratio * signal(info.sigma)) * estimate, clean


BUILT_IN: dict[str, Sampler | Solver] = {"flow": Flow(), "dance": Dance(), "cps": Cps(), "ddim": Ddim(), "dpm2": Dpm2()}
_DEFAULTS = {"flow": "flow", "noise": "ddim"}  # by the kind of model
_registered: dict[str, Sampler] = {}


@brief_errors
def register_sampler(name: str, sampler: Sampler) -> None:
    """Add `sampler` under `name`, or replace yours of that name. Requests then choose it by `sampler=name`.

    Call it on the trainer before `launch`, which carries it to the replicas. They keep the one that they were launched
    with.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"expected a name and then a sampler, but the first is {name!r}")
    if not isinstance(sampler, Sampler):
        raise TypeError(f"expected an instance of a rollout.Sampler subclass, got {quoted(sampler)}")
    if name in BUILT_IN:
        raise ValueError(f"{name!r} is built in, and stored rollouts are scored by it; give yours another name")
    if not sampler.suits or not set(sampler.suits) <= {"flow", "noise"}:
        raise ValueError(f'`suits` must be a tuple of "flow", "noise" or both, not {quoted(sampler.suits)}')
    if not isinstance(sampler.default_eta, numbers.Real) or not 0 <= sampler.default_eta <= sampler.max_eta:
        raise ValueError(f"default_eta must be a number from 0 to max_eta, not {quoted(sampler.default_eta)}")
    _registered[name] = sampler


def registered() -> dict[str, Sampler]:
    """Return the samplers that users have registered, by name."""
    return dict(_registered)


def sampler_named(name: str) -> Sampler | Solver:
    """Return the built-in or registered sampler of that name."""
    if isinstance(name, str):
        sampler = BUILT_IN.get(name) or _registered.get(name)
        if sampler:
            return sampler
    raise ValueError(
        f"unknown sampler {name!r}; choose from {[*BUILT_IN, *_registered]}. For one of your own, call "
        "register_sampler in each process that uses it, and before launch"
    )


def choose_sampler(name: str | None, eta: Eta | None, schedule: Schedule) -> tuple[str, Eta]:
    """Return a request's sampler name and eta, with defaults filled in. Refuse any that do not suit the schedule."""
    kind = "flow" if schedule.prediction == "flow" else "noise"
    suitable = [candidate for candidate, sampler in (BUILT_IN | _registered).items() if kind in sampler.suits]
    name = name or _DEFAULTS[kind]
    sampler = sampler_named(name)
    if name not in suitable:
        raise ValueError(f"the sampler {name!r} does not suit a {kind} model; choose from {suitable}")
    if eta is None:
        eta = float(sampler.default_eta)
    elif np.max(eta) > sampler.max_eta:
        raise ValueError(f"eta can be at most {sampler.max_eta:g} with the sampler {name!r}, not {np.max(eta)}")
    if sampler.quiet_last_step and eta and not isinstance(eta, tuple):
        eta = (eta,) * (len(schedule.timesteps) - 1) + (0.0,)
    return name, eta
