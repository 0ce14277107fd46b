"""The operations whose bits can depend on the batch. The rest round each element, or each token, by itself."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollout.sampling.invariance import rows
from rollout.sampling.invariance.attention import Attention
from rollout.sampling.invariance.trials import (
    PLAIN,
    Arguments,
    Draw,
    Example,
    Function,
    Keywords,
    Route,
    Rule,
    whole,
)

_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def _dense(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    return function(rows.aligned(args[0].contiguous()), *args[1:], **kwargs)


class _FirstArgument(Rule):
    """The rule for an operation whose first argument has the batch."""

    def choose(self, function: Function, args: Arguments, kwargs: Keywords) -> Route:
        return super().choose(function, args, kwargs) if args[0].dim() > 1 else whole

    def by_row(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        batch, *rest = args
        if kwargs.get("inplace"):
            return batch.copy_(self.by_row(function, (batch.clone(), *rest), kwargs | {"inplace": False}))
        return rows.each(lambda row: function(row, *rest, **kwargs), batch)

    def quicker(self, function: Function, args: Arguments, kwargs: Keywords) -> Sequence[Route]:
        is_dense = args[0].is_contiguous() and not rows.misalignment(args[0])
        return [whole] if is_dense or kwargs.get("inplace") else [whole, _dense]


class _Convolution(_FirstArgument):
    def __init__(self, inputs_dim: int = 1) -> None:
        self._inputs_dim = inputs_dim  # of the weight

    def by_row(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        return super().by_row(function, _autocast(args), kwargs)

    def quicker(self, function: Function, args: Arguments, kwargs: Keywords) -> Sequence[Route]:
        native = function is torch.conv2d and args[0].is_cpu and args[5:] == ((1, 1), 1)  # no dilation, one group
        routes = list(super().quicker(function, args, kwargs))
        return [*routes, _native] if native else routes

    def examples(self, function: Function, args: Arguments, kwargs: Keywords, draw: Draw) -> Iterator[Example]:
        batch, weight = args[0], args[1] if len(args) > 1 else kwargs["weight"]
        channels = weight.shape[self._inputs_dim]
        yield from _noise_too(args, channels)
        if channels == 1:  # no two channels meet, but a filter's taps do
            values = draw.noise(batch.flatten(2)[..., :1]).expand(-1, -1, batch[0, 0].numel()).reshape(batch.shape)
            yield _cancelling(args, kwargs, draw, values, draw.paired(weight.flatten(2), 2, -1).view(weight.shape))
            return
        grouped = draw.paired(batch.unflatten(1, (-1, channels)), 2, 1).flatten(1, 2)
        yield _cancelling(args, kwargs, draw, grouped, draw.paired(weight, self._inputs_dim, -1))


class _Linear(_Convolution):
    def by_row(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        args = _autocast(args)
        if not kwargs and all(one is None or type(one) in PLAIN for one in args):  # a quantised product has no `out`
            args = args[0], rows.aligned(args[1]), *args[2:]  # a weight may be mapped from a file, or be in a shard
            if rows.can_fill(args[0]):
                return _Product.apply(_row_products, *args)
        return super().by_row(function, args, kwargs)

    def quicker(self, function: Function, args: Arguments, kwargs: Keywords) -> Sequence[Route]:
        return [whole] if kwargs else [whole, _aligned_product, _stacked]

    def examples(self, function: Function, args: Arguments, kwargs: Keywords, draw: Draw) -> Iterator[Example]:
        weight = args[1] if len(args) > 1 else kwargs["weight"]
        yield from _noise_too(args, weight.shape[-1])
        yield _cancelling(args, kwargs, draw, draw.paired(args[0], -1, 1), draw.paired(weight, -1, -1))


def _noise_too(args: Arguments, terms: int) -> list[Example]:
    """Return an example of plain noise where it shows what cancelling cannot: 16-bit rounding, or a fused short sum."""
    return [{}] if terms < 32 or _autocast(args[:1])[0].element_size() < 4 else []


def _native(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    """Convolve with the CPU kernel that torch takes for one small picture. For several it would take oneDNN's."""
    batch, weight, bias, stride, padding = _autocast(args[:5])
    return torch.ops.aten.thnn_conv2d(batch.contiguous(), weight, weight.shape[2:], bias, stride, padding)


def _cancelling(args: Arguments, kwargs: Keywords, draw: Draw, batch: Tensor, weight: Tensor) -> Example:
    """Return a layer's operands, with a bias as small as the rounding errors, so that when it is added shows too."""
    example: Example = {0: batch, 1 if len(args) > 1 else "weight": weight}
    bias = args[2] if len(args) > 2 else kwargs.get("bias")
    if bias is not None:
        example[2 if len(args) > 2 else "bias"] = draw.noise(bias) / 2**12
    return example


def _autocast(args: Arguments) -> Arguments:
    """Cast the operands now, or autocast would copy the weights again for each row."""
    if not torch.is_autocast_enabled(args[0].device.type):
        return args
    dtype = torch.get_autocast_dtype(args[0].device.type)
    return tuple(one.to(dtype) if getattr(one, "dtype", None) in _AUTOCAST else one for one in args)


