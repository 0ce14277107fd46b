"""The one sampling loop: from conditioning and noise to latents and log-probs, a step at a time.

`Trajectory` holds one call's samples, and `SharedSteps` calls the denoiser for several trajectories at once.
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

# How far a prediction is extrapolated, as a part of the first timestep. A short schedule's steps are all longer.
_LONGEST_REACH = 1 / 8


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
    first: int = 0  # the number of the first step to take, which is above 0 for a branch
    # A multistep solver needs the step before a branch point too. So `given` and `first` are then one step early, and
    # after that step the trajectory goes on from these latents, which are the branch point's own.
    resumed: Tensor | None = None
    decode: bool = True
    keep_predictions: bool = False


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
        self._identities = [(group.label.group, member) for group, member in zip(groups, members, strict=True)]
        self._position = self._start()
        self._kept: dict[str, Tensor] = {}  # the window's tensors, by their names in a rollout

    @property
    def latents(self) -> Tensor:
        return self._position.latents

    def upload(self, denoisers: Denoisers) -> None:
        self._position = self._position.map(denoisers.upload)

    def keep_window(self) -> None:
        """Make room beside the latents for those of the window, its log-probs and any predictions."""
        rows, length, shape = len(self.groups), self.spec.length, self.groups[0].shape
        self._kept["latents"] = self.latents.new_empty(rows, length + 1, *shape)
        self._kept["log_probs"] = self.latents.new_empty(rows, length)
        if self.groups[0].keep_predictions:
            self._kept["predictions"] = self.latents.new_empty(rows, length, *shape)
        self._keep("latents", self._first, self.latents)

    def prediction_keys(self, index: int) -> list[Hashable]:
        """Return a key for each row. Rows with equal keys have the same prediction at this step."""
        if self.spec.shares_prediction(index):
            return [(id(self), "group", group) for group, _ in self._identities]
        return [(id(self), "row", row) for row in range(len(self.groups))]

    def advance(self, index: int, prediction: Tensor, denoisers: Denoisers) -> None:
        """Take step `index`. It reads nothing from the device, so the host draws noise while that still predicts."""

        def draw(mean: Tensor, std: float) -> Tensor:
            return mean + std * denoisers.upload(self._noise(index))

        spec = self.spec
        latents, solver_state = self._position
        with by_row(spec.batch_invariant):
            taken = take_step(spec.sampler_at(index), spec.step_info(index), latents, prediction, draw, solver_state)
        self._position = Position(taken.latents, taken.solver_state)
        if index == self.groups[0].first:
            resumed = [group.resumed for group in self.groups if group.resumed is not None]
            if resumed:
                self._position = Position(denoisers.upload(torch.stack(resumed)), taken.solver_state)
        self._keep("latents", index + 1, self.latents)
        self._keep("log_probs", index, taken.log_prob)
        self._keep("predictions", index, prediction)

    def position(self) -> Position:
        """Return the samples' position, on the host."""
        return self._position.map(Tensor.cpu)

    def results(self) -> dict[str, Tensor]:
        """Return a rollout's tensors but for the media, on the host."""
        return {name: tensor.cpu() for name, tensor in self._kept.items()} | {"final_latents": self.latents.cpu()}

    def _keep(self, name: str, step: int, values: Tensor) -> None:
        """Record a step's values, if the window keeps those of that name and has a column for the step."""
        kept, column = self._kept.get(name), step - self.spec.window[0]
        if kept is not None and 0 <= column < kept.shape[1]:
            kept[:, column] = values

    def _start(self) -> Position:
        shared = [group.shared for group in self.groups if group.shared]
        if shared:
            return Position.stack(shared)
        pairs = zip(self.groups, self._identities, strict=True)
        given = [group.given[member] for group, (_, member) in pairs if group.given]
        if given:
            return Position(torch.stack(given))
        return Position(self._noise(noise.START))

    def _noise(self, draw: int) -> Tensor:
        pairs = zip(self.groups, self._identities, strict=True)
        return noise.normal([group.label.noise(member) for group, (_, member) in pairs], draw, self.groups[0].shape)


class _DenoiserCall(NamedTuple):
    trajectories: tuple[Trajectory, ...]
    denoisers: Denoisers
    invariant: bool


