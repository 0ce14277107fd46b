"""A second model that shares the first one's weights, but for copies that are quicker to compute with.

The active adapters are folded in, and it has no hooks on those layers, so it runs at the base model's speed. Its
results are the first one's only to rounding.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import nn

from lora.hooks import reads
from lora.hooks.hook import LoraHook
from lora.hooks.layer import LayerHook

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a weight's dimensions


class Scratch:
    """`may_keep` is asked with the bytes that would then be held in all. `free` it when the adapters change.

    With `channels_last` it copies every convolution's weight in that order, which their outputs then follow.
    """

    def __init__(self, may_keep: Callable[[int], bool], *, channels_last: bool = False) -> None:
        self.nbytes = 0
        self.copies: dict[nn.Module, nn.Module] = {}  # by their originals
        self._weights: dict[nn.Module, nn.Parameter] = {}  # likewise
        self._may_keep = may_keep
        self._reordered = (nn.Conv2d, nn.Conv3d) if channels_last else ()

    def of(self, module: nn.Module) -> nn.Module:
        """What cannot be folded, does not fit, or is another library's to run, is shared with its hooks as they are."""
        if module in self.copies:
            return self.copies[module]
        if not runs_only_adapters(module):
            return module
        if module._forward_hooks or module._forward_pre_hooks:
            hook = _foldable_hook(module)
            return self._with_own_weight(module, hook) if hook else module
        if isinstance(module, self._reordered):
            return self._with_own_weight(module, None)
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

    def _with_own_weight(self, layer: nn.Module, hook: LayerHook | None) -> nn.Module:
        weight = layer._parameters.get("weight")
        if type(weight) is not nn.Parameter:
            return layer
        if layer not in self._weights:
            if not self._may_keep(self.nbytes + weight.nbytes):
                return layer
            own = hook.merged("weight", weight) if hook else weight.detach()
            if isinstance(layer, self._reordered):
                own = own.to(memory_format=_CHANNELS_LAST[own.dim()])
            self._weights[layer] = nn.Parameter(own, requires_grad=False)
            self.nbytes += weight.nbytes
        parameters = {**dict(layer._parameters.items()), "weight": self._weights[layer]}
        return self.copy(layer, _parameters=parameters, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())


def _foldable_hook(layer: nn.Module) -> LayerHook | None:
    hooks = reads.watchers(layer)
    alone = len(hooks) == len(layer._forward_hooks) + len(layer._forward_pre_hooks) == 1
    return hooks[0] if alone and type(hooks[0]) is LayerHook and not hooks[0].cannot_merge() else None


def runs_only_adapters(module: nn.Module) -> bool:
    """Whether a call of it is its class's `forward` and our hooks, with nothing of anyone else's."""
    if module._compiled_call_impl is not None:
        return False
    forward = vars(module).get("forward")
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        return False
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return all(isinstance(getattr(hook, "__self__", None), LoraHook) for hook in hooks)
