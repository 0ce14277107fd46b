"""Seeing where the model reads an adapted layer's weight instead of calling the layer.

While a hook is active, its module's table of parameters is one that knows when it is read, and the hook says what the
reader gets. The layer's own call, and all that is outside a forward pass, get the parameter itself.
"""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lora.errors import AdapterError
from lora.hooks import call_stack
from lora.hooks.lazy_weight import LazyWeight, lazily

_GETATTR = nn.Module.__getattr__.__code__


class Watcher(Protocol):
    path: str
    module: nn.Module

    def changes(self, name: str) -> bool: ...

    def is_bypassed(self, reader: FrameType) -> bool: ...

    def as_read(self, name: str, value: Tensor) -> Tensor: ...


def watch(hook: Watcher) -> None:
    table = hook.module._parameters
    if not isinstance(table, _Parameters):
        table = hook.module.__dict__["_parameters"] = _Parameters(table)
    table.hooks = (*(other for other in table.hooks if other is not hook), hook)


def watchers(module: nn.Module) -> tuple[Any, ...]:
    return module._parameters.hooks if isinstance(module._parameters, _Parameters) else ()


def unwatch(hook: Watcher) -> None:
    table = hook.module._parameters
    if isinstance(table, _Parameters):
        table.hooks = tuple(other for other in table.hooks if other is not hook)
        if not table.hooks:
            hook.module.__dict__["_parameters"] = dict(table.items())


class _Parameters(dict[str, Any]):
    hooks: tuple[Watcher, ...] = ()
    lent = False  # the model has been given values with the adapters in them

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
        return lazily(value, _Read(self, name, hooks))

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, LazyWeight) and (value.is_pure or not self.lent):
            is_parameter, value = isinstance(value, nn.Parameter), value.plain
            if is_parameter and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value, value.requires_grad)
        elif self.lent:
            hooks = [hook for hook in self.hooks if hook.changes(name)]
            if hooks and hooks[0].is_bypassed(sys._getframe()):
                _Read(self, name, hooks).check_write()
        dict.__setitem__(self, name, value)


class _Read(NamedTuple):
    table: _Parameters
    name: str
    hooks: Sequence[Watcher]

    def used(self, value: Tensor) -> Tensor:
        given = _as_read(value, self.name, self.hooks)
        self.table.lent |= given is not value
        return given

    def check_write(self) -> None:
        if self.table.lent:
            raise AdapterError(
                f"the model computes with the {self.name} of {self.hooks[0].path} without calling that layer, and "
                "then writes to it, which could fold the adapter into it. Leave this layer out of the adapter"
            )


def _as_read(value: Tensor, name: str, hooks: Sequence[Watcher]) -> Tensor:
    for hook in hooks:
        value = hook.as_read(name, value)
    return value
