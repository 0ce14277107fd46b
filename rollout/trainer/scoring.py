"""A batch of a rollout's samples on the trainer's model, through the engine's own code."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.families import Denoisers, family_named
from rollout.families.denoisers import in_order, tied
from rollout.result import Rollout, samples_of
from rollout.sampling.folding import frozen_factors, trained_layers
from rollout.sampling.invariance import by_row, trainers_surveys
from rollout.sampling.predictor import Predictor
from rollout.sampling.samplers import sampler_named
from rollout.sampling.stepping import StepInfo, step
from rollout.trainer.batching import has_ranks, spec_of


class Scorer:
    """With `lockstep`, every `score` calls a denoiser, whichever samples and steps it has.

    `among_ranks`, it then calls all the denoisers. By default that holds where the process is one of several.
    """

    def __init__(
        self,
        denoisers: Denoisers,
        rollout: Rollout,
        rows: Sequence[int],
        guidance: str,
        lockstep: bool,
        among_ranks: bool = False,
    ) -> None:
        self._rollout, self._rows, self._lockstep = rollout, list(rows), lockstep
        self._samples = [samples_of(rollout)[row] for row in rows]
        self._specs = [spec_of(sample) for sample in self._samples]
        for spec in set(self._specs):
            spec.check_sampler()
        first = self._specs[0]
        family = family_named(first.family)
        self._common = dataclasses.replace(
            first,
            settings=first.settings if guidance == "full" else family.with_guidance(first.settings, guidance),
            batch_invariant=all(spec.batch_invariant for spec in self._specs),
        )
        self._denoisers = denoisers.replaying(
            wide_outputs=first.wide_outputs, lockstep=lockstep and (among_ranks or has_ranks())
        )
        surveys = None
        if self._common.batch_invariant:
            policy = self._samples[0].policy
            surveys = trainers_surveys(denoisers.layers, repr((policy.stack, policy.weights_version, first.precision)))
        else:
            self._denoisers.trained_layers = trained_layers(denoisers.modules.values())
            if any(sample.policy.loaded or len(sample.policy.adapters) > 1 for sample in self._samples):
                self._denoisers.frozen_factors = frozen_factors(denoisers.modules.values())
        conditionings = [sample.conditioning or {} for sample in self._samples]
        self._predictor = Predictor(family, self._denoisers, self._common, conditionings, surveys)

    def predict(self, latents: Tensor, sigmas: Tensor) -> Tensor:
        timesteps = [spec.schedule.at_sigmas(sigma) for spec, sigma in zip(self._specs, sigmas.split(1), strict=True)]
        with self._common.precision.applied(self._denoisers.device):
            return self._predictor(latents, torch.cat(timesteps)).float()

    def score(self, columns: Sequence[int], moments: bool) -> tuple[Tensor, Tensor | None]:
        """Each sample's log-prob at its own column of the window, and with `moments` its mean."""
        infos = [
            spec.step_info(spec.window[0] + column) if column < spec.length else None  # past a shorter window
            for spec, column in zip(self._specs, columns, strict=True)
        ]
        alike: dict[tuple[str, StepInfo | None], list[int]] = defaultdict(list)
        for place, (spec, info) in enumerate(zip(self._specs, infos, strict=True)):
            alike[spec.sampler, info].append(place)
        landed = self._latents([column + 1 for column in columns])
        needed = any(info and (moments or sampler_named(sampler).std(info)) for sampler, info in alike)
        if not needed and not self._lockstep:
            return landed.new_zeros(len(landed)), landed if moments else None

        latents = self._latents(columns)
        log_probs, means = [], []
        with self._common.precision.applied(self._denoisers.device):
            prediction = self._prediction(latents, infos)
            for (sampler, info), places in alike.items():
                start, predicted, end = (_picked(batch, places) for batch in (latents, prediction, landed))
                if info is None:
                    log_probs.append(end.new_zeros(len(end)))
                    means.append(end)
                    continue
                with by_row(self._common.batch_invariant):
                    taken = step(sampler_named(sampler), info, start, predicted, lambda *_: end)  # noqa: B023
                log_probs.append(taken.log_prob)
                means.append(taken.mean)
        order = [place for places in alike.values() for place in places]

        def joined(parts: list[Tensor]) -> Tensor:
            return tied(in_order(parts, order), prediction) if self._lockstep else in_order(parts, order)

        return joined(log_probs), joined(means) if moments else None

    def _latents(self, columns: Sequence[int]) -> Tensor:
        return self._denoisers.upload(self._rollout.latents[self._rows, list(columns)])

    def _prediction(self, latents: Tensor, infos: Sequence[StepInfo | None]) -> Tensor:
        timesteps, keys = [], []
        for place, (sample, spec, info) in enumerate(zip(self._samples, self._specs, infos, strict=True)):
            timesteps.append(spec.schedule.at_step(info.step if info else -1, 1))
            keys.append((sample.call, sample.group) if info and spec.shares_prediction(info.step) else place)
        return self._predictor.once_each(latents, torch.cat(timesteps), keys)


def _picked(batch: Tensor, places: list[int]) -> Tensor:
    if len(places) == len(batch):
        return batch
    return batch.index_select(0, torch.tensor(places, device="cpu").to(batch.device, non_blocking=True))
