"""Handing samples to their caller, on whose thread any warning belongs."""

from collections.abc import Iterable

from torch import Tensor

from lora.warning import warn_caller
from rollout.finite import finite_rows
from rollout.result import Rollout, samples_of

_SHOWN = 8


def delivered(parts: Iterable[Rollout]) -> Rollout:
    return warned_of(Rollout.concat(parts))


def delivered_media(parts: Iterable[Rollout]) -> Tensor:
    """For `decode`, where nothing was denoised."""
    decoded = Rollout.concat(parts)
    if rows := (~decoded.finite).nonzero().flatten().tolist():
        message = f"{len(rows)} of {len(decoded)} latents, from row {rows[0]}, are non-finite or decode to NaN or Inf"
        warn_caller(message)
    return decoded.media


def warned_of(rollout: Rollout) -> Rollout:
    """The same rollout, after a warning if any of it is not finite."""
    rows = (~rollout.finite).nonzero().flatten().tolist()
    if rows:
        first = samples_of(rollout)[rows[0]]
        shown = ", ".join(map(str, rows[:_SHOWN])) + (", ..." if len(rows) > _SHOWN else "")
        version = "" if first.policy.version is None else f" and version {first.policy.version}"
        warn_caller(
            f"{len(rows)} of {len(rollout)} samples ({shown}) are non-finite, at seed {first.seed!s:.30}{version}. "
            f"The first has NaN or Inf in {_stage(rollout[rows[0]])}. Leave them out with "
            "rollout[rollout.finite]. The usual causes are float16, and an adapter that has diverged"
        )
    return rollout


def _stage(one: Rollout) -> str:
    """The earliest that a sample still shows."""
    (sample,) = samples_of(one)
    if sample.finite_pixels and one.audio is not None and (sample.spec is None or finite_rows(one.final_latents)):
        return "its sound"
    if sample.spec is None:
        return "its pixels, from the pipeline's own denoising or decoding"
    if not all(tensor.isfinite().all() for tensor in (sample.conditioning or {}).values()):
        return "its conditioning, from encoding the prompt, and so in its latents"
    start, stop = sample.spec.window
    columns = finite_rows(one.latents[0]).tolist()
    if not columns[0]:
        return f"its latents, from denoising before step {start}" if start else "the latents that it started from"
    if not all(columns):
        return f"its latents, from denoising step {start + columns.index(False) - 1}"
    if not finite_rows(one.final_latents):
        return f"its final latents, from denoising at step {stop} or later"
    if not finite_rows(one.log_probs):
        return f"its log-probs, at step {start + one.log_probs[0].isfinite().tolist().index(False)}"
    return "its pixels, from decoding in the VAE"
