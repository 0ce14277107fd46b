"""Making an adapter take effect where the model reads a layer's weight instead of calling the layer.

While a hook is active, its module's table of parameters is one that knows when it is read. The layer's own call, and
all that is outside a forward pass, get the parameter itself.
"""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lora.errors import AdapterError
from lora.hooks import call_stack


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


def unwatch(hook: Watcher) -> None:
    table = hook.module._parameters
    if isinstance(table, _Parameters):
        table.hooks = tuple(other for other in table.hooks if other is not hook)
        if not table.hooks:
            hook.module.__dict__["_parameters"] = dict(table.items())


class _Parameters(dict[str, Any]):
    hooks: tuple[Watcher, ...] = ()

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        bypassed = []
        for hook in self.hooks:
            if hook.changes(name) and _goes_round(hook.called):
                bypassed.append(hook)
        if not bypassed:
            return value
        if torch.compiler.is_compiling():
            if not any(hook.cannot_merge() for hook in bypassed):
                return _merged(value, name, bypassed)  # the compiler drops this if only its dtype or shape is used
            torch._dynamo.skip_frame()  # only eager code can tell whether its values are
        return _lazily(value, name, bypassed)


def _goes_round(layer: nn.Module) -> bool:
    if torch.compiler.is_compiling():
        return call_stack.traced_code_goes_round()
    return call_stack.goes_round(layer, sys._getframe(2))


def _merged(value: Tensor, name: str, hooks: Sequence[Watcher]) -> Tensor:
    for hook in hooks:
        if why := hook.cannot_merge():
            raise AdapterError(
                f"the model uses the {name} of {hook.path} without calling that layer, and the adapter cannot be "
                f"added to it: {why}. Leave this layer out of the adapter"
            )
        value = hook.merged(name, value)
    return value


_PROPERTIES = ("dtype", "device", "shape", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta")
_METHODS = ("size", "dim", "numel", "stride", "element_size", "is_contiguous", "is_floating_point", "__len__")
_DESCRIBING = {*(getattr(Tensor, name).__get__ for name in _PROPERTIES), *(getattr(Tensor, name) for name in _METHODS)}
_MOVING = {Tensor.data.__get__, Tensor.detach, Tensor.to, Tensor.cpu, Tensor.cuda}  # type: ignore[attr-defined]


class _Lazy(Tensor):
    """Stands for a parameter, and has the adapters added at the first use of its values.

    Most reads are for a dtype or a device. One that moves the parameter and assigns it back must not add them at all.
    """

    source: tuple[Any, str, Sequence[Watcher]]
    merged: Any = None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _DESCRIBING or function in _MOVING or function == Tensor.data.__set__:  # type: ignore[attr-defined]
            first = args[0]
            args, kwargs = tree_map_only(_Lazy, lambda lazy: lazy.source[0], (args, kwargs or {}))
            result = function(*args, **kwargs)
            return _lazily(result, *first.source[1:]) if function in _MOVING and isinstance(first, _Lazy) else result
        args, kwargs = tree_map_only(_Lazy, _Lazy.adapted, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """What libraries keep on a parameter, such as its scales."""
        return getattr(self.source[0], name)

    def adapted(self) -> Tensor:
        if self.merged is None:
            self.merged = _merged(*self.source)
        return self.merged


@torch.compiler.disable
def _lazily(value: Any, name: str, hooks: Sequence[Watcher]) -> Tensor:
    lazy = Tensor._make_subclass(_Lazy, torch.empty(0, device="meta"))
    lazy.source = value, name, hooks
    return lazy
