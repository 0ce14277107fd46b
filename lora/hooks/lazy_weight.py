"""What a model gets when it reads an adapted layer's parameter: a stand-in that tells when its values are used.

Most reads are for a dtype or a device. Some move the parameter or write to it, and must never fold the adapters in.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_DESCRIBING = frozenset(
    """dtype device shape ndim layout requires_grad grad grad_fn is_leaf is_cuda is_cpu is_meta is_sparse is_nested
    is_quantized itemsize nbytes size dim numel nelement stride element_size get_device is_contiguous is_floating_point
    is_complex is_pinned __len__ new new_empty new_zeros new_ones new_full new_tensor empty_like zeros_like ones_like
    full_like rand_like randn_like""".split()  # noqa: SIM905
)
_MOVING = frozenset(
    """data detach clone contiguous to cpu cuda pin_memory type type_as float double half bfloat16
    requires_grad_""".split()  # noqa: SIM905
)


class Source(Protocol):
    """One parameter, for as long as it is adapted."""

    def used(self, value: Tensor) -> Tensor:
        """What the model computes with: `value`, or a copy with the adapters in it."""

    def check_write(self) -> None:
        """Raise if values from elsewhere may have the adapters in them."""


class LazyWeight(Tensor):
    plain: Any  # the parameter, or what has been made of it without changing its values
    is_stored: bool  # writing to `plain` writes to the parameter
    source: Source
    adapted: Any = None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = _name_of(function), args[0] if args else None

        def given(values: Callable[[LazyWeight], Tensor]) -> Any:
            positional, named = tree_map_only(LazyWeight, values, (args, kwargs or {}))
            return function(*positional, **named)

        if name in _DESCRIBING:
            return given(_plain)
        if not isinstance(first, LazyWeight):  # a copy into a buffer is a move
            return given(_plain if name in _MOVING or name == "copy_" else _adapted)
        if name in _MOVING and first.is_pure:
            return first._moved(given(_plain))
        if _writes(name) and first.is_stored:
            if not (name in ("copy_", "data=") and isinstance(args[1], LazyWeight) and args[1].is_pure):
                first.source.check_write()
            first.adapted = None
            return first._moved(given(_plain))
        return given(_adapted)

    def __getattr__(self, name: str) -> Any:
        """What libraries keep on a parameter, such as its scales."""
        return getattr(self.plain, name)

    @property
    def is_pure(self) -> bool:
        """Whether `plain` is all that it stands for. A copy whose values have been used may have been written to."""
        return self.is_stored or self.adapted is None

    def _moved(self, result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        is_stored = self.is_stored and (result is self.plain or result.data_ptr() == self.plain.data_ptr())
        return lazily(result, self.source, is_stored)


@torch.compiler.disable
def lazily(value: Any, source: Source, is_stored: bool = True) -> Tensor:
    lazy: Any = Tensor._make_subclass(LazyWeight, torch.empty(0, device="meta"))
    lazy.plain, lazy.source, lazy.is_stored = value, source, is_stored
    lazy._is_param = isinstance(value, nn.Parameter)  # which is what `isinstance` asks of a subclass
    return lazy


def _plain(lazy: LazyWeight) -> Tensor:
    return lazy.plain


def _adapted(lazy: LazyWeight) -> Tensor:
    if lazy.adapted is None:
        lazy.adapted = lazy.source.used(lazy.plain)
    return lazy.adapted


def _name_of(function: Any) -> str:
    """Of a function, a method or a property. Setting a property has "=" after its name."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "") + ("=" if name == "__set__" else "")
    return name


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in ("data=", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
