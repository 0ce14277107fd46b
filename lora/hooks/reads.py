"""Seeing where the model reads an adapted layer's weight instead of calling the layer.

While a hook is active, its module has a `_parameters` table that knows when it is read. The layer's own call gets the
parameter itself, and so does all code outside a forward pass. Any other reader gets a `LazyWeight`, and the hook
decides what that computes with.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lora.errors import AdapterError
from lora.hooks import call_stack

_GETATTR = nn.Module.__getattr__.__code__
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


class Watcher(Protocol):
    """What this module needs of a `LoraHook`."""

    path: str
    module: nn.Module

    def changes(self, name: str) -> bool: ...

    def is_bypassed(self, reader: FrameType) -> bool: ...

    def as_read(self, name: str, value: Tensor) -> Tensor: ...


def watch(hook: Watcher) -> None:
    """Tell the hook of reads of its module's parameters from now on."""
    table = hook.module._parameters
    if not isinstance(table, _Parameters):
        table = hook.module.__dict__["_parameters"] = _Parameters(table)
    table.hooks = (*(other for other in table.hooks if other is not hook), hook)


def watchers(module: nn.Module) -> tuple[Any, ...]:
    """Return the hooks that are watching this module, which are those with an active adapter."""
    return module._parameters.hooks if isinstance(module._parameters, _Parameters) else ()


def unwatch(hook: Watcher) -> None:
    """Undo `watch`. After the last hook, the module has a plain table again."""
    table = hook.module._parameters
    if isinstance(table, _Parameters):
        table.hooks = tuple(other for other in table.hooks if other is not hook)
        if not table.hooks:
            hook.module.__dict__["_parameters"] = dict(table.items())


class _Parameters(dict[str, Any]):
    """A module's `_parameters`, which tells its hooks of reads that go round a call of the module."""

    hooks: tuple[Watcher, ...] = ()
    gave_adapted = False  # the model has been given values with the adapters in them

    @call_stack.only_inlined
    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        hooks = [hook for hook in self.hooks if hook.changes(name)]
        if not torch.compiler.is_dynamo_compiling():  # which has no frames to ask
            reader = sys._getframe(1)
            if reader.f_code is not _GETATTR:  # code that goes to the table itself is managing weights
                return value
            hooks = [hook for hook in hooks if hook.is_bypassed(reader)]
        if not hooks or torch.compiler.is_compiling():
            return _as_read(value, name, hooks)
        return _stand_in(value, _Read(self, name, hooks))

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, LazyWeight) and (value.is_pure or not self.gave_adapted):
            is_parameter = isinstance(value, nn.Parameter)
            value = value.plain
            if is_parameter and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value, value.requires_grad)
        elif self.gave_adapted:
            hooks = [hook for hook in self.hooks if hook.changes(name)]
            if hooks and hooks[0].is_bypassed(sys._getframe()):
                _Read(self, name, hooks).check_write()
        dict.__setitem__(self, name, value)


class _Read(NamedTuple):
    """One read of a parameter from outside its module, with the hooks that it goes round."""

    table: _Parameters
    name: str
    hooks: Sequence[Watcher]

    def used(self, value: Tensor) -> Tensor:
        """Return what the model computes with: `value`, or a copy with the adapters in it."""
        given = _as_read(value, self.name, self.hooks)
        self.table.gave_adapted |= given is not value
        return given

    def check_write(self) -> None:
        """Raise if the values that are being written may have the adapters in them."""
        if self.table.gave_adapted:
            raise AdapterError(
                f"the model computes with the {self.name} of {self.hooks[0].path} without calling that layer, and "
                "then writes to it, which could fold the adapter into it. Leave this layer out of the adapter"
            )


def _as_read(value: Tensor, name: str, hooks: Sequence[Watcher]) -> Tensor:
    for hook in hooks:
        value = hook.as_read(name, value)
    return value


class LazyWeight(Tensor):
    """A stand-in for a parameter, which tells its hooks when its values are used.

    Most reads are for a dtype or a device. Some move the parameter or write to it, and must never fold the adapters in.
    """

    plain: Any  # the parameter, or what has been made of it without changing its values
    is_stored: bool  # writing to `plain` writes to the parameter
    source: _Read
    adapted: Any = None

    @classmethod
    @call_stack.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = _name_of(function), args[0] if args else None

        def call_with(values: Callable[[LazyWeight], Tensor]) -> Any:
            positional, named = tree_map_only(LazyWeight, values, (args, kwargs or {}))
            return function(*positional, **named)

        if name in _DESCRIBING:
            return call_with(_plain)
        if not isinstance(first, LazyWeight):  # a copy into a buffer is a move
            return call_with(_plain if name in _MOVING or name == "copy_" else _adapted)
        if name in _MOVING and first.is_pure:
            return first._moved(call_with(_plain))
        if _writes(name) and first.is_stored:
            if not (name in ("copy_", "data=") and isinstance(args[1], LazyWeight) and args[1].is_pure):
                first.source.check_write()
            first.adapted = None
            return first._moved(call_with(_plain))
        return call_with(_adapted)

    def __getattr__(self, name: str) -> Any:
        """Pass on what libraries keep on a parameter, such as its scales."""
        return getattr(self.plain, name)

    @property
    def is_pure(self) -> bool:
        """Whether `plain` is all that it stands for. A copy whose values have been used may have been written to."""
        return self.is_stored or self.adapted is None

    def _moved(self, result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        is_stored = self.is_stored and (result is self.plain or result.data_ptr() == self.plain.data_ptr())
        return _stand_in(result, self.source, is_stored)


@call_stack.never_compiled
def _stand_in(value: Any, source: _Read, is_stored: bool = True) -> Tensor:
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
    """Return the name of a function, a method or a property. A property's setter has "=" after its name."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "") + ("=" if name == "__set__" else "")
    return name


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in ("data=", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
