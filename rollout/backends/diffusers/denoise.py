"""The one sampling loop: from conditioning and noise to latents and log-probs, a step at a time.

Which ones depends on the schedule alone, so a sample's do not depend on its batch, and nothing is read from the device.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.backends.diffusers.shortcuts import Shortcuts
from rollout.backends.outputs import GroupLabel
from rollout.families import Denoisers, Family
from rollout.sampling import noise
from rollout.sampling.invariance import by_row
from rollout.sampling.predictor import Predictor
from rollout.sampling.samplers import take_step
from rollout.sampling.spec import Conditioning, SamplingSpec

LONGEST_REACH = 1 / 8  # of the first timestep. The steps of a schedule of a few are longer, and are all computed


class StepCache:
    """For one trajectory, which takes `steps`."""

    def __init__(self, spec: SamplingSpec, steps: Collection[int]) -> None:
        self.estimated = estimated_steps(spec, steps)
        self._timesteps = spec.schedule.timesteps
        self._known: deque[tuple[float, Tensor]] = deque(maxlen=2)

    def note(self, step: int, prediction: Tensor) -> None:
        if self.estimated and step not in self.estimated:
            self._known.append((self._timesteps[step], prediction.float()))

    def estimate(self, step: int) -> Tensor:
        """On the straight line through the last two that were computed."""
        (earlier, first), (later, second) = self._known
        return second + (second - first) * ((self._timesteps[step] - later) / (later - earlier))


def estimated_steps(spec: SamplingSpec, steps: Collection[int]) -> set[int]:
    """Never two running, nor the last, nor one of a tail, nor from predictions that the window's noise has parted."""
    timesteps = spec.schedule.timesteps
    found: set[int] = set()
    computed: list[float] = []  # the timesteps, since the window
    for step in sorted(steps):
        if spec.in_window(step) or step in spec.tail or step == len(timesteps) - 1:
            computed = []
        elif len(computed) >= 2 and step - 1 not in found and _is_near(computed, timesteps[step], timesteps[0]):
            found.add(step)
        else:
            computed.append(timesteps[step])
    return found


def _is_near(computed: list[float], timestep: float, first: float) -> bool:
    earlier, later = computed[-2:]
    return earlier != later and abs(later - timestep) <= LONGEST_REACH * abs(first)


class Position(NamedTuple):
    """Where some samples are between two steps."""

    latents: Tensor
    solver_state: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Position":
        return Position(function(self.latents), None if self.solver_state is None else function(self.solver_state))

    def row(self, row: int) -> "Position":
        return self.map(lambda tensor: tensor[row].clone())

    @staticmethod
    def stack(rows: Sequence["Position"]) -> "Position":
        states = [row.solver_state for row in rows if row.solver_state is not None]
        return Position(torch.stack([row.latents for row in rows]), torch.stack(states) if states else None)


@dataclass(frozen=True, eq=False)
class GroupInputs:
    """All that denoising needs of one prompt, on the host."""

    label: GroupLabel
    spec: SamplingSpec
    shape: tuple[int, ...]
    kind: Hashable
    conditioning: Conditioning
    given: Mapping[int, Tensor] | None  # the caller's starting latents, by member; with shared noise only member 0's
    shared: Position | None = None  # with shared noise, where all its members are at the start of the window
    first: int = 0  # the step that `given` is about to take
    resumed: Tensor | None = None  # if `given` is a step early, for a solver to remember: the latents after that step
    decode: bool = True


class Trajectory:
    """One call's samples in one batch, through some of their steps. Row `i` is `members[i]` of `groups[i]`."""

    def __init__(
        self, groups: Sequence[GroupInputs], members: Sequence[int], first: int, stop: float = math.inf
    ) -> None:
        self.groups = groups
        self.spec = groups[0].spec
        self.steps = {index for index in self.spec.steps if first <= index < stop}
        self._first = first
        self.call = groups[0].label.ticket.call
        self._identities = [(one.label.group, member) for one, member in zip(groups, members, strict=True)]
        self._position = self._start()
        self._kept: tuple[Tensor, Tensor] | None = None  # the window's latents and log-probs

    @property
    def latents(self) -> Tensor:
        return self._position.latents

    def upload(self, denoisers: Denoisers) -> None:
        self._position = self._position.map(denoisers.upload)

    def keep_window(self) -> None:
        """Make room beside the latents for those of the window, and for its log-probs."""
        rows, length = len(self.groups), self.spec.length
        self._kept = (
            self.latents.new_empty(rows, length + 1, *self.groups[0].shape),
            self.latents.new_empty(rows, length),
        )
        self._keep(self._first, None)

    def prediction_keys(self, index: int) -> list[Hashable]:
        """Rows with equal keys are alike at this step."""
        if self.spec.shares_prediction(index):
            return [(id(self), "group", group) for group, _ in self._identities]
        return [(id(self), "row", row) for row in range(len(self.groups))]

    def advance(self, index: int, prediction: Tensor, denoisers: Denoisers) -> None:
        """Nothing here reads from the device, so the host draws noise while the device is still predicting."""

        def draw(mean: Tensor, std: float) -> Tensor:
            return mean + std * denoisers.upload(self._noise(index))

        spec, (latents, solver_state) = self.spec, self._position
        with by_row(spec.batch_invariant):
            taken = take_step(spec.sampler_at(index), spec.step_info(index), latents, prediction, draw, solver_state)
        self._position = Position(taken.latents, taken.solver_state)
        if index == self.groups[0].first and (known := [one.resumed for one in self.groups if one.resumed is not None]):
            self._position = Position(denoisers.upload(torch.stack(known)), taken.solver_state)
        self._keep(index + 1, taken.log_prob)

    def position(self) -> Position:
        """On the host."""
        return self._position.map(Tensor.cpu)

    def results(self) -> dict[str, Tensor]:
        """A rollout's tensors but for the media, on the host."""
        assert self._kept is not None
        latents, log_probs = self._kept
        return {"latents": latents.cpu(), "log_probs": log_probs.cpu(), "final_latents": self.latents.cpu()}

    def _keep(self, steps_taken: int, log_prob: Tensor | None) -> None:
        column = steps_taken - self.spec.window[0]
        if self._kept is None or not 0 <= column <= self.spec.length:
            return
        latents, log_probs = self._kept
        latents[:, column] = self.latents
        if column and log_prob is not None:
            log_probs[:, column - 1] = log_prob

    def _start(self) -> Position:
        if shared := [one.shared for one in self.groups if one.shared]:
            return Position.stack(shared)
        pairs = zip(self.groups, self._identities, strict=True)
        if given := [one.given[member] for one, (_, member) in pairs if one.given]:
            return Position(torch.stack(given))
        return Position(self._noise(noise.START))

    def _noise(self, draw: int) -> Tensor:
        pairs = zip(self.groups, self._identities, strict=True)
        return noise.normal([one.label.noise(member) for one, (_, member) in pairs], draw, self.groups[0].shape)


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
