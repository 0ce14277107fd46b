"""A sample's bits, whatever its batch.

Kernels choose their blocking, their threads and their vector tails by the size of the whole tensor. Inside `by_row`,
each operation that does so runs on one row at a time, laid out as if it were alone, within the one forward pass. The
rest round each element by itself, or work a token at a time, and run on the whole batch.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_active = ContextVar("by_row", default=False)
# By the length of a padded sequence, each row's runs: so many real tokens, so many of padding, so many real...
_padding: ContextVar[Mapping[int, list[list[int]]]] = ContextVar("padding", default=MappingProxyType({}))
_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)
_NO_BATCH = "_lorasync_no_batch"


@contextlib.contextmanager
def by_row(enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    token = _active.set(True)
    try:
        with _ByRow():
            yield
    finally:
        _active.reset(token)


@contextlib.contextmanager
def padded_text(embeds: Tensor, mask: Tensor | None, others: int) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For a call in which text of unequal length comes before `others` tokens, in joint attention.

    `mask` is on the host. This gives the embeddings and the mask to call with. By row, padding is left out of every
    operation, so that how much of it a row's neighbours cause does not matter.
    """
    if mask is None:
        yield embeds, None
        return
    padding = {}
    if _active.get():
        if mask.shape[1] == others:  # the text is known by its length
            embeds, mask = functional.pad(embeds, (0, 0, 0, 1)), functional.pad(mask, (0, 1))
        texts = [_runs(row) for row in mask.tolist()]
        padding = {mask.shape[1]: texts, mask.shape[1] + others: [[*runs[:-1], runs[-1] + others] for runs in texts]}
    token = _padding.set(padding)
    try:
        yield embeds, mask.to(embeds.device, non_blocking=True)
    finally:
        _padding.reset(token)


def _runs(mask: list[bool]) -> list[int]:
    """The first run and the last are of real tokens, even if of none."""
    runs = [len(list(run)) for _, run in itertools.groupby([True, *mask, True])]
    runs[0] -= 1
    runs[-1] -= 1
    return runs


