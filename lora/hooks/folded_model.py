"""A second model that shares the first one's weights, but for copies with the active adapters folded in.

It adds nothing to those layers' outputs, so it runs at the base model's speed. Its results are the first one's only to
rounding.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from lora.casts import Casts
from lora.hooks import reads
from lora.hooks.hook import LoraHook
from lora.hooks.hook_set import PassCheck
from lora.hooks.layer import LayerHook


class FoldedModel:
    """The second model's modules, made on demand. Call `free` when the adapters change.

    Before each weight is folded, `may_keep` is asked with the bytes that would then be held in all.
    """

    def __init__(self, may_keep: Callable[[int], bool]) -> None:
        self.nbytes = 0
        self.copies: dict[nn.Module, nn.Module] = {}  # by their originals
        self._weights: dict[nn.Module, nn.Parameter] = {}  # likewise
        self._may_keep = may_keep

    def of(self, module: nn.Module) -> nn.Module:
        """Return the second model's version of `module`.

        That is `module` itself, with its hooks, if it cannot be folded, does not fit, or is another library's to run.
        """
        if module in self.copies:
            return self.copies[module]
        if not runs_only_adapters(module):
            return module
        if any(isinstance(owner, LoraHook) for owner in _interceptors(module)):
            return self._folded(module)
        if not module._modules:
            return module
        children = {name: None if child is None else self.of(child) for name, child in module._modules.items()}
        return self.copy(module, _modules=children)

    def copy(self, module: nn.Module, **tables: object) -> nn.Module:
        """Make a shallow copy of `module`, with these attributes replaced."""
        copy = self.copies[module] = object.__new__(type(module))
        vars(copy).update(vars(module), **tables)
        vars(copy).pop("forward", None)
        return copy

    def free(self) -> None:
        """Drop the copies and their folded weights."""
        self.forget_modules()
        self._weights, self.nbytes = {}, 0

    def forget_modules(self) -> None:
        """Drop the copies but keep the folded weights, so that `of` sees what has been done to the originals since."""
        for copy in self.copies.values():  # compiled code may be slow to let go of them
            vars(copy).update(_parameters={}, _buffers={}, _modules={})
        self.copies = {}

    def _folded(self, layer: nn.Module) -> nn.Module:
        hooks = reads.watchers(layer)
        weight = layer._parameters.get("weight")
        alone = len(hooks) == len(_interceptors(layer)) == 1
        if not alone or type(hooks[0]) is not LayerHook or type(weight) is not nn.Parameter:
            return layer
        if hooks[0].is_never_called or hooks[0].cannot_merge():
            return layer
        if layer not in self._weights:
            if not self._may_keep(self.nbytes + weight.nbytes):
                return layer
            self._weights[layer] = nn.Parameter(hooks[0].merged("weight", weight), requires_grad=False)
            self.nbytes += weight.nbytes
        parameters = {**dict(layer._parameters.items()), "weight": self._weights[layer]}
        visible = self.copy(layer, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
        visible.forward = _FoldedCall(hooks[0], self.copy(visible, _parameters=parameters)).forward
        return visible


class _FoldedCall:
    """A call of a layer on its folded weight, which only that call may see.

    A model that also reads the weight must get the base one, as under PEFT, or it would have the adapter twice.
    """

    def __init__(self, hook: LayerHook, folded: nn.Module) -> None:
        self._hook = hook
        self._folded = folded

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._hook.was_called = True
        return self._folded.forward(*args, **kwargs)


def runs_only_adapters(module: nn.Module) -> bool:
    """Return whether a call of the module runs only its class's `forward` and our hooks."""
    if module._compiled_call_impl is not None or _global_forward_hooks or _global_forward_pre_hooks:
        return False
    return all(isinstance(owner, LoraHook | PassCheck | Casts | _FoldedCall) for owner in _interceptors(module))


def _interceptors(module: nn.Module) -> list[object]:
    """Return the owner of each of its hooks, and of a `forward` that is not its class's."""
    functions = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    forward = vars(module).get("forward")
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        functions.append(forward)
    return [getattr(function, "__self__", None) for function in functions]
