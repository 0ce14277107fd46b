"""Noticing that a model's modules have been fused or replaced, at no cost to a forward pass."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from lora.packing import DIFFUSERS

_FUSED_NAMES = {packing.fused for packing in DIFFUSERS}
_listeners: "set[weakref.ref[Listener]]" = set()  # unlike a WeakSet, it can be copied while another thread adds to it


class Link(NamedTuple):
    """One step of the way from a component to an adapted layer."""

    parent: nn.Module
    name: str
    child: nn.Module


class Listener:
    """While it lives, `fused(parent)` follows every new fused layer in the process.

    Once one of its links is replaced, `replaced()` comes before the next call of any module on the way there. That
    cannot be at once: PEFT and quantisers replace a model's layers one by one.
    """

    def __init__(self, fused: Callable[[nn.Module], None], replaced: Callable[[], None]) -> None:
        self.fused = fused
        self._replaced = replaced
        self._links: dict[tuple[int, str], nn.Module] = {}  # by id: a module that is being built may not hash yet
        self._parents: dict[nn.Module, nn.Module] = {}
        self._alarms: dict[nn.Module, Any] = {}
        _install()
        _listeners.add(weakref.ref(self, _listeners.discard))

    def follow(self, links: Sequence[Link]) -> None:
        self._links = {(id(parent), name): child for parent, name, child in links}
        self._parents = {child: parent for parent, _, child in links}

    def disarm(self) -> None:
        while self._alarms:
            self._alarms.popitem()[1].remove()

    def registered(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        if self._links.get((id(parent), name), child) is child:
            return
        self._arm(child)
        above: nn.Module | None = parent
        while above is not None:
            self._arm(above)
            above = self._parents.get(above)

    def _arm(self, module: nn.Module) -> None:
        if module not in self._alarms:
            self._alarms[module] = module.register_forward_pre_hook(self._ring)

    @torch.compiler.disable
    def _ring(self, *_: Any) -> None:
        self._replaced()
        self.disarm()


@functools.cache
def _install() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # A forward pass that slices a ModuleList comes here, and its compiled code must not depend on who listens.
    if child is None or torch.compiler.is_dynamo_compiling():
        return
    for reference in _listeners.copy():
        if (listener := reference()) is None:
            continue
        listener.registered(parent, name, child)
        if name in _FUSED_NAMES:
            parent._modules[name] = child  # torch does this next; the listener needs it now
            listener.fused(parent)
