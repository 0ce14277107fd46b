"""Putting hooks on a model, giving them the active adapters' weights, and checking that each pass reaches them."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lora.binding.binding import Binding, HookKey
from lora.binding.plan import BindingPlan
from lora.buffer.loaded import LoadedAdapter
from lora.buffer.weights import LoraWeights
from lora.errors import AdapterError, listing
from lora.hooks import call_stack
from lora.hooks.hook import ForwardContext, HookSite, LoraHook
from lora.hooks.layer import LayerHook


class HookSet:
    """All the hooks of one manager."""

    def __init__(self, context: ForwardContext) -> None:
        self._context = context
        self._hooks: dict[HookKey, LoraHook] = {}
        self._checks: dict[nn.Module, PassCheck] = {}  # by their components
        self._trainable: list[tuple[nn.Module, str]] = []
        self._frozen = False

    def reaches(self, modules: Iterable[nn.Module]) -> bool:
        """Return whether any of these modules has a hook."""
        wanted = set(modules)
        return any(module in wanted for module, _ in self._hooks)

    def attach(self, plans: Sequence[BindingPlan]) -> None:
        """Give every module that a plan reaches a hook, and no other. All are left idle."""
        self.switch(())
        bindings: dict[HookKey, tuple[Binding, nn.Module]] = {}
        for plan in plans:
            for binding in plan.bindings:
                bindings[binding.hook_key] = binding, plan.roots[binding.component]
        self._update_hooks(bindings)
        self._update_checks(bindings)
        self._trainable = _trainable_in({root for _, root in bindings.values()})

    def switch(self, stack: Sequence[LoadedAdapter]) -> None:
        """Give every hook its weights from this stack. That also mends a switch that was cut short."""
        loras: dict[HookKey, tuple[LoraWeights, ...]] = dict(stack[0].loras) if stack else {}
        for loaded in stack[1:]:
            for key, own in loaded.loras.items():
                loras[key] = loras.get(key, ()) + own
        for key, hook in self._hooks.items():
            hook.use(loras.get(key, ()))
        self._freeze(bool(stack))

    def _freeze(self, frozen: bool) -> None:
        """Freeze the base weights, or undo that. PEFT freezes them, and `linear` picks its kernel by it."""
        if frozen or self._frozen:
            self._frozen = True
            for module, name in self._trainable:
                parameter = module._parameters.get(name)
                if parameter is not None:
                    parameter.requires_grad = not frozen
            self._frozen = frozen

    def _update_hooks(self, bindings: Mapping[HookKey, tuple[Binding, nn.Module]]) -> None:
        for key in self._hooks.keys() - bindings.keys():
            self._hooks.pop(key).detach()
        noticed = True
        for key, (binding, root) in bindings.items():
            if key not in self._hooks:
                called, hook_class = key
                site = HookSite(root, binding.component, binding.path, binding.module, called, binding.kind)
                self._hooks[key] = hook_class(site, self._context)
                noticed &= self._hooks[key].attach()
        if not noticed and "torch._dynamo" in sys.modules:
            torch.compiler.reset()

    def _update_checks(self, bindings: Mapping[HookKey, tuple[Binding, nn.Module]]) -> None:
        layers: dict[nn.Module, list[LayerHook]] = {root: [] for root in self._checks}
        for key, (_, root) in bindings.items():
            hook = self._hooks[key]
            if isinstance(hook, LayerHook):
                layers.setdefault(root, []).append(hook)
        for root, hooks in layers.items():
            self._checks.setdefault(root, PassCheck(root)).watch(hooks)
            if not hooks:
                del self._checks[root]


class PassCheck:
    """A check that refuses a component's forward pass if it used an adapted layer's weight and never called the layer.

    A read gives the base weight, as under PEFT, because the layer may yet be called. Only the end of the pass can tell
    that the adapter had no effect. A call of one part alone, such as a VAE's decoder, is a pass too.
    """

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

    def _is_outside_root(self) -> bool:
        return not torch.compiler.is_compiling() and not call_stack.is_in_call_of(self._root, sys._getframe())

    def _before_part(self, *_: Any) -> None:
        if self._is_outside_root():
            self._before()

    def _after_part(self, *_: Any) -> None:
        if self._is_outside_root():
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


def _trainable_in(roots: Iterable[nn.Module]) -> list[tuple[nn.Module, str]]:
    """Return each base parameter that requires grad, as its module and its name there. PEFT's own are left to PEFT."""
    trainable = []
    for root in roots:
        for path, module in root.named_modules():
            for name, parameter in module._parameters.items():
                if parameter is not None and parameter.requires_grad and not _is_peft_factor(path):
                    trainable.append((module, name))
    return trainable


def _is_peft_factor(path: str) -> bool:
    return not {"lora_A", "lora_B", "lora_magnitude_vector"}.isdisjoint(path.split("."))
