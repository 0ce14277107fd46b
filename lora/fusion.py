"""Noticing `fuse_qkv_projections()` on a model that already has adapters, at no cost to a forward pass."""

import functools
import weakref
from collections.abc import Callable

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from lora.packing import DIFFUSERS

_FUSED_NAMES = {packing.fused for packing in DIFFUSERS}
_listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()


class Listener:
    """While it lives, `callback(parent)` follows every new fused layer in the process."""

    def __init__(self, callback: Callable[[nn.Module], None]) -> None:
        self.callback = callback
        _install()
        _listeners.add(self)


@functools.cache
def _install() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name in _FUSED_NAMES and child is not None:
        parent._modules[name] = child  # torch does this next; the listeners need it now
        for listener in list(_listeners):
            listener.callback(parent)
