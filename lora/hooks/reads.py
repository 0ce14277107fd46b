"""Making an adapter take effect where the model reads a layer's weight instead of calling the layer.

While a hook is active, its module's table of parameters is one that knows when it is read. The layer's own call, and
all that is outside a forward pass, get the parameter itself.
"""

import sys
from collections.abc import Sequence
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
    called: nn.Module

    def changes(self, name: str) -> bool: ...

    def cannot_merge(self) -> str | None: ...

    def merged(self, name: str, value: Tensor) -> Tensor: ...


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
        bypassed = []
        for hook in self.hooks:
            if hook.changes(name) and _goes_round(hook.called):
                bypassed.append(hook)
        if not bypassed:
            return value
        if torch.compiler.is_compiling() and not any(hook.cannot_merge() for hook in bypassed):
            return _merged(value, name, bypassed)  # the compiler drops this if only its dtype or shape is used
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.skip_frame()  # only eager code can tell whether its values are
        return lazily(value, _Read(self, name, bypassed))

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, LazyWeight) and value.is_pure:
            is_parameter, value = isinstance(value, nn.Parameter), value.plain
            if is_parameter and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value, value.requires_grad)
        elif self.lent:
            hooks = [hook for hook in self.hooks if hook.changes(name)]
            if hooks and call_stack.goes_round(hooks[0].called, sys._getframe()):
                _Read(self, name, hooks).check_write()
        dict.__setitem__(self, name, value)


class _Read(NamedTuple):
    table: _Parameters
    name: str
    hooks: Sequence[Watcher]

    def merged(self, value: Tensor) -> Tensor:
        self.table.lent = True
        return _merged(value, self.name, self.hooks)

    def check_write(self) -> None:
        if self.table.lent:
            raise AdapterError(
                f"the model computes with the {self.name} of {self.hooks[0].path} without calling that layer, and "
                "then writes to it, which could fold the adapter into it. Leave this layer out of the adapter"
            )


def _goes_round(layer: nn.Module) -> bool:
    if torch.compiler.is_dynamo_compiling():
        found = call_stack.traced_code_goes_round()
        if found is None:
            torch._dynamo.skip_frame()
        return bool(found)
    reader = sys._getframe(2)  # code that goes to the table itself is managing weights
    return reader.f_code is _GETATTR and call_stack.goes_round(layer, reader)


def _merged(value: Tensor, name: str, hooks: Sequence[Watcher]) -> Tensor:
    for hook in hooks:
        if why := hook.cannot_merge():
            raise AdapterError(
                f"the model uses the {name} of {hook.path} without calling that layer, and the adapter cannot be "
                f"added to it: {why}. Leave this layer out of the adapter"
            )
        value = hook.merged(name, value)
    return value
