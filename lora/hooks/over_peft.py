"""Adding adapters after those of a layer that PEFT has wrapped, which stays in charge of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lora.hooks.layer import LayerHook

_ROUNDS_AT_THE_END = "peft.tuners.lora.layer"  # its layers for bitsandbytes round each adapter's output


def wrapped_by(module: Any) -> nn.Module | None:
    """Return the model's own layer, if `module` is one of PEFT's."""
    return module.get_base_layer() if "base_layer" in module._modules and hasattr(module, "get_base_layer") else None


class OverPeftHook(LayerHook):
    """A hook on one of PEFT's layers, which adds our adapters after PEFT's own.

    PEFT would round a sum of float32 adapters on a 16-bit layer before ours joined it. So the base layer's output is
    widened, which PEFT's first addition would do anyway, and we round.
    """

    def intercept(self) -> list[Callable[[], None]]:
        return [*super().intercept(), self.module.register_forward_hook(self._widen).remove]

    def adapt(self, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        output = super().adapt(x, output)
        return output.to(x.dtype) if self._peft_dtype(output.device) else output

    def _widen(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not self.loras:
            return None
        dtype = self._peft_dtype(output.device)
        return output.to(torch.promote_types(dtype, output.dtype)) if dtype else None

    def _peft_dtype(self, device: torch.device) -> torch.dtype | None:
        """Return the dtype of the first adapter that PEFT will add, if PEFT keeps the sum in that dtype."""
        layer: Any = self.called
        if type(layer).forward.__module__ != _ROUNDS_AT_THE_END or torch.is_autocast_enabled(device.type):
            return None
        if layer.disable_adapters or layer.merged:
            return None
        for name in layer.active_adapters:
            if name in layer.lora_B:
                return layer.lora_B[name].weight.dtype
        return None
