"""Refusing a forward pass that used an adapted layer's weight and never called the layer.

A read gives the base weight, as under PEFT, because the layer may yet be called. Only the end of the pass can tell that
the adapter had no effect.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lora.errors import AdapterError, listing
from lora.hooks import call_stack
from lora.hooks.layer import LayerHook


class PassCheck:
    """For one component. A pass is a call of it, or a call of one of its parts alone, such as a VAE's decoder."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._hooks: Sequence[LayerHook] = ()
        self._handles: dict[nn.Module, list[RemovableHandle]] = {}

    def watch(self, hooks: Sequence[LayerHook]) -> None:
        """Check these layers from now on. With none, nothing of ours is left on the component."""
        self._hooks = hooks
        layers = {hook.called for hook in hooks}
        parts = [part for part in self._root.children() if part not in layers and not layers.isdisjoint(part.modules())]
        entries = {self._root, *parts} if hooks else set()
        for module in self._handles.keys() - entries:
            for handle in self._handles.pop(module):
                handle.remove()
        for module in entries - self._handles.keys():
            is_root = module is self._root
            self._handles[module] = [
                module.register_forward_pre_hook(self._before if is_root else self._before_part),
                module.register_forward_hook(self._after if is_root else self._after_part),
            ]

    def _is_alone(self) -> bool:
        return not torch.compiler.is_compiling() and not call_stack.is_under(self._root, sys._getframe())

    def _before_part(self, *_: Any) -> None:
        if self._is_alone():
            self._before()

    def _after_part(self, *_: Any) -> None:
        if self._is_alone():
            self._after()

    def _before(self, *_: Any) -> None:
        for hook in self._hooks:
            hook.was_read = hook.was_called = False

    def _after(self, *_: Any) -> None:
        bypassed = [hook.path for hook in self._hooks if hook.was_read and not hook.was_called and hook.has_effect()]
        if bypassed:
            raise AdapterError(
                "the model uses the weights of these layers without calling them, so their adapter would have no "
                f"effect. Leave them out of the adapter, or merge it into the model:{listing(bypassed)}"
            )
