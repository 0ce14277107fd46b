"""A family against what a trainer needs of it."""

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
    made, trainer = subject.generate(request), SimpleNamespace(**subject.denoisers.modules)
    if cell := _first_difference(replay(trainer, made), made.log_probs):
        raise subject.parts(
            f"from its own replay at {cell}. `predict` must draw no random numbers, keep no state and change none "
            "of its arguments"
        )
    with tempfile.TemporaryDirectory() as folder:
        try:
            made.save(path := Path(folder) / "rollout.safetensors")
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
    if cell := _first_difference(again, made.log_probs):
        raise subject.parts(
            f"from its saved rollout at {cell}. Tuples in `settings` come back as lists, and `predict` must read none "
            "of the `request_settings`"
        )
    one = made[0]
    with torch.enable_grad():
        prediction = predict(trainer, one, one.latents[:, 0].clone().requires_grad_(), one.sigmas[:, 0])
    if not prediction.requires_grad:
        raise subject.parts("from any trainer: what `predict` returns has no gradient")


def check_batching(subject: FamilySubject, request: Request, tolerance: float, *, exact: bool) -> None:
    together, trainer = subject.generate(request, invariant=True), SimpleNamespace(**subject.denoisers.modules)
    alone = Rollout.concat(subject.generate(request, [row], invariant=True) for row in range(request.size))
    if cell := _first_difference(together.latents[:, 1:], alone.latents[:, 1:]):
        where = f"from itself when samples share a batch, with batch_invariant=True, at {cell}"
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
    rows = torch.arange(len(batch))[:, None]
    everyone, counts = list(range(len(batch))), []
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
    """Of two tensors of [samples, steps, ...]."""
    gaps = (found.cpu() - expected).abs().reshape(*expected.shape[:2], -1).amax(2)
    for step, sample in (gaps != 0).T.nonzero().tolist():
        return f"step {step} of sample {sample}, by {gaps[sample, step]:.2g}"
    return None