class SharedSteps:
    """Trajectories of one kind that share the denoiser's calls. Each has its own sampler, noise and steps."""

    def __init__(
        self, family: Family, denoisers: Denoisers, shortcuts: Shortcuts, trajectories: Sequence[Trajectory]
    ) -> None:
        self.steps = sorted({index for trajectory in trajectories for index in trajectory.steps})
        self._family = family
        self._denoisers = denoisers
        self._shortcuts = shortcuts
        self._caches = {}
        for trajectory in trajectories:
            cached = "cache" in shortcuts.names and family.takes_tail(trajectory.spec.settings)
            self._caches[trajectory] = _StepCache(trajectory.spec, trajectory.steps if cached else ())
        self._predictors: dict[_DenoiserCall, Predictor] = {}  # each keeps its conditioning on the device between steps

    def step(self, index: int, dropped: Collection[str]) -> None:
        """Take step `index` of each trajectory that has it, but for those whose calls are `dropped`."""
        computed = []
        for trajectory, cache in self._caches.items():
            if index not in trajectory.steps or trajectory.call in dropped:
                continue
            if index in cache.estimated:
                trajectory.advance(index, cache.estimate(index), self._denoisers)
            else:
                computed.append(trajectory)
        calls = self._calls(computed, index)
        if calls:  # or all were estimated, and the next step has the same rows again
            self._predictors = {call: kept for call, kept in self._predictors.items() if call in calls}
        for call in calls:
            sizes = [len(trajectory.groups) for trajectory in call.trajectories]
            predictions = self._predict(call, index).split(sizes)
            for trajectory, prediction in zip(call.trajectories, predictions, strict=True):
                self._caches[trajectory].note(index, prediction)
                trajectory.advance(index, prediction, self._denoisers)

    def _calls(self, computed: list[Trajectory], index: int) -> list[_DenoiserCall]:
        """Group trajectories into calls of the denoiser.

        A step that will be replayed is taken as `replay` will take it: invariantly, or in its own batch.
        """
        invariant = bool(computed) and computed[0].spec.batch_invariant
        if invariant and not self._shortcuts.on_copies:
            return [_DenoiserCall(tuple(computed), self._denoisers, True)]
        replayed = tuple(trajectory for trajectory in computed if trajectory.spec.in_window(index))
        batches = [replayed] if invariant and replayed else [(trajectory,) for trajectory in replayed]
        calls = [_DenoiserCall(batch, self._denoisers, invariant) for batch in batches]
        others = tuple(trajectory for trajectory in computed if trajectory not in replayed)
        if others:
            calls.append(_DenoiserCall(others, self._shortcuts.denoisers(self._denoisers), False))
        return calls

    def _predict(self, call: _DenoiserCall, index: int) -> Tensor:
        active = call.trajectories
        latents = torch.cat([trajectory.latents for trajectory in active]) if len(active) > 1 else active[0].latents
        timesteps = active[0].spec.schedule.at_step(index, len(latents))
        keys = [key for trajectory in active for key in trajectory.prediction_keys(index)]
        if call not in self._predictors:
            conditionings = [group.conditioning for trajectory in active for group in trajectory.groups]
            spec = dataclasses.replace(active[0].spec, batch_invariant=call.invariant)
            self._predictors[call] = Predictor(self._family, call.denoisers, spec, conditionings, surveys={})
        return self._predictors[call].predict_distinct(latents, timesteps, keys)


class _StepCache:
    """The "cache" shortcut for one trajectory, which estimates some of its `steps` from earlier predictions.

    The schedule alone decides which, so they do not depend on the batch, and nothing is read from the device.
    """

    def __init__(self, spec: SamplingSpec, steps: Collection[int]) -> None:
        self.estimated = _estimated_steps(spec, steps)
        self._timesteps = spec.schedule.timesteps
        self._known: deque[tuple[float, Tensor]] = deque(maxlen=2)

    def note(self, step: int, prediction: Tensor) -> None:
        if self.estimated and step not in self.estimated:
            self._known.append((self._timesteps[step], prediction.float()))

    def estimate(self, step: int) -> Tensor:
        """Extrapolate a prediction along the straight line through the last two that were computed."""
        (earlier, first), (later, second) = self._known
        return second + (second - first) * ((self._timesteps[step] - later) / (later - earlier))


def _estimated_steps(spec: SamplingSpec, steps: Collection[int]) -> set[int]:
    """Choose the steps whose predictions are estimated.

    They are never consecutive, the last or in a tail, and never use predictions from both sides of the window.
    """
    timesteps = spec.schedule.timesteps
    estimated: set[int] = set()
    computed: list[float] = []  # the timesteps, since the window
    for step in sorted(steps):
        if spec.in_window(step) or step in spec.tail or step == len(timesteps) - 1:
            computed = []
        elif len(computed) >= 2 and step - 1 not in estimated and _is_near(computed, timesteps[step], timesteps[0]):
            estimated.add(step)
        else:
            computed.append(timesteps[step])
    return estimated


def _is_near(computed: list[float], timestep: float, first: float) -> bool:
    earlier, later = computed[-2:]
    return earlier != later and abs(later - timestep) <= _LONGEST_REACH * abs(first)