class _ByRow(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = _RULES.get(function)
        return rule(function, args, dict(kwargs or {})) if rule else function(*args, **kwargs or {})


def _padding_of(batch: Tensor) -> list[list[int]] | None:
    padding = _padding.get().get(batch.shape[1]) if batch.dim() > 2 else None
    return padding if padding and len(padding) == len(batch) else None


def _rows(batch: Tensor) -> list[Tensor]:
    """Each row as a batch of one, without padding, and with the strides and alignment of a new tensor."""
    if padding := _padding_of(batch):
        pieces = (row.split(runs, 1)[::2] for row, runs in zip(batch.split(1), padding, strict=True))
        return [_whole_rows(torch.cat(real, 1))[0] for real in pieces]
    return _whole_rows(batch)


def _whole_rows(batch: Tensor, shape: Sequence[int] | None = None) -> list[Tensor]:
    shape = shape or (1, *batch.shape[1:])
    rows = batch.contiguous().view(len(batch), math.prod(batch.shape[1:])).unbind()
    return [(row if _aligned(row) else row.clone()).view(shape) for row in rows]


def _aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % (64 if tensor.is_cpu else 256) == 0


def _fill(result: Tensor, function: Function, batch: Tensor) -> Tensor:
    """As `_map`, for a function of matrices that has an `out`: joining the rows would cost a tenth of the pass."""
    targets = result.view(len(result), -1, result.shape[-1]).unbind()
    for matrix, target in zip(_whole_rows(batch, (-1, batch.shape[-1])), targets, strict=True):
        if _aligned(target):
            function(matrix, out=target)
        else:
            target.copy_(function(matrix))
    return result


def _fillable(batch: Tensor) -> bool:
    return batch.dim() > 1 and batch.numel() > 0 and not _padding_of(batch)


class _Linear(torch.autograd.Function):
    """Only the forward pass has to be invariant, so the backward one takes the whole batch."""

    @staticmethod
    def forward(context: Any, batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        to_batch, to_weight = context.needs_input_grad[:2]
        context.save_for_backward(batch if to_weight else None, weight if to_batch else None)
        result = batch.new_empty(*batch.shape[:-1], len(weight))
        return _fill(result, lambda matrix, **out: functional.linear(matrix, weight, bias, **out), batch)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, weight = context.saved_tensors
        flat = gradient.flatten(0, -2)
        return (
            None if weight is None else gradient @ weight,
            None if batch is None else flat.T @ batch.flatten(0, -2),
            flat.sum(0) if any(context.needs_input_grad[2:]) else None,
        )


def _map(function: Function, *batches: Tensor, rows: Callable[[Tensor], list[Tensor]] = _rows) -> Tensor:
    """`function` of each row of the batches, joined and padded as the first is."""
    first = batches[0]
    if not first.numel():
        return function(*batches)
    results = [function(*own) for own in zip(*map(rows, batches), strict=True)]
    if not (padding := _padding_of(first)):
        return torch.cat(results) if len(results) > 1 else results[0]
    pieces = []
    for row, runs in zip(results, padding, strict=True):
        for real, gap in zip(row.split(runs[::2], 1), [*runs[1::2], 0], strict=True):
            pieces += [real, row.new_zeros(1, gap, *row.shape[2:])]
    return torch.cat(pieces, 1).view(*first.shape[:2], *results[0].shape[2:])


def _first_argument(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    batch, *rest = args or (kwargs.pop("input"),)
    if batch.dim() < 2:
        return function(batch, *rest, **kwargs)
    if kwargs.pop("inplace", False):
        return batch.copy_(_map(lambda row: function(row, *rest, **kwargs), batch.clone()))
    return _map(lambda row: function(row, *rest, **kwargs), batch)


def _layer(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    if args and hasattr(args[0], _NO_BATCH):
        return _no_batch(function, args, kwargs)
    if args and torch.is_autocast_enabled(args[0].device.type):  # which would copy the weights again for each row
        dtype = torch.get_autocast_dtype(args[0].device.type)
        args = tuple(one.to(dtype) if getattr(one, "dtype", None) in _AUTOCAST else one for one in args)
    plain = all(
        type(one) in (Tensor, torch.nn.Parameter, type(None)) for one in args
    )  # quantised weights have no `out`
    if function is functional.linear and plain and not kwargs and _fillable(args[0]):
        return _Linear.apply(*args)
    return _first_argument(function, args, kwargs)


def _gelu(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    if len(args) == 1 and _fillable(args[0]) and not args[0].requires_grad:
        return _fill(args[0].new_empty(args[0].shape), functools.partial(function, **kwargs), args[0])
    return _first_argument(function, args, kwargs)


def _no_batch(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    """DoRA sends an identity matrix through its layers, whose thousands of rows are not samples."""
    result = function(*args, **kwargs)
    setattr(result, _NO_BATCH, True)
    return result


def _reduction(position: int) -> Function:
    """For functions whose `dim` is the argument at `position`."""

    def rule(function: Function, args: Arguments, kwargs: Keywords) -> Any:
        dim = args[position] if len(args) > position else kwargs.get("dim")
        dims = dim if isinstance(dim, list | tuple) else [dim]
        if args and dims and all(type(one) is int and one % max(args[0].dim(), 1) for one in dims):
            return _first_argument(function, args, kwargs)
        return function(*args, **kwargs)

    return rule


def _multiplication(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    """A complex product, as in rotary embeddings, is fused in a vector's tail and not in its body."""
    if len(args) == 2 and all(isinstance(one, Tensor) and one.is_complex() for one in args) and args[0].dim() > 1:
        shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
        operands = [one[(None,) * (len(shape) - one.dim())] for one in args]
        return _map(function, *(one.expand(*shape[:2], *one.shape[2:]) for one in operands))
    return function(*args, **kwargs)


def _matrix_product(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    """Operands with the most dimensions have the batch; a plain matrix is a weight."""
    most = max((one.dim() for one in args if isinstance(one, Tensor)), default=0)
    if most < 3:
        return function(*args, **kwargs)
    places = [at for at, one in enumerate(args) if isinstance(one, Tensor) and one.dim() == most]
    size = max(len(args[at]) for at in places)

    def product(*rows: Tensor) -> Tensor:
        own = dict(zip(places, rows, strict=True))
        return function(*(own.get(at, one) for at, one in enumerate(args)), **kwargs)

    return _map(product, *(args[at].expand(size, *args[at].shape[1:]) for at in places))


def _attention(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    kwargs |= dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False))
    operands = [kwargs.pop(name) for name in ("query", "key", "value")]
    mask, size, dims = kwargs.pop("attn_mask", None), len(operands[0]), operands[0].dim()

    tokens_first = [_swapped(one).expand(size, *[-1] * (dims - 1)) for one in operands]
    if _padding_of(tokens_first[1]):
        mask = None  # all that it hid is left out
    masks = iter(mask.split(1) if mask is not None and mask.dim() == dims and len(mask) == size else [mask] * size)
    return _swapped(_map(lambda *own: _swapped(function(*own, next(masks), **kwargs)), *tokens_first, rows=_head_rows))


def _head_rows(tokens_first: Tensor) -> list[Tensor]:
    """Rows as attention takes them, with heads and tokens in whichever order the model has them in memory."""
    if _swapped(tokens_first).is_contiguous() and not _padding_of(tokens_first):
        return _whole_rows(_swapped(tokens_first))
    return [_swapped(row) for row in _rows(tokens_first)]


def _swapped(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, -2)


def _spellings(*names: str) -> list[Function]:
    return [getattr(owner, name) for name in names for owner in (torch, Tensor, functional) if hasattr(owner, name)]


_RULES: dict[Function, Function] = {
    **dict.fromkeys(_spellings("linear", "conv1d", "conv2d", "conv3d"), _layer),
    **dict.fromkeys(_spellings("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _layer),
    **dict.fromkeys(_spellings("matmul", "__matmul__", "bmm", "baddbmm"), _matrix_product),
    functional.scaled_dot_product_attention: _attention,
    **dict.fromkeys((functional.group_norm, functional.rms_norm, functional.avg_pool2d), _first_argument),
    **dict.fromkeys(_spellings("mean", "sum", "std", "var", "softmax", "log_softmax"), _reduction(1)),
    **dict.fromkeys((*_spellings("norm", "normalize"), torch.linalg.vector_norm), _reduction(2)),
    # On a CPU these round a vector's tail in another way than its body. Sines, exponentials and logarithms do not.
    **dict.fromkeys(_spellings("silu", "mish", "elu", "softplus", "sigmoid", "tanh", "rsqrt"), _first_argument),
    functional.gelu: _gelu,
    **dict.fromkeys(_spellings("mul", "__mul__"), _multiplication),
    torch.eye: _no_batch,
}
