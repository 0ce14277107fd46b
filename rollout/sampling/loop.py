"""From a request and its conditioning to latents and log-probs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.families import Denoisers, Family
from rollout.request import Request
from rollout.sampling import noise
from rollout.sampling.batches import batches
from rollout.sampling.invariance import by_row
from rollout.sampling.predictor import Predictor
from rollout.sampling.samplers import SAMPLERS, step
from rollout.sampling.spec import Conditioning, SamplingSpec


class Trajectory(NamedTuple):
    """One batch's results, on the host."""

    samples: list[int]
    latents: Tensor
    log_probs: Tensor
    final_latents: Tensor


class _State(NamedTuple):
    latents: Tensor
    solver_state: Tensor | None = None


@dataclass(frozen=True)
class Loop:
    family: Family
    denoisers: Denoisers
    spec: SamplingSpec
    request: Request
    conditionings: Mapping[int, Conditioning]  # by group
    shape: tuple[int, ...]
    given: Tensor | None  # starting latents: one for each sample, or with shared noise one for each group
    max_batch_size: int | None

    def run(self, samples: range) -> list[Trajectory]:
        size = self.request.group_size
        kinds = {group: self.family.batch_key(conditioning) for group, conditioning in self.conditionings.items()}
        shared: dict[int, _State] = {}
        if self.request.shared_noise:
            for groups in batches(self.conditionings, self.max_batch_size, kinds.__getitem__):
                shared |= self._shared_start(groups)
        cut = batches(samples, self.max_batch_size, lambda sample: kinds[sample // size])
        return [self._trajectory(batch, shared) for batch in cut]

    def _shared_start(self, groups: list[int]) -> dict[int, _State]:
        """Each group's state at the start of the window, computed once for all its members."""
        identities = [(group, 0) for group in groups]
        state = _State(self._start(identities, groups))
        if before := range(self.spec.window[0]):
            predictor = self._predictor(groups)
            state = _State(self.denoisers.upload(state.latents))
            for index in before:
                state, _ = self._step(predictor, state, index, identities)
        latents, solver_state = (None if tensor is None else tensor.cpu() for tensor in state)
        assert latents is not None
        return {
            group: _State(latents[row], None if solver_state is None else solver_state[row])
            for row, group in enumerate(groups)
        }

    def _trajectory(self, samples: list[int], shared: Mapping[int, _State]) -> Trajectory:
        identities = [divmod(sample, self.request.group_size) for sample in samples]
        groups = [group for group, _ in identities]
        start, stop = self.spec.window
        if shared:
            columns = zip(*(shared[group] for group in groups), strict=True)
            latents, solver_state = (
                None if rows[0] is None else self.denoisers.upload(torch.stack(rows)) for rows in columns
            )
            assert latents is not None
            state = _State(latents, solver_state)
        else:
            state = _State(self.denoisers.upload(self._start(identities, samples)))
        predictor = self._predictor(groups)
        for index in range(start if shared else 0, start):
            state, _ = self._step(predictor, state, index, identities)
        kept = state.latents.new_empty(len(samples), stop - start + 1, *self.shape)
        log_probs = state.latents.new_empty(len(samples), stop - start)
        kept[:, 0] = state.latents
        for column, index in enumerate(range(start, stop)):
            state, log_probs[:, column] = self._step(predictor, state, index, identities)
            kept[:, column + 1] = state.latents
        for index in range(stop, self.request.steps):
            state, _ = self._step(predictor, state, index, identities)
        return Trajectory(samples, kept.cpu(), log_probs.cpu(), state.latents.cpu())

    def _start(self, identities: Sequence[tuple[int, int]], rows: list[int]) -> Tensor:
        if self.given is not None:
            return self.given[rows]
        return noise.normal(self.request.seed, identities, noise.START, self.shape)

    def _predictor(self, groups: Sequence[int]) -> Predictor:
        return Predictor(self.family, self.denoisers, self.spec, [self.conditionings[group] for group in groups])

    def _step(
        self, predictor: Predictor, state: _State, index: int, identities: Sequence[tuple[int, int]]
    ) -> tuple[_State, Tensor]:
        """Nothing here reads from the device, so the host draws noise while the device is still predicting."""

        def draw(mean: Tensor, std: float) -> Tensor:
            return mean + std * self.denoisers.upload(noise.normal(self.request.seed, identities, index, self.shape))

        spec = self.spec
        keys = [group for group, _ in identities] if spec.shares_prediction(index) else identities
        prediction = predictor.once_each(state.latents, spec.schedule.at_step(index, len(keys)), keys)
        with by_row(spec.batch_invariant):
            taken = step(
                SAMPLERS[spec.sampler], spec.step_info(index), state.latents, prediction, draw, state.solver_state
            )
        return _State(taken.latents, taken.solver_state), taken.log_prob
