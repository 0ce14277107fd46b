"""What every hook has: its module, the active adapters' weights for it, and how it joins a forward pass."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from lora.buffer.weights import LoraWeights
from lora.hooks import call_stack, reads
from lora.kinds.kind import LayerKind


@dataclass
class ForwardContext:
    """What all the hooks of one manager share."""

    fused: bool
    misplaced: Callable[["LoraHook", torch.device], None]
    owner: uuid.UUID = field(default_factory=uuid.uuid4)  # the same in a deep copy of a hooked module


class HookSite(NamedTuple):
    """Where a hook goes."""

    root: nn.Module
    component: str
    path: str
    module: nn.Module  # it has the weights
    called: nn.Module  # the model calls it: the same, or PEFT's layer around it
    kind: LayerKind | None


class LoraHook:
    """One module's link to the active adapters. While `loras` is empty, the module computes as it would without."""

    def __init__(self, site: HookSite, context: ForwardContext) -> None:
        self.path = site.path
        self.component = site.component
        self.module = site.module
        self.called = site.called
        self.context = context
        self.loras: tuple[LoraWeights, ...] = ()
        self._undo: list[Callable[[], None]] = []

    def attach(self) -> bool:
        """Join the module's forward pass. Return False if code that is already compiled might not notice."""
        for other in reads.watchers(self.module):
            if other.context is not self.context and other.context.owner == self.context.owner:
                other.use(())  # the module is a copy of one of ours, and has brought copies of our hooks
        # torch.compile does not check whether a module has gained hooks, but does check for its own `forward`.
        is_noticed = "forward" not in self.called.__dict__
        self._undo = self.intercept()
        if "forward" not in self.called.__dict__:
            self._undo.append(self.pin(self.called.forward))
        return is_noticed

    def detach(self) -> None:
        """Leave the module as it was before `attach`."""
        self.use(())
        while self._undo:
            self._undo.pop()()

    def use(self, loras: tuple[LoraWeights, ...]) -> None:
        """Compute with these weights, added in this order."""
        if loras and not self.loras:
            reads.watch(self)
        self.loras = loras
        if not loras:
            reads.unwatch(self)

    def intercept(self) -> list[Callable[[], None]]:
        """Have the module call this hook, and return the calls that undo that."""
        raise NotImplementedError

    def changes(self, name: str) -> bool:
        """Return whether the adapters change the module's parameter of this name, so that a plain read misses them."""
        raise NotImplementedError

    def is_bypassed(self, reader: FrameType) -> bool:
        """Return whether the code in this frame is part of a forward pass, but not of a call of the hooked module."""
        return not call_stack.is_in_call_of(self.called, reader) and call_stack.is_in_forward(reader)

    def as_read(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Return what the model computes with when it reads that parameter's `value` without calling the module."""
        raise NotImplementedError

    def pin(self, forward: Callable[..., Any]) -> Callable[[], None]:
        """Give the module this as its own `forward`, and return the call that undoes that."""
        self.called.__dict__["forward"] = forward
        return lambda: self._unpin(forward)

    def _unpin(self, forward: Any) -> None:
        if self.called.__dict__.get("forward") is forward:
            del self.called.__dict__["forward"]
