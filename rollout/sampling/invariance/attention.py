"""Attention with each row's own bits, whether or not gradients are on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.sampling.invariance import rows
from rollout.sampling.invariance.trials import (
    Arguments,
    Draw,
    Example,
    Function,
    Keywords,
    Route,
    Rule,
    route_for,
    whole,
)
from rollout.sampling.precision import attention_switches

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def bound(args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """Return attention's arguments with the query, key and value by position, and the rest by name."""
    named = kwargs | dict(zip(_NAMES, args, strict=False))
    return (named.pop("query"), named.pop("key"), named.pop("value")), named


class Attention(Rule):
    """The rule for attention, whose arguments must have been through `bound`.

    By definition it takes the kernel that it would with gradients on, as a trainer must.
    """

    any_strides = True  # the heads are joined and projected next
    switches = staticmethod(attention_switches)

    def choose(self, function: Function, args: Arguments, kwargs: Keywords) -> Route:
        paddings = self.lengths(args)
        if not any(paddings):
            return super().choose(function, args, kwargs)
        mask = kwargs.get("attn_mask")
        if paddings[1] and mask is not None:
            _check_mask(mask, paddings[1])
        return self._by_length if len(set(paddings)) == 1 else self.by_row

    def lengths(self, args: Arguments) -> tuple[rows.Padding | None, ...]:
        return tuple(rows.padding_of(_swapped(one)) for one in args)

    def by_row(self, function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
        mask = kwargs.get("attn_mask")
        size, dims = len(args[0]), args[0].dim()
        tokens_first = [_swapped(operand).expand(size, *[-1] * (dims - 1)) for operand in args]
        if rows.padding_of(tokens_first[1]):
            mask = None  # all that it hid is left out
        masks = iter(mask.split(1) if mask is not None and mask.dim() == dims and len(mask) == size else [mask] * size)

        def attend(*operands: Tensor) -> Tensor:
            return _swapped(_as_in_training(function, operands, kwargs | {"attn_mask": next(masks)}))

        return _swapped(rows.each(attend, *tokens_first, by=_head_rows))

    def quicker(self, function: Function, args: Arguments, kwargs: Keywords) -> Sequence[Route]:
        return [] if kwargs.get("dropout_p") else [whole, _as_in_training]

    def examples(self, function: Function, args: Arguments, kwargs: Keywords, draw: Draw) -> Iterator[Example]:
        yield {}
        query, key, value = args
        unmasked: Example = {}
        mask = kwargs.get("attn_mask")
        if mask is not None:
            unmasked["attn_mask"] = torch.full_like(mask, mask.dtype == torch.bool)
        # First the scores are rounding errors, of a size that moves the result, and then the result is one.
        yield unmasked | {0: draw.paired(query, -1, 1, scale=256), 1: draw.paired(key, -1, -1, scale=256)}
        yield unmasked | {1: draw.paired(key, -2, 1, scale=0.25), 2: draw.paired(value, -2, -1, scale=64)}

    def _by_length(self, function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
        """Attend in one call for all the rows that have the same number of real tokens, without their padding."""
        query = _swapped(args[0])
        packing = _packing(query)
        sizes = [count * length for length, count in packing.counts.items()]
        runs = [_swapped(_swapped(operand).flatten(0, 1).index_select(0, packing.sources)[None]) for operand in args]
        unmasked = {name: value for name, value in kwargs.items() if name != "attn_mask"}
        results = []
        with rows.laid_out(None):
            for count, *parts in zip(packing.counts.values(), *(run.split(sizes, -2) for run in runs), strict=True):
                operands = tuple(parts) if count == 1 else tuple(_as_rows(part, count) for part in parts)
                attended = route_for(self, function, operands, unmasked)(function, operands, unmasked)
                results.append(attended if count == 1 else _as_rows(attended, 1))
        filler = torch.zeros_like(results[0][..., :1, :])
        joined = _swapped(torch.cat([*results, filler], -2))[0]
        return _swapped(joined.index_select(0, packing.places).unflatten(0, query.shape[:2]))


def _as_rows(heads_first: Tensor, count: int) -> Tensor:
    """Return the same tokens, cut into `count` rows."""
    tokens_first = _swapped(heads_first)
    return _swapped(tokens_first.reshape(count, -1, *tokens_first.shape[2:]))


def _check_mask(mask: Tensor, padding: rows.Padding) -> None:
    """Refuse a mask that disagrees with `padding`, as leaving out the wrong tokens would give a wrong result."""
    seen = mask if mask.dtype == torch.bool else mask > -1000
    if not (seen.reshape(len(seen), -1, seen.shape[-1]).any(1).cpu() == rows.real_tokens(padding)).all():
        raise ValueError(
            "this model's attention mask is not its text, that text's padding and then the other tokens, as "
            "`padded_text` takes it to be. Unset `unequal_prompts` in its family, or pass batch_invariant=False"
        )


class _Packing(NamedTuple):
    """A padded batch's real tokens in one run, with its rows sorted by length."""

    counts: dict[int, int]  # how many rows have each length, shortest first
    sources: Tensor  # for each token of the run, its place in the batch
    places: Tensor  # for each token of the batch, its place in the run; for padding, the place after the run


def _packing(tokens_first: Tensor) -> _Packing:
    ragged, padding = rows.ragged.get(), rows.padding_of(tokens_first)
    assert ragged is not None
    assert padding is not None
    key = tokens_first.shape[1], tokens_first.device
    if key not in ragged.kept:
        real = rows.real_tokens(padding)
        lengths, order = real.sum(1).sort(stable=True)
        sources = torch.arange(real.numel(), device="cpu").view_as(real)[order][real[order]]
        places = torch.full((real.numel(),), len(sources), device="cpu")
        places[sources] = torch.arange(len(sources), device="cpu")
        counts = {length: int((lengths == length).sum()) for length in lengths.unique().tolist() if length}
        sources, places = (one.to(tokens_first.device, non_blocking=True) for one in (sources, places))
        ragged.kept[key] = _Packing(counts, sources, places)
    return ragged.kept[key]


def _as_in_training(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    """Attend with operands that require grad, as torch picks its kernel, and what that keeps for backward, by that."""
    needed = torch.is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in (*args, *kwargs.values()))
    with torch.enable_grad():
        tracked = [one if needed and one.requires_grad else one.detach().requires_grad_() for one in args]
        result = function(*tracked, **kwargs)
    return result if needed else result.detach()


def _head_rows(tokens_first: Tensor) -> list[Tensor]:
    """Split a batch into rows as attention takes them, keeping the model's order of heads and tokens in memory."""
    if _swapped(tokens_first).is_contiguous() and not rows.padding_of(tokens_first):
        return rows.split_whole(_swapped(tokens_first))
    return [_swapped(row) for row in rows.split(tokens_first)]


def _swapped(tensor: Tensor) -> Tensor:
    """Swap the dimensions of heads and tokens."""
    return tensor.transpose(1, -2)
