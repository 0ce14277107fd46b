"""A second model that shares the first one's weights, but for copies with the active adapters folded in.

It has no hooks on those layers, so it runs at the base model's speed. Its results are the first one's only to rounding.
"""

from collections import OrderedDict
from collections.abc import Callable

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from lora.hooks import reads
from lora.hooks.hook import LoraHook
from lora.hooks.layer import LayerHook
from lora.hooks.passes import PassCheck


class Scratch:
    """`may_keep` is asked with the bytes that would then be held in all. `free` it when the adapters change."""

    def __init__(self, may_keep: Callable[[int], bool]) -> None:
        self.nbytes = 0
        self.copies: dict[nn.Module, nn.Module] = {}  # by their originals
        self._weights: dict[nn.Module, nn.Parameter] = {}  # likewise
        self._may_keep = may_keep

    def of(self, module: nn.Module) -> nn.Module:
        """What cannot be folded, does not fit, or is another library's to run, is shared with its hooks as they are."""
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
        """A shallow one, with these attributes replaced."""
        copy = self.copies[module] = object.__new__(type(module))
        vars(copy).update(vars(module), **tables)
        vars(copy).pop("forward", None)
        return copy

    def free(self) -> None:
        self.forget_modules()
        self._weights, self.nbytes = {}, 0

    def forget_modules(self) -> None:
        """So that `of` sees what has been done to the originals since. Compiled code may be slow to let go of them."""
        for copy in self.copies.values():
            vars(copy).update(_parameters={}, _buffers={}, _modules={})
        self.copies = {}

    def _folded(self, layer: nn.Module) -> nn.Module:
        hooks = reads.watchers(layer)
        weight = layer._parameters.get("weight")
        alone = len(hooks) == len(_interceptors(layer)) == 1
        if not alone or type(hooks[0]) is not LayerHook or hooks[0].cannot_merge() or type(weight) is not nn.Parameter:
            return layer
        if layer not in self._weights:
            if not self._may_keep(self.nbytes + weight.nbytes):
                return layer
            self._weights[layer] = nn.Parameter(hooks[0].merged("weight", weight), requires_grad=False)
            self.nbytes += weight.nbytes
        parameters = {**dict(layer._parameters.items()), "weight": self._weights[layer]}
        return self.copy(layer, _parameters=parameters, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())


def runs_only_adapters(module: nn.Module) -> bool:
    """Whether a call of it is its class's `forward` and our hooks, with nothing of anyone else's."""
    if module._compiled_call_impl is not None or _global_forward_hooks or _global_forward_pre_hooks:
        return False
    return all(isinstance(owner, LoraHook | PassCheck) for owner in _interceptors(module))


def _interceptors(module: nn.Module) -> list[object]:
    """The owner of each of its hooks, and of a `forward` that is not its class's."""
    functions = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    forward = vars(module).get("forward")
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        functions.append(forward)
    return [getattr(function, "__self__", None) for function in functions]
