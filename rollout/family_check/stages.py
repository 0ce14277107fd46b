"""The stages of `check_family`, from the one that says most about a fault to the one that says least."""

import dataclasses
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rollout.families import Denoisers, Family, family_for
from rollout.family_check import calls, stock
from rollout.groups import Ticket
from rollout.policy import Policy
from rollout.request import Request, check_float
from rollout.result import Rollout, samples_of
from rollout.runners.family_runner import FamilyRunner
from rollout.runners.loading import load_pipeline
from rollout.runners.prompt_cache import PromptCache
from rollout.runtime.batch import Control, Rows, Share, Work
from rollout.sampling.batches import batches
from rollout.trainer.batching import spec_of
from rollout.trainer.replaying import replay


@torch.no_grad()
def check_family(pipeline: Any, request: Request, *, tolerance: float | None = None) -> dict[str, float]:
    """Raises AssertionError, saying where, if the pipeline's family parts from the stock call or from its own replay.

    `pipeline` is what `Engine` takes, and is frozen but not moved. `tolerance` is for the stock call alone, relative
    to the largest value: by default 1e-4 in float32, else 5e-2. Returns the largest gaps from the stock call.
    """
    if not isinstance(request, Request):
        raise TypeError(f"expected a pipeline and then a rollout.Request, but the second is a {type(request).__name__}")
    pipeline = load_pipeline(pipeline, None)
    if not (family := family_for(pipeline)):
        raise ValueError(f"no family names {type(pipeline).__name__} in its `pipelines`; call register_family first")
    family.prepare(pipeline)
    check = _Check(pipeline, family)
    if tolerance is None:
        tolerance = 1e-4 if check.denoisers.dtype(next(iter(check.denoisers.modules))).itemsize >= 4 else 5e-2
    request = dataclasses.replace(request, window=None, tail_steps=None, decode=True)
    gaps = [check.against_stock(request, group, check_float("tolerance", tolerance)) for group in range(request.groups)]

    drawn = {name: one for name, one in (request.inputs or {}).items() if name not in ("latents", "audio_latents")}
    request = dataclasses.replace(request, sampler=None, eta=None, shared_noise=False, decode=False, inputs=drawn)
    if request.size == 1:
        request = dataclasses.replace(request, group_size=2)
    check.against_replay(request)
    check.against_batching(request)
    return {name: max(one[name] for one in gaps) for name in gaps[0]}


class _Check:
    def __init__(self, pipeline: Any, family: Family) -> None:
        self.denoisers = Denoisers(pipeline, family.denoisers)
        self._pipeline, self._family = pipeline, family
        self._trainer = SimpleNamespace(**self.denoisers.modules)  # all that a trainer has
        self._cached = PromptCache(0).for_request(pipeline, None)

    def against_stock(self, request: Request, group: int, tolerance: float) -> dict[str, float]:
        """The first sample of that prompt, with no noise after the start."""
        request = dataclasses.replace(request, eta=0.0)
        with calls.recording(self.denoisers.modules) as ours:
            made = self._generate(request, [group * request.group_size], ours=ours)
        spec = spec_of(samples_of(made)[0])
        arguments = self._family.stock_arguments(
            self._pipeline, request, group, self.denoisers.upload(made.latents[:, 0])
        )
        with calls.recording(self.denoisers.modules) as theirs:
            media, audio = stock.run(self._pipeline, arguments, spec, self.denoisers.device)

        where = f"from {type(self._pipeline).__name__} on prompt {group}"
        gap, parting = calls.compare(ours.calls, theirs.calls, request.steps, tolerance)
        if parting:
            raise self._parts(f"{where}, {parting}")
        where += ", after the denoiser had agreed at every step"
        if media.shape != made.media.shape:
            raise self._parts(f"{where}: `decode` gives {list(made.media.shape)}, and it {list(media.shape)}")
        gaps = {"denoiser": gap, "pixels": (made.media - media).abs().max().item()}
        if not gaps["pixels"] <= max(1, 255 * tolerance):
            raise self._parts(
                f"{where}: pixels differ by up to {gaps['pixels']:g} of 255. Look at `decode`, then at the last sigma"
            )
        if audio is not None or made.audio is not None:
            gaps["audio"] = calls.gap_between(made.audio, audio)
            if not gaps["audio"] <= tolerance:
                raise self._parts(
                    f"{where}: `decode_audio` gives {calls.shown(made.audio)}, and it {calls.shown(audio)}"
                )
        return gaps

    def against_replay(self, request: Request) -> None:
        made = self._generate(request, list(range(request.size)))
        if cell := _first_difference(replay(self._trainer, made), made.log_probs):
            raise self._parts(
                f"from its own replay at {cell}. `predict` must draw no random numbers, keep no state and change none "
                "of its arguments"
            )
        with tempfile.TemporaryDirectory() as folder:
            try:
                made.save(path := Path(folder) / "rollout.safetensors")
            except TypeError as error:
                raise self._parts(f"from its saved rollout, as `settings` must be JSON values: {error}") from None
            loaded = Rollout.load(path)
        if cell := _first_difference(replay(self._trainer, loaded), made.log_probs):
            raise self._parts(f"from its saved rollout at {cell}. Tuples in `settings` come back as lists")

    def against_batching(self, request: Request) -> None:
        together = self._generate(request, list(range(request.size)), invariant=True)
        alone = Rollout.concat(self._generate(request, [row], invariant=True) for row in range(request.size))
        if cell := _first_difference(together.latents[:, 1:], alone.latents[:, 1:]):
            raise self._parts(
                f"from itself when samples share a batch, with batch_invariant=True, at {cell}. Each row must use its "
                "own conditioning, nothing may be reduced across rows, and padding must go through `padded_text`"
            )
        for batch in together.batches():
            steps = torch.arange(len(batch))[:, None] % request.steps
            if cell := _first_difference(replay(self._trainer, batch, steps=steps), batch.log_probs.gather(1, steps)):
                raise self._parts(
                    "from its own replay when a batch's rows are at different steps. `predict` must give each row its "
                    "own entry of `timesteps`"
                )

    def _generate(
        self, request: Request, samples: list[int], *, invariant: bool = False, ours: calls.Recording | None = None
    ) -> Rollout:
        """By an engine's own runner, without an engine, which would take the pipeline over."""
        runner = FamilyRunner(self._pipeline, self._family, self.denoisers, None, None, True, invariant, False)
        ticket = Ticket.issue(request, samples)
        control = Control({ticket.call}, set(), ours.next_step if ours else None)
        share = Share(ticket, samples, len(samples), None, 1.0)
        plan, inputs = runner.prepare(request, share, Control({ticket.call}, set()), self._cached)
        cut = batches(samples, None, lambda sample: plan.kinds[sample // request.group_size])
        work = Work([[Rows(ticket.call, samples.index(own[0]), own, request.group_size)] for own in cut], None, 1.0)
        return Rollout.concat(part for part in runner.run(work, inputs, control, Policy(None, ())) if part)

    def _parts(self, where: str) -> AssertionError:
        return AssertionError(f"the family {self._family.name!r} parts {where}")


def _first_difference(found: Tensor, expected: Tensor) -> str | None:
    """Of two tensors of [samples, steps, ...]."""
    gaps = (found.cpu() - expected).abs().reshape(*expected.shape[:2], -1).amax(2)
    for step, sample in (gaps != 0).T.nonzero().tolist():
        return f"step {step} of sample {sample}, by {gaps[sample, step]:.2g}"
    return None
