"""The part of a trainer's model that changes, and so stays on the device while the rest sleeps."""

from collections.abc import Mapping

import torch
from torch import nn

from sleepwake.errors import SleepError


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


class Merges:
    """Which adapters each of PEFT's layers had merged when the host copy was made.

    PEFT merges through `.data`, which leaves no other trace. A layer that has since been unloaded still tells.
    """

    def __init__(self) -> None:
        self._known: dict[nn.Module, tuple[str, list[str]]] = {}

    def note(self, roots: Mapping[str, nn.Module]) -> None:
        for component, root in roots.items():
            for name, module in root.named_modules(prefix=component):
                if "merged_adapters" in vars(module):
                    self._known.setdefault(module, (name, list(vars(module)["merged_adapters"])))

    def check(self) -> None:
        for layer in self._changed()[:1]:
            raise SleepError(
                f"an adapter has been merged into {self._known[layer][0]}, or out of it, since its weights were copied "
                "to the host, and going on would lose that. Undo it, or call Sleeper.accept_changes() first"
            )

    def accept(self) -> None:
        """Make the merges show as any other edit does."""
        for layer in self._changed():
            torch.autograd.graph.increment_version(list(layer.parameters()))
        self._known.clear()

    def _changed(self) -> list[nn.Module]:
        return [layer for layer, (_, merged) in self._known.items() if vars(layer)["merged_adapters"] != merged]
