"""Scoring a rollout again, with gradients."""

import itertools
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from lora.errors import brief_errors, quoted, warn_user
from lora.validation import check_choice, check_flags
from rollout.families import Denoisers, family_named
from rollout.result.indexing import columns_of, rows_of
from rollout.result.rollout import Rollout, finite_among, samples_of
from rollout.sampling.samplers import Solver, sampler_named
from rollout.trainer import causes
from rollout.trainer.first_check import FirstCheck, OnMismatch
from rollout.trainer.scoring import Scorer, batches_of, spec_of

Guidance = Literal["full", "detached", "off"]


class Replayed(NamedTuple):
    """What `replay` returns with `moments=True`: each step's log-prob, mean and standard deviation."""

    log_probs: Tensor  # [N, S]
    means: Tensor  # [N, S, ...]
    stds: Tensor  # [N, S]; 0 where a step is not stochastic


@overload
def replay(
    pipeline: Any,
    rollout: Rollout,
    *,
    steps: Any = ...,
    samples: Any = ...,
    moments: Literal[False] = ...,
    rebatch: bool = ...,
    guidance: Guidance = ...,
    on_mismatch: OnMismatch = ...,
) -> Tensor: ...
@overload
def replay(
    pipeline: Any,
    rollout: Rollout,
    *,
    steps: Any = ...,
    samples: Any = ...,
    moments: Literal[True],
    rebatch: bool = ...,
    guidance: Guidance = ...,
    on_mismatch: OnMismatch = ...,
) -> Replayed: ...
@brief_errors
def replay(
    pipeline: Any,
    rollout: Rollout,
    *,
    steps: Any = None,
    samples: Any = None,
    moments: bool = False,
    rebatch: bool = False,
    guidance: Guidance = "full",
    on_mismatch: OnMismatch = "raise",
) -> Tensor | Replayed:
    """Return the rollout's log-probs under the trainer's model, [N, S], on that model's device.

    The samples go through the denoiser as one batch. Those of an engine with `batch_invariant=False` go in its own
    batches.

    Args:
        pipeline: The trainer's pipeline. Only its denoiser is needed, and it may be just that.
        rollout: The samples to score. One with NaN or Inf is a `ValueError`.
        steps: The columns of the window to score, by number, slice, list or mask. The shape [N, K] gives each sample
            its own K columns.
        samples: The rows to score, by number, slice, list or mask.
        moments: Return a `Replayed`, which has each step's mean and deviation too.
        rebatch: Run the samples of an engine with `batch_invariant=False` as one batch, which agrees to rounding.
        guidance: "detached" sends no gradient through the unconditional branch, and "off" leaves that branch out.
        on_mismatch: Whether an on-policy replay that is not exact raises `ReplayMismatch`, or warns with it.
    """
    check_flags(moments=moments, rebatch=rebatch)
    check_call(rollout, guidance)
    check_choice("on_mismatch", on_mismatch, ("raise", "warn"))
    width = rollout.log_probs.shape[1]
    rows = rows_of(slice(None) if samples is None else samples, len(rollout))
    denoisers = denoisers_for(pipeline, rollout, rows)
    columns = columns_of(steps, len(rows), width)
    for row in rows if moments else ():
        name = spec_of(samples_of(rollout)[row]).sampler
        if isinstance(sampler_named(name), Solver):
            raise ValueError(f"the sampler {name!r} has no density, and so no moments; see rollout.predict")
    _refuse_non_finite(rollout, rows)
    batches, together = batches_of(denoisers, rollout, rows, rebatch)
    _warn_of_dropout(denoisers)

    scored: list[tuple[Tensor, Tensor | None]] = []
    scored_rows: dict[tuple[int, int], int] = {}  # for each place in `rows` and column, its row among all those scored
    as_sampled = not rebatch and guidance != "off"
    check = FirstCheck(pipeline, denoisers, rollout, rows, batches, on_mismatch, as_sampled=as_sampled)
    with check.watching():
        count = 0
        for places in batches:
            scorer = Scorer(denoisers, rollout, [rows[place] for place in places], guidance, lockstep=together)
            for picked in _passes([columns[place] for place in places], together):
                scored.append(scorer.score(picked, moments))
                scored_rows |= {cell: count + index for index, cell in enumerate(zip(places, picked, strict=True))}
                count += len(places)
    sources: list[int] = []
    for place, picked in enumerate(columns):
        sources += [scored_rows[place, column] for column in picked]

    def gathered(parts: list[Any], shape: tuple[int, ...]) -> Tensor:
        if not parts:
            return torch.zeros(len(rows), 0, *shape, device=denoisers.device)
        index = denoisers.upload(torch.tensor(sources, device="cpu"))
        return torch.cat(parts).index_select(0, index).view(len(rows), -1, *shape)

    log_probs = gathered([log_prob for log_prob, _ in scored], ())
    cells = torch.tensor(columns, dtype=torch.int64, device="cpu").view(len(rows), len(columns[0]))
    check.compare(log_probs, cells)
    if not moments:
        return log_probs
    means = gathered([mean for _, mean in scored], tuple(rollout.latents.shape[2:]))
    return Replayed(log_probs, means, denoisers.upload(rollout.stds[rows].gather(1, cells)))


