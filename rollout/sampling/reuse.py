"""Computing once, for all of a batch's steps, whatever depends on its conditioning alone.

The conditioning is constant, and so is what a plain layer makes of a constant. A constant is known by its identity and
its count of writes, so no value is read from the device, and no model needs a table. Later steps get the very tensor
that the first one computed, which is why replay stays exact.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from lora.scratch import runs_only_adapters

_PLAIN = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.SiLU)
# diffusers' layers, by name. The rotary ones make their tables from their input's shape.
_PLAIN_NAMES = frozenset({"RMSNorm", "FP32SiLU"})
_ROTARY_NAMES = frozenset({"WanRotaryPosEmbed", "HunyuanVideo15RotaryPosEmbed"})

_current: ContextVar["Reuse | None"] = ContextVar("reuse", default=None)


class Reuse:
    """`may_keep` is asked with the bytes that would then be kept in all."""

    def __init__(
        self, models: Iterable[nn.Module], constants: Iterable[Tensor], may_keep: Callable[[int], bool]
    ) -> None:
        self._may_keep = may_keep
        self._layers = {one: None for model in models for one in model.modules() if _is_reusable(one)}
        self._constants: dict[int, tuple[Tensor, int]] = {}  # by id, with its count of writes
        self._kept: dict[Hashable, Any] = {}
        self._nbytes = 0
        self._note(constant for constant in constants if not constant.is_inference())

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """A layer that has once had anything but a constant is left alone from then on."""
        layers, token = list(self._layers), _current.set(self)
        try:
            for layer in layers:
                layer.__dict__["_call_impl"] = functools.partial(self._call, layer)  # outside its hooks
            yield
        finally:
            for layer in layers:
                layer.__dict__.pop("_call_impl", None)
            _current.reset(token)

    def remembered(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key in self._kept and all(map(self.name_of, _tensors(self._kept[key]))):
            return self._kept[key]
        result = compute()
        if key in self._kept:  # the model writes to it
            return result
        nbytes = self._nbytes + sum(tensor.nbytes for tensor in _tensors(result))
        if self._may_keep(nbytes):
            self._kept[key], self._nbytes = result, nbytes
            self._note(_tensors(result))
        return result

    def name_of(self, tensor: object) -> Hashable | None:
        """What tells one constant, or a view of one, from another. None for anything else."""
        if type(tensor) is not Tensor:
            return None
        whole = _whole(tensor)
        known = self._constants.get(id(whole))
        if known is None or known[1] != whole._version:
            return None
        return id(whole), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    def _call(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        compute = functools.partial(type(layer)._call_impl, layer, *args, **kwargs)
        name = None
        if len(args) == 1 and not kwargs:
            name = args[0].shape if type(layer).__name__ in _ROTARY_NAMES else self.name_of(args[0])
        if name is None or not runs_only_adapters(layer):
            self._layers.pop(layer, None)
            return compute()
        return self.remembered((layer, name), compute)

    def _note(self, tensors: Iterable[Tensor]) -> None:
        for whole in map(_whole, tensors):
            self._constants.setdefault(id(whole), (whole, whole._version))


def joined(first: Tensor, second: Tensor) -> Tensor:
    """`torch.cat`, whose result is a constant if both are."""
    reuse = _current.get()
    if reuse and all(names := (reuse.name_of(first), reuse.name_of(second))):
        return reuse.remembered(names, lambda: torch.cat([first, second]))
    return torch.cat([first, second])


def _is_reusable(layer: nn.Module) -> bool:
    """A subclass of the user's own might count its calls, or draw noise."""
    kind = type(layer)
    if kind.__module__.startswith("diffusers."):
        return isinstance(layer, _PLAIN) or kind.__name__ in _PLAIN_NAMES or kind.__name__ in _ROTARY_NAMES
    return kind in _PLAIN


def _whole(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _tensors(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
