"""Finishing a trajectory in fewer steps than its schedule has left."""

import dataclasses
from collections.abc import Sequence

from rollout.sampling.schedule import Schedule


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
