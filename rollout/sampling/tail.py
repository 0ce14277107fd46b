"""Finishing a trajectory in fewer steps than its schedule has left."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from rollout.sampling.schedule import Schedule
from rollout.sampling.stepping import Solver, StepInfo, clean_and_noise


class Tail(Solver):
    """Adams–Bashforth's two-step method on the velocity, for a `thinned` schedule.

    DPM-Solver's last step, to σ = 0, is first order, so a tail of two would be Euler's. This one's is not. It takes
    nothing from the window's predictions, whose differences are partly noise.
    """

    def solve(self, info: StepInfo, x: Tensor, prediction: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        schedule = info.schedule
        if schedule.prediction == "flow":
            velocity = prediction
            following = x + (info.next_sigma - info.sigma) * velocity
        else:
            clean, epsilon = clean_and_noise(info, x, prediction)
            velocity = epsilon - clean
            following = schedule.signal(info.next_sigma) * clean + info.next_sigma * epsilon
        if info.step == 0 or earlier is None:
            return following, velocity
        # Divided by the sum of its two weights, any model's latent is a flow model's.
        sigmas = schedule.sigmas[info.step - 1 : info.step + 2]
        sums = [schedule.signal(sigma) + sigma for sigma in sigmas]
        before, now, after = (sigma / total for sigma, total in zip(sigmas, sums, strict=True))
        return following + sums[2] * (after - now) ** 2 / (2 * (now - before)) * (velocity - earlier), velocity


def spread(first: int, steps: int, count: int) -> tuple[int, ...]:
    """`count` of a schedule's `steps`, evenly from `first` on. The denoiser meets no timestep that is new to it."""
    return tuple(first + (steps - first) * number // count for number in range(count))


def thinned(schedule: Schedule, tail: Sequence[int]) -> Schedule:
    """A schedule of those steps alone."""
    return dataclasses.replace(
        schedule,
        timesteps=tuple(schedule.timesteps[step] for step in tail),
        sigmas=(*(schedule.sigmas[step] for step in tail), schedule.sigmas[-1]),
        alphas=tuple(schedule.alphas[step] for step in tail if schedule.alphas),
    )
