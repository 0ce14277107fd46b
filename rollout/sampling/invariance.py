"""A sample's bits, whatever its batch.

Kernels choose their blocking, their threads and their vector tails by the size of the whole tensor. Inside `by_row`,
each operation that does so runs on one row at a time, laid out as if it were alone, within the one forward pass. The
rest round each element by itself, or work a token at a time, and run on the whole batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rollout.sampling import rows

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_active = ContextVar("by_row", default=False)
_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = (Tensor, torch.nn.Parameter, type(None))  # the product of a quantised weight has no `out`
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
    with contextlib.ExitStack() as stack:
        if mask is not None and _active.get():
            if mask.shape[1] == others:  # the text is known by its length
                embeds, mask = functional.pad(embeds, (0, 0, 0, 1)), functional.pad(mask, (0, 1))
            stack.enter_context(rows.leaving_out_padding(mask, others))
        yield embeds, None if mask is None else mask.to(embeds.device, non_blocking=True)


@contextlib.contextmanager
def listed_text(texts: list[Tensor], others: int, multiple: int) -> Iterator[list[Tensor]]:
    """For a model that takes a list of texts, [tokens, features], and lays out the batch itself.

    It fills each text, and each sample's `others` tokens, up to a `multiple`. It embeds either kind with the samples
    joined in one matrix, and pads the texts at the end, both alone and after the others.

    This gives the texts to call with. Tensors are known by their lengths, so by row a spare text is added where the two
    kinds' would be confused. Call with any sample for it, and drop its output.
    """
    if not _active.get():
        yield texts
        return
    others += -others % multiple
    own = [len(text) + -len(text) % multiple for text in texts]
    lengths, spare = own, 0
    while min(lengths) < max(lengths) and (max(lengths) == others or sum(lengths) == others * len(lengths)):
        spare += multiple
        lengths = [*own, spare]
    joint = [others + length for length in lengths]
    with rows.of_lengths(padded=[lengths, joint], joined=[lengths, [others] * len(lengths)]):
        yield [*texts, texts[0].new_zeros(spare, texts[0].shape[1])] if spare else texts


class _ByRow(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = _RULES.get(function)
        return rule(function, args, dict(kwargs or {})) if rule else function(*args, **kwargs or {})


class _Linear(torch.autograd.Function):
    """Only the forward pass has to be invariant, so the backward one takes the whole batch."""

    @staticmethod
    def forward(context: Any, batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        to_batch, to_weight = context.needs_input_grad[:2]
        context.save_for_backward(batch if to_weight else None, weight if to_batch else None)

        def product(row: Tensor, out: Tensor) -> Tensor:
            functional.linear(_matrix(row), weight, bias, out=_matrix(out))  # type: ignore[call-arg]
            return out

        return rows.fill(product, (*batch.shape[:-1], len(weight)), batch)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, weight = context.saved_tensors
        flat = gradient.flatten(0, -2)
        return (
            None if weight is None else gradient @ weight,
            None if batch is None else flat.T @ batch.flatten(0, -2),
            flat.sum(0) if any(context.needs_input_grad[2:]) else None,
        )


def _matrix(row: Tensor) -> Tensor:
    return row if row.dim() == 2 else row.view(-1, row.shape[-1])


def _first_argument(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    batch, *rest = args or (kwargs.pop("input"),)
    if batch.dim() < 2:
        return function(batch, *rest, **kwargs)
    if kwargs.pop("inplace", False):
        return batch.copy_(rows.each(lambda row: function(row, *rest, **kwargs), batch.clone()))
    return rows.each(lambda row: function(row, *rest, **kwargs), batch)


def _layer(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    if args and hasattr(args[0], _NO_BATCH):
        return _no_batch(function, args, kwargs)
    if args and torch.is_autocast_enabled(args[0].device.type):  # which would copy the weights again for each row
        dtype = torch.get_autocast_dtype(args[0].device.type)
        args = tuple(one.to(dtype) if getattr(one, "dtype", None) in _AUTOCAST else one for one in args)
    plain = all(type(one) in _PLAIN for one in args)
    if function is functional.linear and plain and not kwargs:
        args = args[0], rows.aligned(args[1]), *args[2:]  # a weight may be mapped from a file, or be part of a shard
        if rows.can_fill(args[0]):
            return _Linear.apply(*args)
    return _first_argument(function, args, kwargs)


def _gelu(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    if len(args) == 1 and rows.can_fill(args[0]) and not args[0].requires_grad:
        return rows.fill(functools.partial(function, **kwargs), args[0].shape, args[0])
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
    if len(args) != 2 or not all(isinstance(one, Tensor) and one.is_complex() for one in args) or args[0].dim() < 2:
        return function(*args, **kwargs)
    shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
    left, right = (one[(None,) * (len(shape) - one.dim())] for one in args)
    left, right = left.expand(shape), right.expand(*shape[:2], *right.shape[2:])
    if rows.can_fill(left) and left.dtype == right.dtype and not (left.requires_grad or right.requires_grad):
        return rows.fill(torch.mul, shape, left, right)
    return rows.each(torch.mul, left, right)


def _matrix_product(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    """Operands with the most dimensions have the batch; a plain matrix is a weight."""
    most = max((one.dim() for one in args if isinstance(one, Tensor)), default=0)
    if most < 3:
        return function(*args, **kwargs)
    places = [at for at, one in enumerate(args) if isinstance(one, Tensor) and one.dim() == most]
    size = max(len(args[at]) for at in places)

    def product(*batched: Tensor) -> Tensor:
        own = dict(zip(places, batched, strict=True))
        return function(*(own.get(at, one) for at, one in enumerate(args)), **kwargs)

    return rows.each(product, *(args[at].expand(size, *args[at].shape[1:]) for at in places))


def _attention(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    kwargs |= dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False))
    operands = [kwargs.pop(name) for name in ("query", "key", "value")]
    mask, size, dims = kwargs.pop("attn_mask", None), len(operands[0]), operands[0].dim()
    tokens_first = [_swapped(one).expand(size, *[-1] * (dims - 1)) for one in operands]
    if rows.padding_of(tokens_first[1]):
        mask = None  # all that it hid is left out
    masks = iter(mask.split(1) if mask is not None and mask.dim() == dims and len(mask) == size else [mask] * size)
    return _swapped(
        rows.each(lambda *own: _swapped(function(*own, next(masks), **kwargs)), *tokens_first, by=_head_rows)
    )


def _head_rows(tokens_first: Tensor) -> list[Tensor]:
    """Rows as attention takes them, with heads and tokens in whichever order the model has them in memory."""
    if _swapped(tokens_first).is_contiguous() and not rows.padding_of(tokens_first):
        return rows.split_whole(_swapped(tokens_first))
    return [_swapped(row) for row in rows.split(tokens_first)]


def _swapped(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, -2)


def _spellings(*names: str) -> list[Function]:
    return [getattr(owner, name) for name in names for owner in (torch, Tensor, functional) if hasattr(owner, name)]


_RULES: dict[Function, Function] = {
    **dict.fromkeys(_spellings("linear", "conv1d", "conv2d", "conv3d"), _layer),
    **dict.fromkeys(_spellings("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _layer),
    **dict.fromkeys(_spellings("matmul", "__matmul__", "bmm", "baddbmm"), _matrix_product),
    functional.scaled_dot_product_attention: _attention,
    **dict.fromkeys(_spellings("group_norm", "rms_norm", "avg_pool2d"), _first_argument),
    **dict.fromkeys(_spellings("mean", "sum", "std", "var", "softmax", "log_softmax"), _reduction(1)),
    **dict.fromkeys((*_spellings("norm", "normalize"), torch.linalg.vector_norm), _reduction(2)),
    # On a CPU these round a vector's tail in another way than its body. Sines, exponentials and logarithms do not.
    **dict.fromkeys(_spellings("silu", "mish", "elu", "softplus", "sigmoid", "tanh", "rsqrt"), _first_argument),
    functional.gelu: _gelu,
    **dict.fromkeys(_spellings("mul", "__mul__"), _multiplication),
    torch.eye: _no_batch,
}
