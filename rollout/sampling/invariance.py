"""A sample's bits, whatever its batch.

Kernels choose their blocking, their threads and their vector tails by the size of the whole tensor. Inside `by_row`,
each operation that does so runs on one row at a time, laid out as if it were alone, within the one forward pass. The
rest round each element by itself, or work a token at a time, and run on the whole batch.
"""

import contextlib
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
# By the length of a padded sequence, the positions of each row's real tokens.
_real: ContextVar[Mapping[int, Sequence[Tensor]]] = ContextVar("real_tokens", default=MappingProxyType({}))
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
    real = {}
    if _active.get():
        if mask.shape[1] == others:  # the text is known by its length
            embeds, mask = functional.pad(embeds, (0, 0, 0, 1)), functional.pad(mask, (0, 1))
        for sequence in (mask, functional.pad(mask, (0, others), value=True)):
            positions = sequence.nonzero()[:, 1].to(embeds.device, non_blocking=True)
            real[sequence.shape[1]] = positions.split([sum(row) for row in sequence.tolist()])
    token = _real.set(real)
    try:
        yield embeds, mask.to(embeds.device, non_blocking=True)
    finally:
        _real.reset(token)


class _ByRow(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = _RULES.get(function)
        return rule(function, args, dict(kwargs or {})) if rule else function(*args, **kwargs or {})


def _real_tokens(batch: Tensor) -> Sequence[Tensor] | None:
    real = _real.get().get(batch.shape[1]) if batch.dim() > 2 else None
    return real if real is not None and len(real) == len(batch) else None


def _rows(batch: Tensor) -> list[Tensor]:
    """Each row as a batch of one, without padding, and with the strides and alignment of a new tensor."""
    if real := _real_tokens(batch):
        return [row.index_select(1, kept).contiguous() for row, kept in zip(batch.split(1), real, strict=True)]
    alignment, shape = 64 if batch.is_cpu else 256, (1, *batch.shape[1:])
    rows = batch.contiguous().view(len(batch), -1).unbind()
    return [(row.clone() if row.data_ptr() % alignment else row).view(shape) for row in rows]


def _map(function: Function, *batches: Tensor) -> Tensor:
    """`function` of each row of the batches, joined and padded as the first is."""
    first = batches[0]
    if not first.numel():
        return function(*batches)
    results = [function(*rows) for rows in zip(*map(_rows, batches), strict=True)]
    if real := _real_tokens(first):
        shape = (1, first.shape[1], *results[0].shape[2:])
        results = [row.new_zeros(shape).index_copy_(1, kept, row) for row, kept in zip(results, real, strict=True)]
    return torch.cat(results) if len(results) > 1 else results[0]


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
        args = tuple(one.to(dtype) if getattr(one, "dtype", None) == torch.float32 else one for one in args)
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
        return _map(function, *torch.broadcast_tensors(*args))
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

    def swapped(tensor: Tensor) -> Tensor:
        """Tokens before heads, which is how models have them in memory."""
        return tensor.transpose(1, -2)

    operands = [swapped(one).expand(size, *[-1] * (dims - 1)) for one in operands]
    if _real_tokens(operands[1]):
        mask = None  # all that it hid is left out
    masks = iter(mask.split(1) if mask is not None and mask.dim() == dims and len(mask) == size else [mask] * size)
    return swapped(_map(lambda *rows: swapped(function(*map(swapped, rows), next(masks), **kwargs)), *operands))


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
    **dict.fromkeys(_spellings("silu", "gelu", "mish", "elu", "softplus", "sigmoid", "tanh", "rsqrt"), _first_argument),
    **dict.fromkeys(_spellings("mul", "__mul__"), _multiplication),
    torch.eye: _no_batch,
}
