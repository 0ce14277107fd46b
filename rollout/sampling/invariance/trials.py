"""Finding the quickest route that gives an operation its by-row bits, and remembering it.

A kernel is chosen by its operands' layout and the process's settings, never by their values. So one trial, on made-up
values in the real layout, holds for every later call that is like it.
"""

import contextlib
import functools
import logging
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from rollout.sampling import checkpointing
from rollout.sampling.invariance import rows
from rollout.sampling.precision import Precision

logger = logging.getLogger(__name__)

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Route = Callable[[Function, Arguments, Keywords], Any]
Example = dict[int | str, Tensor]  # values for some operands, by position or keyword. The others get plain noise

PLAIN = (Tensor, torch.nn.Parameter)
_MOST_VERDICTS = 20_000  # under one set of settings. Each new mix of prompt lengths adds about twenty
_LARGE_ROW = 1 << 25  # elements. A row this large keeps a device busy alone, and a trial would take gigabytes
_MANY = 4096  # values in a result. With fewer, the trial is repeated
_FEWEST = 48  # values compared in all, for each example

_by_settings: dict[str, dict[Hashable, Route]] = {}
_verdicts: ContextVar[dict[Hashable, Route]] = ContextVar("verdicts")


def whole(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    """Call the function on the whole batch. This is the route that changes nothing."""
    return function(*args, **kwargs)


class Rule(ABC):
    """How to make one kind of operation batch-invariant. The operation's first argument is a tensor."""

    any_strides = False  # whether a route's result may lie differently in memory. Later kernels could go by that
    switches: Callable[[], Hashable] | None = None  # reads any settings that a model may change as it runs

    def choose(self, function: Function, args: Arguments, kwargs: Keywords) -> Route:
        """Return the route for all calls with this one's layout."""
        return _quickest(self, function, args, kwargs)

    def lengths(self, args: Arguments) -> tuple[Hashable, ...]:
        """Return where each operand has its samples' tokens, or None for one that is not ragged."""
        return tuple(rows.padding_of(one) or rows.joined_lengths(one) for one in args if isinstance(one, Tensor))

    @abstractmethod
    def by_row(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Run the operation one row at a time. This defines its bits, which stored rollouts need never to change."""

    @abstractmethod
    def quicker(self, function: Function, args: Arguments, kwargs: Keywords) -> Sequence[Route]:
        """Return the routes to try, best first."""

    @abstractmethod
    def examples(self, function: Function, args: Arguments, kwargs: Keywords, draw: "Draw") -> Iterator[Example]:
        """Yield values on which two kernels that can differ at all are nearly sure to."""


class Draw:
    """Seeded values for a trial. They come from a short table, as a weight's worth of new ones is slow to make."""

    def __init__(self, device: torch.device) -> None:
        self._where = device
        self._normal, self._spread = _tables().to(device)
        self._random = random.Random(0)
        self.next_round()

    def next_round(self) -> None:
        self._pairing = self._random.getrandbits(32)

    def noise(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return normal noise in the shape of `like`."""
        if like.is_complex():
            parts = torch.view_as_real(like.resolve_conj())
            return torch.view_as_complex(self.noise(parts).clone())
        return self.tiled(self._normal, like.shape, dtype or like.dtype)

    def tiled(self, values: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor of that shape, filled by repeating `values` from a random start."""
        start, count = self._random.randrange(len(values)), math.prod(shape)
        if start + count > len(values):
            values = values.to(self._where, dtype).repeat((start + count) // len(values) + 1)
        return values[start : start + count].to(self._where, dtype).view(shape)

    def paired(self, like: Tensor, dim: int, sign: int, scale: float = 4.0) -> Tensor:
        """Return values of many sizes, each of which is there again along `dim`, times `sign`.

        Within a round, dimensions of one length have the same pairs. So a sum over them is 0 but for its rounding
        errors, which depend on its order, and which even bf16 then shows.
        """
        shape, length = list(like.shape), like.shape[dim]
        shape[dim] = length // 2
        half = scale * self.tiled(self._spread, shape, like.dtype)
        shape[dim] = length % 2
        order = torch.randperm(length, generator=torch.Generator().manual_seed(self._pairing), device="cpu")
        return torch.cat([half, sign * half, half.new_zeros(shape)], dim).index_select(dim, order.to(half.device))


@contextlib.contextmanager
def under_current_settings() -> Iterator[None]:
    """Look up and store verdicts, within this block, under the process's current precision settings."""
    token = _verdicts.set(_by_settings.setdefault(repr(Precision.current()), {}))
    try:
        yield
    finally:
        _verdicts.reset(token)


def route_for(rule: Rule, function: Function, args: Arguments, kwargs: Keywords) -> Route:
    """Return the route for this call. This runs for a third of a model's operations, so it calls little else."""
    device = args[0].device
    alignment = rows.HOST_ALIGNMENT if args[0].is_cpu else rows.DEVICE_ALIGNMENT
    parts = [function, device, torch.is_grad_enabled(), torch._C._is_any_autocast_enabled() and _autocast_dtype(device)]
    for operand in args:
        if type(operand) in PLAIN:
            parts += (
                operand.shape,
                operand.stride(),
                operand.dtype,
                operand.requires_grad,
                operand.data_ptr() % alignment,
            )
        else:
            parts.append(operand if operand is None else layout(operand))
    if kwargs:
        parts.append(layout(kwargs))
    if rule.switches:
        parts.append(rule.switches())
    key = tuple(parts)
    ragged = rows.ragged.get()
    if ragged is None:
        return _verdicts.get().get(key) or _verdict(key, rule, function, args, kwargs)
    route = ragged.kept.get(key)
    if route is None:
        lengths = rule.lengths(args)
        route = ragged.kept[key] = _verdict((key, lengths) if any(lengths) else key, rule, function, args, kwargs)
    return route


def _verdict(key: Hashable, rule: Rule, function: Function, args: Arguments, kwargs: Keywords) -> Route:
    verdicts = _verdicts.get()
    route = verdicts.get(key)
    if route is None:
        if len(verdicts) >= _MOST_VERDICTS:
            verdicts.clear()
        route = verdicts[key] = rule.choose(function, args, kwargs)
    return route


def layout(value: Any) -> Hashable:
    """Return a key that has all of an argument but its tensors' values."""
    if type(value) in PLAIN:
        return value.shape, value.stride(), value.dtype, value.requires_grad, rows.misalignment(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(layout, value))
    if isinstance(value, dict):
        return tuple(value), *map(layout, value.values())
    if isinstance(value, Tensor):
        return type(value), value.shape
    return value if value.__hash__ else id(value)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _quickest(rule: Rule, function: Function, args: Arguments, kwargs: Keywords) -> Route:
    """Return the first of the rule's quicker routes that passes a trial, or else its definition."""
    tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)]
    can_make_up = all(type(one) in PLAIN and one.numel() for one in tensors)  # a quantised weight cannot be
    if can_make_up and "out" not in kwargs and math.prod(args[0].shape[1:]) < _LARGE_ROW:
        for route in rule.quicker(function, args, kwargs):
            try:
                with checkpointing.unrecorded():
                    if _agrees(route, rule, function, args, kwargs):
                        return route
            except RuntimeError as error:  # this device lacks the route, or has no room to try it
                logger.debug("a trial of %s failed: %s", function.__name__, str(error))
    return rule.by_row


def _agrees(route: Route, rule: Rule, function: Function, args: Arguments, kwargs: Keywords) -> bool:
    """Return whether `route`, with the caller's gradients, has the bits of the definition as an engine runs it."""
    operands: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    fractional = {
        name: operand for name, operand in operands.items() if isinstance(operand, Tensor) and _has_fractions(operand)
    }
    draw = Draw(args[0].device)

    def run(how: Route, values: Example) -> Tensor:
        given = operands | {name: _placed(values[name], operands[name]) for name in values}
        return how(function, tuple(given[place] for place in range(len(args))), {name: given[name] for name in kwargs})

    done, rounds = 0, 1
    while done < rounds:
        for example in rule.examples(function, args, kwargs, draw):
            values = example | {
                name: draw.noise(operand) for name, operand in fractional.items() if name not in example
            }
            with torch.no_grad():
                expected = run(rule.by_row, values)
            if not _same(run(route, values).detach(), expected, rule.any_strides):
                return False
            if expected.numel() < _MANY:
                rounds = max(3, math.ceil(_FEWEST / expected.numel()))
        done += 1
        draw.next_round()
    return True


def _has_fractions(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _placed(values: Tensor, like: Tensor) -> Tensor:
    """Return the values, with `like`'s strides, alignment and need of gradients."""
    offset = rows.misalignment(like) // like.element_size()
    extent = offset + 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    memory = torch.empty(extent, dtype=values.dtype, device=like.device)
    distinct = tuple(slice(None if stride else 1) for stride in like.stride())
    memory.as_strided(like.shape, like.stride(), offset)[distinct] = values[distinct]
    placed = memory.as_strided(like.shape, like.stride(), offset)
    return placed.requires_grad_(like.requires_grad)


def _same(found: Tensor, expected: Tensor, any_strides: bool) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not any_strides and not found.is_contiguous():
        return False
    if padding := rows.padding_of(expected):  # nothing reads what is there
        real = rows.real_tokens(padding).flatten().nonzero()[:, 0].to(found.device)
        found, expected = (one.flatten(0, 1).index_select(0, real) for one in (found, expected))
    return torch.equal(found, expected)


@functools.cache
def _tables() -> Tensor:
    """Normal values, and ones of many sizes. Their number is prime, so that the rows of a tiled tensor differ."""
    with torch.inference_mode(False):
        normal = torch.randn(65_521, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        return torch.stack([normal, normal**3])
