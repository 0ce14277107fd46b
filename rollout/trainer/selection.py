"""Which samples and steps a caller asked for, and which of them go through the denoiser together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout.errors import OutOfRange
from rollout.families import family_named
from rollout.result import Rollout, rows_of
from rollout.sampling.recipe import Recipe, Sample


def columns_of(steps: Any, rows: int, width: int) -> list[list[int]]:
    """The same number of the window's columns for each of `rows` samples."""
    if steps is None or isinstance(steps, slice):
        return [rows_of(steps or slice(None), width, "steps")] * rows
    expected = f"steps must be a number, a slice, a list or a mask of columns, or of the shape [{rows}, K]"
    try:
        given = steps.detach().cpu() if isinstance(steps, torch.Tensor) else torch.tensor(np.array(_listed(steps)))
    except (TypeError, ValueError):
        raise ValueError(f"{expected}, not {steps!r:.200}") from None
    if given.numel() and (given.is_floating_point() or given.is_complex()):
        raise ValueError(f"steps must be whole numbers that count the window's columns, not {given.dtype}")
    if given.dim() < 2:
        return [rows_of(given if given.dtype == torch.bool else given.long(), width, "steps")] * rows
    if given.dim() > 2 or len(given) != rows or given.dtype == torch.bool:
        raise ValueError(f"{expected} to give each sample its own; this is {given.dtype} of {list(given.shape)}")
    if outside := [column for column in given.flatten().tolist() if not -width <= column < width]:
        raise OutOfRange(f"steps has the column {outside[0]}, and the rollout's window has {width}")
    return [[column % width for column in own] for own in given.tolist()]


def _listed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_listed(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def recipe_of(sample: Sample) -> Recipe:
    assert sample.recipe is not None
    return sample.recipe


def batches_of(rollout: Rollout, rows: Sequence[int], rebatch: bool) -> tuple[list[list[int]], bool]:
    """Places in `rows` for each batch, and whether they are all together rather than as the engine ran them."""
    samples = [rollout._samples[row] for row in rows]
    if not rebatch and not all(recipe_of(sample).batch_invariant for sample in samples):
        return rollout._batch_rows(rows), False
    first = _needs(samples[0], rebatch)
    for row, sample in zip(rows, samples, strict=True):
        other = _needs(sample, rebatch)
        if other != first:
            name = next(name for name in first | other if first.get(name) != other.get(name))
            raise ValueError(
                f"samples {rows[0]} and {row} cannot share a batch, as they differ in {name}: "
                f"{first.get(name)!r:.200} and {other.get(name)!r:.200}. Replay each kind in a call of its own"
            )
    return [list(range(len(rows)))], True


def _needs(sample: Sample, rebatch: bool) -> dict[str, Any]:
    """All that one call of the denoiser has only one of."""
    recipe = recipe_of(sample)
    family, precision = family_named(recipe.family), recipe.precision
    needs: dict[str, Any] = {"family": recipe.family, "autocast": precision.autocast}
    needs |= {name: value for name, value in recipe.settings.items() if name not in family.request_settings}
    needs["the shapes of their conditioning"] = family.batch_key(sample.conditioning or {})
    if not rebatch:
        settings = {**precision.switches, **vars(precision), "switches": None}
        needs |= {f"the engine's {name}": value for name, value in settings.items()}
    return needs