@brief_errors
def predict(
    pipeline: Any,
    rollout: Rollout,
    latents: Tensor,
    sigma: float | Tensor,
    *,
    rebatch: bool = False,
    guidance: Guidance = "full",
) -> Tensor:
    """Return the guided prediction for `latents`, one for each sample, under the rollout's conditioning, in float32.

    `latents` has the shape of `rollout.final_latents`. `sigma` is the weight of the noise in them, from 0 to 1: one
    number, or one for each sample. `pipeline`, `rebatch` and `guidance` are as in `replay`.
    """
    check_flags(rebatch=rebatch)
    check_call(rollout, guidance)
    if latents.shape != rollout.final_latents.shape:
        raise ValueError(f"latents has the shape {tuple(latents.shape)}, not {tuple(rollout.final_latents.shape)}")
    sigmas = torch.as_tensor(sigma).detach().to("cpu", torch.float32).flatten()
    if len(sigmas) not in (1, len(rollout)) or not ((sigmas >= 0) & (sigmas <= 1)).all():
        raise ValueError(
            f"sigma must be one number from 0 to 1, or {len(rollout)} of them, not {quoted(sigmas[:8].tolist())}"
        )
    sigmas = sigmas.expand(len(rollout))
    denoisers = denoisers_for(pipeline, rollout, list(range(len(rollout))))
    _refuse_non_finite(rollout, list(range(len(rollout))))
    batches, together = batches_of(denoisers, rollout, range(len(rollout)), rebatch)
    _warn_of_dropout(denoisers)
    predictions = []
    for rows in batches:
        batch = torch.stack([latents[row] for row in rows]).to(denoisers.device, torch.float32)
        predictions.append(Scorer(denoisers, rollout, rows, guidance, lockstep=together).predict(batch, sigmas[rows]))
    places = {row: place for place, row in enumerate(itertools.chain(*batches))}
    order = torch.tensor([places[row] for row in range(len(rollout))], device="cpu")
    return torch.cat(predictions).index_select(0, denoisers.upload(order))


def check_call(rollout: Any, guidance: str = "full") -> None:
    """Refuse a `rollout` that is not one, and an unknown `guidance`."""
    if not isinstance(rollout, Rollout):
        raise TypeError(f"expected a model and then a rollout.Rollout, but the second is a {type(rollout).__name__}")
    check_choice("guidance", guidance, ("full", "detached", "off"))


def denoisers_for(pipeline: Any, rollout: Rollout, rows: list[int]) -> Denoisers:
    """Return the trainer's denoisers, as the family of these samples names them."""
    if not rows:
        raise ValueError("there are no samples to replay")
    return Denoisers(pipeline, family_named(spec_of(samples_of(rollout)[rows[0]]).family).denoisers)


def _refuse_non_finite(rollout: Rollout, rows: list[int]) -> None:
    """Refuse samples with NaN or Inf. One would turn every gradient into NaN, whatever weight the loss gave it."""
    bad = [row for row, finite in zip(rows, finite_among(rollout, rows), strict=True) if not finite]
    if bad:
        raise ValueError(
            f"the samples {quoted(bad)} have NaN or Inf, which would reach every trained weight. Drop them with "
            "batch = batch[batch.finite], before you compute rewards"
        )


def _passes(columns: list[list[int]], together: bool) -> list[list[int]]:
    """Return each sample's column in each pass. An engine's batch is exact only with all its samples at one step."""
    if together:
        return [list(picked) for picked in zip(*columns, strict=True)]
    return [[column] * len(columns) for column in dict.fromkeys(itertools.chain(*columns))]


def _warn_of_dropout(denoisers: Denoisers) -> None:
    for cause in causes.dropout(denoisers):
        warn_user(cause)
