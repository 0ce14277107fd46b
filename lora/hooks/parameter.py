"""Showing a module adapted copies of its parameters for the length of a call, as PEFT does for stacked experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lora.buffer.weights import LoraWeights
from lora.hooks.hook import LoraHook
from lora.placement import base_tensor


class ParameterHook(LoraHook):
    """A hook that gives a module adapted copies of its parameters during each call."""

    def intercept(self) -> list[Callable[[], None]]:
        return [
            self.module.register_forward_pre_hook(self.before).remove,
            self.module.register_forward_hook(self.after, always_call=True, prepend=True).remove,
        ]

    def before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Put the adapted copies in the place of the parameters."""
        if not self.loras:
            return
        device = next((arg.device for arg in args if isinstance(arg, torch.Tensor)), None)
        if device is not None and device.type != "cpu" and device != self.loras[0].device:
            self.context.misplaced(self, device)
        for name in dict.fromkeys([lora.parameter for lora in self.loras]):
            weight = module.__dict__.get(name)
            if weight is None:
                weight = base_tensor(module, name, self.loras[0].device)
            assert weight is not None
            # An instance attribute hides the parameter from the module's code, but not from `state_dict()`.
            module.__dict__[name] = self.merged(name, weight)

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Take the adapted copies away. It must follow `before`, even if the call fails."""
        for lora in self.loras:
            module.__dict__.pop(lora.parameter, None)

    def changes(self, name: str) -> bool:
        return any(lora.parameter == name for lora in self.loras)

    def as_read(self, name: str, value: torch.Tensor) -> torch.Tensor:
        return self.merged(name, value)

    def merged(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Return a copy of the parameter's `value` with the adapters in it."""
        loras = [lora.to(value.device).following(value.dtype) for lora in self.loras if lora.parameter == name]
        factors = [lora for lora in loras if lora.down is not None and lora.expert is None]
        weight = self._with_factors(value, factors) if factors else value.clone()
        for lora in loras:
            if lora.whole is not None:  # at scale 1, lerp gives its second argument exactly
                weight = weight.lerp(lora.whole.to(weight.dtype), lora.multiplier)
        for lora in loras:
            if lora.diff is not None or lora.expert is not None:
                target = weight if lora.expert is None else weight[lora.expert]
                target = lora.span.of(target, 0) if lora.span else target
                target.add_((lora.change() * lora.multiplier).reshape(target.shape))
        return weight

    def _with_factors(self, weight: torch.Tensor, loras: list[LoraWeights]) -> torch.Tensor:
        """Add factors to a weight as PEFT does: a lone adapter on a stack in one kernel, and otherwise as one sum."""
        if weight.dim() == 3 and len(loras) == 1:
            return self._folded(weight, loras[0])
        changes = [(self._change(weight, lora) * lora.multiplier).to(weight.dtype) for lora in loras]
        return weight + sum(changes[1:], changes[0])

    def _change(self, weight: torch.Tensor, lora: LoraWeights) -> torch.Tensor:
        if weight.dim() == 2:
            return lora.change()
        axes = "eio" if getattr(self.module, "is_transposed", False) else "eoi"
        return torch.einsum(f"ore,eri->{axes}", *_by_expert(lora, len(weight)))

    def _folded(self, weight: torch.Tensor, lora: LoraWeights) -> torch.Tensor:
        up, down = _by_expert(lora, len(weight))
        up, scale = up.permute(2, 0, 1), lora.multiplier
        left, right = (down.mT, up.mT) if getattr(self.module, "is_transposed", False) else (up, down)
        left, right = left.to(weight.dtype), right.to(weight.dtype)
        if isinstance(scale, torch.Tensor):
            left, scale = left * scale, 1
        with torch.autocast(weight.device.type, enabled=False):
            return torch.baddbmm(weight, left, right, alpha=scale)


def _by_expert(lora: LoraWeights, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return B and A with an axis for the experts.

    B is (outputs, rank · experts), rank-major; A is (experts · rank, inputs), expert-major.
    """
    return lora.up.reshape(len(lora.up), -1, experts), lora.down.reshape(experts, -1, lora.down.shape[-1])
