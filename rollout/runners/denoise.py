"""From conditioning and noise to latents and log-probs, a step at a time."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.families import Denoisers
from rollout.runners.labels import GroupLabel
from rollout.sampling import noise
from rollout.sampling.invariance import by_row
from rollout.sampling.spec import Conditioning, SamplingSpec
from rollout.sampling.stepping import step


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
            taken = step(spec.sampler_at(index), spec.step_info(index), latents, prediction, draw, solver_state)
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
