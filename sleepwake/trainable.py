"""The part of a trainer's model that changes, and so stays on the device while the rest sleeps."""

from collections.abc import Mapping

import torch
from torch import nn


def trainable_in(roots: Mapping[str, nn.Module]) -> list[nn.Parameter]:
    """What requires grad, and all of PEFT's adapters: a frozen one may be an average, or be switched off for now."""
    found = []
    for root in roots.values():
        for module in root.modules():
            if hasattr(module, "_get_fsdp_state") or "_fsdp_wrapped_module" in module._modules:
                raise ValueError(
                    "FSDP holds this model's shards itself, so sleep cannot free them; give FSDP its own CPU offload"
                )
            found += [one for one in module._parameters.values() if one is not None and one.requires_grad]
            for name in getattr(type(module), "adapter_layer_names", ()):
                if name in module._modules:
                    found += module.get_submodule(name).parameters()
    return found


def bring(parameters: list[nn.Parameter], device: torch.device) -> None:
    """Those that are on the host go to the device, with their gradients, and stay the same objects."""
    for parameter in parameters:
        if parameter.is_cpu and device.type != "cpu":
            moved = parameter.data.to(device)
            gradient = None if parameter.grad is None else parameter.grad.to(device)
            parameter.data = moved
            parameter.grad = gradient
