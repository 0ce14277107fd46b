"""Checking that a family has what a trainer needs: exact replay, a gradient, and independent rows."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

from lora.errors import warn_user
from rollout.checks.family.subject import FamilySubject, gap_between, recording
from rollout.request import Request
from rollout.result.rollout import Rollout, samples_of
from rollout.trainer.replaying import denoisers_for, predict, replay
from rollout.trainer.scoring import Scorer, spec_of


def check_replay(subject: FamilySubject, request: Request) -> None:
    """Check that a rollout replays exactly, before and after saving, and that `predict` has a gradient."""
    rollout = subject.generate(request)
    trainer = SimpleNamespace(**subject.denoisers.modules)
    where = _first_difference(replay(trainer, rollout), rollout.log_probs)
    if where:
        raise subject.parts(
            f"from its own replay at {where}. `predict` must draw no random numbers, keep no state and change none "
            "of its arguments"
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rollout.safetensors"
        try:
            rollout.save(path)
        except TypeError as error:
            raise subject.parts(f"from its saved rollout, as `settings` must be JSON values: {error}") from None
        loaded = Rollout.load(path)
    for sample in samples_of(loaded):
        for name in subject.family.request_settings:
            spec_of(sample).settings.pop(name, None)
    try:
        again = replay(trainer, loaded)
    except KeyError as error:
        raise subject.parts(f"from its `request_settings`: `predict` reads {error}, so it cannot be one") from None
    where = _first_difference(again, rollout.log_probs)
    if where:
        raise subject.parts(
            f"from its saved rollout at {where}. Tuples in `settings` come back as lists, and `predict` must read none "
            "of the `request_settings`"
        )
    first = rollout[0]
    with torch.enable_grad():
        prediction = predict(trainer, first, first.latents[:, 0].clone().requires_grad_(), first.sigmas[:, 0])
    if not prediction.requires_grad:
        raise subject.parts("from any trainer: what `predict` returns has no gradient")


def check_batching(subject: FamilySubject, request: Request, tolerance: float, *, exact: bool) -> None:
    """Check that samples are the same alone and in a batch: bit for bit if `exact`, else within `tolerance`."""
    together = subject.generate(request, invariant=True)
    trainer = SimpleNamespace(**subject.denoisers.modules)
    alone = Rollout.concat(subject.generate(request, [row], invariant=True) for row in range(request.size))
    difference = _first_difference(together.latents[:, 1:], alone.latents[:, 1:])
    if difference:
        where = f"from itself when samples share a batch, with batch_invariant=True, at {difference}"
        if not gap_between(together.latents, alone.latents) <= tolerance:
            raise subject.parts(
                f"{where}. Each row must use its own conditioning, nothing may be reduced across rows, and "
                "`padded_text` suits only a model that keeps padding right after the text"
            )
        if exact:
            raise subject.parts(
                f"{where}. That may be rounding alone, as where the model pads in its own way. Give each length of "
                "prompt a batch of its own, or do without invariance and pass batch_invariant=False here"
            )
    batches = together.batches()
    for batch in batches:
        _check_mixed_steps(subject, trainer, batch, request.steps, 0.0 if exact else tolerance)
    if request.groups > 1 and not any(len(batch.group.unique()) > 1 for batch in batches):
        message = "no batch held two prompts, so mixing them up would not show; check two of one length and size too"
        warn_user(message)


def _check_mixed_steps(subject: FamilySubject, trainer: object, batch: Rollout, steps: int, tolerance: float) -> None:
    """Check that rows replay at different steps in one batch, with the same denoiser calls at any steps."""
    rows = torch.arange(len(batch))[:, None]
    everyone = list(range(len(batch)))
    counts = []
    scorer = Scorer(denoisers_for(trainer, batch, everyone), batch, everyone, "full", lockstep=True, among_ranks=True)
    for columns in (rows * 0, rows * 0 + steps - 1, -rows % steps):
        with recording(subject.denoisers.modules) as seen:
            log_probs = scorer.score(columns.flatten().tolist(), moments=False)[0].cpu()[:, None]
        counts.append([call.denoiser for call in seen.calls])
        if not gap_between(log_probs, batch.log_probs.gather(1, columns)) <= tolerance:
            raise subject.parts(
                "from its own replay when a batch's rows are at different steps. `predict` must give each row its "
                "own entry of `timesteps`"
            )
    if any(count != counts[0] for count in counts):
        raise subject.parts(f"between ranks, and DDP would hang: its calls depend on the rows' steps, as in {counts}")


def _first_difference(found: Tensor, expected: Tensor) -> str | None:
    """Describe where two tensors of [samples, steps, ...] first differ, if they do."""
    gaps = (found.cpu() - expected).abs().reshape(*expected.shape[:2], -1).amax(2)
    for step, sample in (gaps != 0).T.nonzero().tolist():
        return f"step {step} of sample {sample}, by {gaps[sample, step]:.2g}"
    return None
