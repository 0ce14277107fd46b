"""The hooks on a model, and which weights each has."""

import sys
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from lora.binding.binding import Binding, HookKey
from lora.binding.plan import Plan
from lora.hooks.hook import ForwardContext, LoraHook, Place
from lora.hooks.layer import LayerHook
from lora.hooks.passes import PassCheck
from lora.loaded import LoadedAdapter
from lora.weights import LoraWeights


class Wiring:
    def __init__(self, context: ForwardContext) -> None:
        self._context = context
        self._hooks: dict[HookKey, LoraHook] = {}
        self._checks: dict[nn.Module, PassCheck] = {}  # by their components
        self._trainable: list[tuple[nn.Module, str]] = []
        self._frozen = False

    def reaches(self, modules: Iterable[nn.Module]) -> bool:
        wanted = set(modules)
        return any(module in wanted for module, _ in self._hooks)

    def attach(self, plans: Sequence[Plan]) -> None:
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
        """It sets every hook, so it also mends a switch that was cut short."""
        loras: dict[HookKey, tuple[LoraWeights, ...]] = dict(stack[0].loras) if stack else {}
        for loaded in stack[1:]:
            for key, own in loaded.loras.items():
                loras[key] = loras.get(key, ()) + own
        for key, hook in self._hooks.items():
            hook.use(loras.get(key, ()))
        self._freeze(bool(stack))

    def _freeze(self, frozen: bool) -> None:
        """PEFT freezes the base, and `linear` picks its kernel by that. Idle, the model is as it was given."""
        if frozen or self._frozen:
            self._frozen = True
            for module, name in self._trainable:
                if (parameter := module._parameters.get(name)) is not None:
                    parameter.requires_grad = not frozen
            self._frozen = frozen

    def _update_hooks(self, bindings: Mapping[HookKey, tuple[Binding, nn.Module]]) -> None:
        for key in self._hooks.keys() - bindings.keys():
            self._hooks.pop(key).detach()
        noticed = True
        for key, (binding, root) in bindings.items():
            if key not in self._hooks:
                called, hook_class = key
                place = Place(root, binding.component, binding.path, binding.module, called, binding.kind)
                self._hooks[key] = hook_class(place, self._context)
                noticed &= self._hooks[key].attach()
        if not noticed and "torch._dynamo" in sys.modules:
            torch.compiler.reset()

    def _update_checks(self, bindings: Mapping[HookKey, tuple[Binding, nn.Module]]) -> None:
        layers: dict[nn.Module, list[LayerHook]] = {root: [] for root in self._checks}
        for key, (_, root) in bindings.items():
            if isinstance(hook := self._hooks[key], LayerHook):
                layers.setdefault(root, []).append(hook)
        for root, hooks in layers.items():
            self._checks.setdefault(root, PassCheck(root)).watch(hooks)
            if not hooks:
                del self._checks[root]


def _trainable_in(roots: Iterable[nn.Module]) -> list[tuple[nn.Module, str]]:
    """Each base parameter that requires grad, as its module and its name there. PEFT's own are left to PEFT."""
    trainable = []
    for root in roots:
        for path, module in root.named_modules():
            for name, parameter in module._parameters.items():
                if parameter is not None and parameter.requires_grad and not _is_peft_factor(path):
                    trainable.append((module, name))
    return trainable


def _is_peft_factor(path: str) -> bool:
    return not {"lora_A", "lora_B", "lora_magnitude_vector"}.isdisjoint(path.split("."))