def _aligned_product(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    return _dense(function, (args[0], rows.aligned(args[1]), *args[2:]), kwargs)


def _stacked(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    """Make each row's product in one batched call. It suits rows of one token, such as the time embedding."""
    args = _autocast(args)
    if args[1].requires_grad:  # autograd would make a gradient of the weight for each row
        return _Product.apply(_stacked_products, *args)
    return _stacked_products(*args)


def _stacked_products(batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    size, *tokens, features = batch.shape
    left, right = batch.reshape(size, -1, features), rows.aligned(weight).T.expand(size, -1, -1)
    return (torch.bmm(left, right) if bias is None else torch.baddbmm(bias, left, right)).view(size, *tokens, -1)


def _row_products(batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    def product(row: Tensor, out: Tensor) -> Tensor:
        functional.linear(_matrix(row), weight, bias, out=_matrix(out))  # type: ignore[call-arg]
        return out

    return rows.fill(product, (*batch.shape[:-1], len(weight)), batch)


def _matrix(row: Tensor) -> Tensor:
    return row if row.dim() == 2 else row.view(-1, row.shape[-1])


class _Product(torch.autograd.Function):
    """A linear layer with an invariant forward pass. The backward pass need not be, and takes the whole batch."""

    @staticmethod
    def forward(context: Any, multiply: Function, batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        to_batch, to_weight = context.needs_input_grad[1:3]
        context.save_for_backward(batch if to_weight else None, weight if to_batch else None)
        return multiply(batch, weight, bias).detach()  # autograd lets nobody write to a view that was made in here

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, weight = context.saved_tensors
        flat = gradient.flatten(0, -2)
        return (
            None,
            None if weight is None else gradient @ weight,
            None if batch is None else flat.T @ batch.flatten(0, -2),
            flat.sum(0) if any(context.needs_input_grad[3:]) else None,
        )


class _MatrixProduct(Rule):
    """The rule for matrix products. Operands with the most dimensions have the batch; a plain matrix is a weight."""

    def choose(self, function: Function, args: Arguments, kwargs: Keywords) -> Route:
        return super().choose(function, args, kwargs) if _most_dims(args) > 2 else whole

    def by_row(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        most = _most_dims(args)
        places = [place for place, operand in enumerate(args) if isinstance(operand, Tensor) and operand.dim() == most]
        size = max(len(args[place]) for place in places)

        def product(*batched: Tensor) -> Tensor:
            replaced = dict(zip(places, batched, strict=True))
            return function(*(replaced.get(place, operand) for place, operand in enumerate(args)), **kwargs)

        return rows.each(product, *(args[place].expand(size, *args[place].shape[1:]) for place in places))

    def quicker(self, function: Function, args: Arguments, kwargs: Keywords) -> Sequence[Route]:
        return [whole] if len(args) > 1 and all(one.is_floating_point() for one in args[-2:]) else []

    def examples(self, function: Function, args: Arguments, kwargs: Keywords, draw: Draw) -> Iterator[Example]:
        yield {}
        *added, left, right = args
        example: Example = {at: draw.noise(one) / 2**12 for at, one in enumerate(added)}
        summed = max(right.dim() - 2, 0)
        yield example | {len(added): draw.paired(left, -1, 1), len(added) + 1: draw.paired(right, summed, -1)}


def _most_dims(args: Arguments) -> int:
    return max(one.dim() for one in args if isinstance(one, Tensor))


class _Norm(_FirstArgument):
    """The rule for norms. Squares cannot cancel, and 16 bits hide their order, so it is tried in float32 too."""

    def examples(self, function: Function, args: Arguments, kwargs: Keywords, draw: Draw) -> Iterator[Example]:
        yield {}
        operands: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        floats = {name: one for name, one in operands.items() if isinstance(one, Tensor) and one.is_floating_point()}
        for _ in range(4):  # many values may hang on a few sums
            yield {name: draw.noise(one, torch.float32) for name, one in floats.items()}


class _Reduction(_Norm):
    """The rule for a reduction whose `dim` is the argument at `position`."""

    def __init__(self, position: int) -> None:
        self._position = position

    def choose(self, function: Function, args: Arguments, kwargs: Keywords) -> Route:
        dims = self._dims(args, kwargs)
        count = args[0].dim()
        within_rows = count > 1 and dims and all(type(dim) is int and dim % count for dim in dims)
        return super().choose(function, args, kwargs) if within_rows else whole

    def _dims(self, args: Arguments, kwargs: Keywords) -> Sequence[Any]:
        dim = args[self._position] if len(args) > self._position else kwargs.get("dim")
        return dim if isinstance(dim, list | tuple) else [dim]


class _Sum(_Reduction):
    def examples(self, function: Function, args: Arguments, kwargs: Keywords, draw: Draw) -> Iterator[Example]:
        yield {}
        if args[0].is_floating_point():
            longest = max(self._dims(args, kwargs), key=args[0].size)
            yield {0: draw.paired(args[0], longest, -1)}


class _Pointwise(_FirstArgument):
    """The rule for functions that, on a CPU, round a vector's tail differently from its body.

    Sines, exponentials and logarithms do not, and need no rule.
    """

    def by_row(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        if function is functional.gelu and len(args) == 1 and rows.can_fill(args[0]) and not args[0].requires_grad:
            return rows.fill(functools.partial(function, **kwargs), args[0].shape, args[0])
        return super().by_row(function, args, kwargs)

    def quicker(self, function: Function, args: Arguments, kwargs: Keywords) -> Sequence[Route]:
        if not args[0].is_floating_point():
            return []
        return [whole] if kwargs.get("inplace") else [*super().quicker(function, args, kwargs), _apart]

    def examples(self, function: Function, args: Arguments, kwargs: Keywords, draw: Draw) -> Iterator[Example]:
        batch = args[0]
        yield {0: draw.noise(batch).abs()}
        telling = _telling(function, args[1:], tuple(kwargs.items()), batch.dtype, batch.device)
        if len(telling):
            yield {0: draw.tiled(telling, batch.shape, batch.dtype)}


def _apart(function: Function, args: Arguments, kwargs: Keywords) -> Tensor:
    """Call the function with a gap after each row, so that its kernel starts afresh on each."""
    spaced = functional.pad(args[0].flatten(1), (0, 1))[:, :-1]
    return function(spaced, *args[1:], **kwargs).reshape(args[0].shape)


@functools.cache
def _telling(
    function: Function, args: Arguments, keywords: Arguments, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return, on the host, values that the function rounds differently in a long row and in a short one."""
    if dtype.itemsize == 2:  # all that there are
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cpu").view(dtype)
    else:
        values = 3 * torch.randn(2**16, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
    long = function(values.to(device, copy=True), *args, **dict(keywords))
    short = _apart(function, (values.to(device).view(-1, 2), *args), dict(keywords)).flatten()
    return values[((long != short) & long.isfinite() & short.isfinite()).cpu()]


class _Multiplication(Rule):
    """The rule for complex products, as in rotary embeddings, which are fused in a vector's tail but not its body."""

    def choose(self, function: Function, args: Arguments, kwargs: Keywords) -> Route:
        is_complex = len(args) == 2 and all(isinstance(one, Tensor) and one.is_complex() for one in args)
        return super().choose(function, args, kwargs) if is_complex and args[0].dim() > 1 else whole

    def by_row(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
        left, right = (one[(None,) * (len(shape) - one.dim())] for one in args)
        left, right = left.expand(shape), right.expand(*shape[:2], *right.shape[2:])
        if rows.can_fill(left) and left.dtype == right.dtype and not (left.requires_grad or right.requires_grad):
            return rows.fill(torch.mul, shape, left, right)
        return rows.each(torch.mul, left, right)

    def quicker(self, function: Function, args: Arguments, kwargs: Keywords) -> Sequence[Route]:
        return [whole]

    def examples(self, function: Function, args: Arguments, kwargs: Keywords, draw: Draw) -> Iterator[Example]:
        """Yield operands for which one part of each element is ab − ab, which is 0 unless it is fused."""
        yield {}
        for right in (complex(0.7, 0.3), complex(0.3, -0.7)):
            yield {0: torch.full_like(args[0], complex(0.3, 0.7)), 1: torch.full_like(args[1], right)}


def _spellings(*names: str) -> list[Function]:
    """Return the functions of these names in `torch`, `Tensor` and `functional`."""
    return [getattr(owner, name) for name in names for owner in (torch, Tensor, functional) if hasattr(owner, name)]


MULTIPLICATIONS = frozenset(_spellings("mul", "__mul__"))
RULES: dict[Function, Rule] = {
    functional.linear: _Linear(),
    **dict.fromkeys(_spellings("conv1d", "conv2d", "conv3d"), _Convolution()),
    **dict.fromkeys(_spellings("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _Convolution(0)),
    **dict.fromkeys(_spellings("matmul", "__matmul__", "bmm", "baddbmm"), _MatrixProduct()),
    functional.scaled_dot_product_attention: Attention(),
    **dict.fromkeys(_spellings("group_norm", "rms_norm", "avg_pool2d"), _Norm()),
    **dict.fromkeys(_spellings("mean", "sum"), _Sum(1)),
    **dict.fromkeys(_spellings("std", "var", "softmax", "log_softmax"), _Reduction(1)),
    **dict.fromkeys((*_spellings("norm", "normalize"), torch.linalg.vector_norm), _Reduction(2)),
    **dict.fromkeys(_spellings("silu", "gelu", "mish", "elu", "softplus", "sigmoid", "tanh", "rsqrt"), _Pointwise()),
    **dict.fromkeys(MULTIPLICATIONS, _Multiplication()),
}
