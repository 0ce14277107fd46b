"""Several trajectories' steps, through the same calls of the denoiser."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.families import Denoisers, Family
from rollout.runners.denoise import Trajectory
from rollout.runners.shortcuts import Shortcuts
from rollout.sampling.predictor import Predictor
from rollout.sampling.step_cache import StepCache


class _Call(NamedTuple):
    trajectories: tuple[Trajectory, ...]
    denoisers: Denoisers
    invariant: bool


class SharedSteps:
    """Trajectories of one kind that share the denoiser's calls. Each has its own sampler, noise and steps."""

    def __init__(
        self, family: Family, denoisers: Denoisers, shortcuts: Shortcuts, trajectories: Sequence[Trajectory]
    ) -> None:
        self.steps = sorted({index for one in trajectories for index in one.steps})
        self._family = family
        self._denoisers = denoisers
        self._shortcuts = shortcuts
        self._caches = {}
        for one in trajectories:
            cached = "cache" in shortcuts.names and family.takes_tail(one.spec.settings)
            self._caches[one] = StepCache(one.spec, one.steps if cached else ())
        self._predictors: dict[_Call, Predictor] = {}  # each keeps its conditioning on the device between steps

    def step(self, index: int, dropped: Collection[str]) -> None:
        """The calls that are `dropped` take no further part."""
        computed = []
        for one, cache in self._caches.items():
            if index not in one.steps or one.call in dropped:
                continue
            if index in cache.estimated:
                one.advance(index, cache.estimate(index), self._denoisers)
            else:
                computed.append(one)
        calls = self._calls(computed, index)
        if calls:  # or all were estimated, and the next step has the same rows again
            self._predictors = {call: kept for call, kept in self._predictors.items() if call in calls}
        for call in calls:
            predictions = self._predict(call, index).split([len(one.groups) for one in call.trajectories])
            for one, prediction in zip(call.trajectories, predictions, strict=True):
                self._caches[one].note(index, prediction)
                one.advance(index, prediction, self._denoisers)

    def _calls(self, computed: list[Trajectory], index: int) -> list[_Call]:
        """A step that will be replayed is taken as `replay` will take it: invariantly, or in its own batch."""
        invariant = bool(computed) and computed[0].spec.batch_invariant
        if invariant and not self._shortcuts.on_copies:
            return [_Call(tuple(computed), self._denoisers, True)]
        replayed = tuple(one for one in computed if one.spec.in_window(index))
        batches = [replayed] if invariant and replayed else [(one,) for one in replayed]
        calls = [_Call(batch, self._denoisers, invariant) for batch in batches]
        if others := tuple(one for one in computed if one not in replayed):
            calls.append(_Call(others, self._shortcuts.denoisers(self._denoisers), False))
        return calls

    def _predict(self, call: _Call, index: int) -> Tensor:
        active = call.trajectories
        latents = torch.cat([one.latents for one in active]) if len(active) > 1 else active[0].latents
        timesteps = active[0].spec.schedule.at_step(index, len(latents))
        keys = [key for one in active for key in one.prediction_keys(index)]
        if call not in self._predictors:
            conditionings = [group.conditioning for one in active for group in one.groups]
            spec = dataclasses.replace(active[0].spec, batch_invariant=call.invariant)
            self._predictors[call] = Predictor(self._family, call.denoisers, spec, conditionings, surveys={})
        return self._predictors[call].once_each(latents, timesteps, keys)
