"""The noise levels that a trajectory passes through, as plain numbers."""

import copy
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from lora.errors import brief_errors, quoted
from rollout.sampling import schedulers


@brief_errors
@dataclass(frozen=True)
class Schedule:
    """`sigmas` has one more entry than `timesteps`. σ is the noise's weight in a latent, √(1 − ᾱ) for noise models."""

    timesteps: tuple[float, ...]  # what the denoiser is told; whole numbers where its scheduler's are
    sigmas: tuple[float, ...]
    prediction: str = "flow"  # or diffusers' "epsilon", "v_prediction" or "sample"
    train_steps: int = 1000
    # Noise models only: each step's ᾱ and ᾱ′, ᾱ at every training timestep, and the bound on x̂₀.
    alphas: tuple[tuple[float, float], ...] = ()
    all_alphas: tuple[float, ...] = ()
    clip: float | None = None
    # What a stock call's starting noise is multiplied by. It is not stored, as a rollout has the product.
    start_scale: float = field(default=1.0, compare=False)

    @classmethod
    def flow(cls, scheduler: Any, steps: int, **options: Any) -> Self:
        """From a flow scheduler's `set_timesteps(steps, **options)`. One that we cannot follow is refused."""
        options = {name: value for name, value in options.items() if value is not None}
        schedulers.check_flow(scheduler, options)
        scheduler = copy.deepcopy(scheduler)
        if "sigmas" in options:
            options["sigmas"] = np.array(options["sigmas"])
        with np.errstate(all="ignore"):
            scheduler.set_timesteps(steps, **options)
        sigmas = tuple(scheduler.sigmas.tolist())
        if len(sigmas) != steps + 1 or not all(1 >= one > then >= 0 for one, then in itertools.pairwise(sigmas)):
            raise ValueError(
                f"for steps={steps} the scheduler gives the sigmas {quoted(sigmas)}, which do not fall from 1 to 0"
            )
        return cls(tuple(scheduler.timesteps.tolist()), sigmas, train_steps=scheduler.config.num_train_timesteps)

    @classmethod
    def ddim(cls, scheduler: Any, steps: int, **options: Any) -> Self:
        """From a noise model's scheduler: its timesteps, and the levels at which it begins and ends each step.

        `options` may be the `timesteps` or `sigmas` of its `set_timesteps`. One that we cannot follow is refused.
        """
        options = {name: value for name, value in options.items() if value is not None}
        schedulers.check_noise(scheduler, steps, options)
        config, table = scheduler.config, scheduler.alphas_cumprod.tolist()
        scheduler = schedulers.with_timesteps(scheduler, steps, options)
        timesteps, alphas = schedulers.noise_steps(scheduler, steps)
        sigmas = tuple(math.sqrt(1 - alpha) for alpha in (*(alpha for alpha, _ in alphas), alphas[-1][1]))
        return cls(
            tuple(timesteps),
            sigmas,
            prediction=config.prediction_type,
            train_steps=len(table),
            alphas=tuple(alphas),
            all_alphas=tuple(table),
            clip=schedulers.clip_range(scheduler),
            start_scale=schedulers.start_scale(scheduler),
        )

    def signal(self, sigma: float) -> float:
        """The clean sample's weight in a latent whose noise has the weight `sigma`."""
        return 1 - sigma if self.prediction == "flow" else math.sqrt(1 - sigma * sigma)

    def at_step(self, step: int, size: int) -> torch.Tensor:
        """That step's timestep for each of `size` rows, on the host."""
        timestep = self.timesteps[step]
        dtype = torch.int64 if isinstance(timestep, int) else torch.float32
        return torch.full((size,), timestep, dtype=dtype, device="cpu")

    def at_sigmas(self, sigmas: torch.Tensor) -> torch.Tensor:
        """Timesteps for any noise levels. One of the schedule's own gets the very timestep that the engine used."""
        if self.prediction == "flow":
            timesteps = sigmas * self.train_steps
        else:
            levels = np.sqrt(1 - np.array(self.all_alphas))
            timesteps = torch.from_numpy(np.interp(sigmas.numpy(), levels, np.arange(len(levels)))).float()
        for sigma, timestep in zip(self.sigmas, self.timesteps, strict=False):
            timesteps = timesteps.masked_fill(sigmas == torch.tensor(sigma, dtype=torch.float32), timestep)
        return timesteps
