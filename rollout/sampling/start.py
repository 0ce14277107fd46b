"""A place on an earlier sample's trajectory, from which a group goes on."""

from typing import Any, NamedTuple

from torch import Tensor

from rollout.sampling.schedule import Schedule


class Start(NamedTuple):
    prompt: str | None
    family: str
    settings: dict[str, Any]
    schedule: Schedule
    tail: tuple[int, ...]  # the earlier sample's
    conditioning: dict[str, Tensor]
    encoders: str | None  # as in `SamplingSpec`
    step: int  # the next to be taken
    latents: Tensor
    earlier: Tensor | None = None  # the latents a step before, for a solver that remembers that step
