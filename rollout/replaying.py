"""The trainer's side: scoring a rollout again, with gradients, through the engine's own code."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from rollout.families import Denoisers, family_named
from rollout.result import Rollout, rows_of
from rollout.sampling.loop import Predictor
from rollout.sampling.recipe import Recipe
from rollout.sampling.samplers import SAMPLERS, step


class Replayed(NamedTuple):
    log_probs: Tensor  # [N, S]
    means: Tensor  # [N, S, ...]
    stds: Tensor  # [N, S]; 0 where a step is not stochastic


@overload
def replay(
    pipeline: Any, rollout: Rollout, *, steps: Any = ..., samples: Any = ..., moments: Literal[False] = ...
) -> Tensor: ...
@overload
def replay(
    pipeline: Any, rollout: Rollout, *, steps: Any = ..., samples: Any = ..., moments: Literal[True]
) -> Replayed: ...
def replay(
    pipeline: Any, rollout: Rollout, *, steps: Any = None, samples: Any = None, moments: bool = False
) -> Tensor | Replayed:
    """The rollout's log-probs under the trainer's model, [N, S], on that model's device.

    `pipeline` needs only its denoiser, and may be just that. `steps` picks columns of the window and `samples` picks
    rows, each by number, slice, list or mask. With `moments`, each step's mean and deviation come too.
    """
    rows = rows_of(slice(None) if samples is None else samples, len(rollout))
    columns = rows_of(slice(None) if steps is None else steps, rollout.log_probs.shape[1])
    if not rows:
        raise ValueError("there are no samples to replay")
    order, log_probs, means = [], [], []
    for places, recipe, predictor, denoisers in _batches(pipeline, rollout, rows):
        sampler = SAMPLERS[recipe.sampler]
        if moments and sampler.multistep:
            raise ValueError(f"the sampler {recipe.sampler!r} has no density, and so no moments; see rollout.predict")
        batch = [rows[place] for place in places]
        scores = torch.zeros(len(batch), len(columns), device=denoisers.device)
        centres = []
        for at, column in enumerate(columns):
            index = recipe.window[0] + column
            if column >= recipe.length or not (moments or sampler.deviation(recipe.point(index))):
                centres += [denoisers.upload(rollout.latents[batch, column + 1])] if moments else []
                continue
            latents, landed = (denoisers.upload(rollout.latents[batch, place]) for place in (column, column + 1))
            with recipe.precision.applied(denoisers.device):
                prediction = predictor.at_step(latents, index)
                taken = step(sampler, recipe.point(index), latents, prediction, lambda *_: landed)  # noqa: B023
            scores[:, at] = taken.log_prob
            centres += [taken.mean] if moments else []
        order += places
        log_probs.append(scores)
        if moments:
            nothing = scores.new_zeros(len(batch), 0, *rollout.latents.shape[2:])
            means.append(torch.stack(centres, dim=1) if centres else nothing)
    scored = _in_order(log_probs, order)
    if not moments:
        return scored
    return Replayed(scored, _in_order(means, order), rollout.stds[rows][:, columns].to(scored.device))


def predict(pipeline: Any, rollout: Rollout, latents: Tensor, sigma: float | Tensor) -> Tensor:
    """The guided prediction for `latents`, one for each sample, under the rollout's conditioning. float32.

    `sigma` is the weight of the noise in them, from 0 to 1: one number, or one for each sample.
    """
    if latents.shape != rollout.final_latents.shape:
        raise ValueError(f"latents has the shape {tuple(latents.shape)}, not {tuple(rollout.final_latents.shape)}")
    sigmas = torch.as_tensor(sigma).detach().to("cpu", torch.float32).flatten()
    if len(sigmas) not in (1, len(rollout)) or not ((sigmas >= 0) & (sigmas <= 1)).all():
        raise ValueError(f"sigma must be one number from 0 to 1, or {len(rollout)} of them, not {sigmas.tolist()}")
    sigmas = sigmas.expand(len(rollout))
    order, predictions = [], []
    for rows, recipe, predictor, denoisers in _batches(pipeline, rollout, range(len(rollout))):
        batch = torch.stack([latents[row] for row in rows]).to(denoisers.device, torch.float32)
        with recipe.precision.applied(denoisers.device):
            predictions.append(predictor(batch, recipe.schedule.at_sigmas(sigmas[rows])).float())
        order += rows
    return _in_order(predictions, order)


def _batches(
    pipeline: Any, rollout: Rollout, rows: Sequence[int]
) -> Iterator[tuple[list[int], Recipe, Predictor, Denoisers]]:
    denoisers = None
    for places in rollout._batch_rows(rows):
        samples = [rollout._samples[rows[place]] for place in places]
        recipe = samples[0].recipe
        assert recipe is not None
        family = family_named(recipe.family)
        if denoisers is None:
            denoisers = Denoisers(pipeline, family.denoisers)
            _warn_of_dropout(denoisers)
        conditionings = [(sample.group, sample.conditioning or {}) for sample in samples]
        yield places, recipe, Predictor(family, denoisers, recipe, conditionings), denoisers


def _in_order(parts: list[Tensor], order: list[int]) -> Tensor:
    joined = torch.cat(parts)
    if order == sorted(order):
        return joined
    return joined.index_select(0, torch.tensor(order).argsort().to(joined.device))


def _warn_of_dropout(denoisers: Denoisers) -> None:
    for model in denoisers.modules.values():
        if any(isinstance(module, nn.Dropout) and module.p and module.training for module in model.modules()):
            warnings.warn(
                "the trainer's model has dropout switched on, so it cannot repeat the engine's log-probs; "
                "set lora_dropout=0 or call .eval()",
                stacklevel=4,
            )
