"""Layers read straight from PEFT's modules, with the scales that they compute with."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lora.errors import AdapterError
from lora.flat import describe
from lora.formats.config import Config, refuse_unsupported
from lora.formats.state_dict import Layers, assign_component, plain_tensor
from lora.layout import Layer
from lora.names import components_of, unwrapped


def snapshot(model: Any, adapter_name: str, component: str | None, dtype: torch.dtype | None) -> Layers:
    roots = components_of(model)
    if component in roots:
        roots = {component: roots[component]}
    layers: Layers = []
    present: set[str] = set()
    for owner, root in roots.items():
        configs: list[Any] = []
        found = list(_lora_layers(root, "", adapter_name, configs))
        for config in configs:
            refuse_unsupported(config)
        stacked = Config(configs[0]) if configs and configs[0].get("target_parameters") else None
        for path, module in found:
            present.update(module._modules["lora_A"]._modules)
            if adapter_name in module._modules["lora_A"]._modules:
                layers.append(_read(owner, unwrapped(path), module, adapter_name, stacked, dtype))
    if not layers:
        advice = f"it has {sorted(present)}" if present else "add one with PEFT first"
        raise AdapterError(f"the model has no LoRA adapter named {adapter_name!r}; {advice}")
    return assign_component(layers, component)


def _lora_layers(module: Any, path: str, adapter_name: str, configs: list[Any]) -> Iterator[tuple[str, Any]]:
    """Walk the tree by hand: `named_modules` would also visit ten containers inside every LoRA layer."""
    children = module._modules
    if (config := module.__dict__.get("peft_config")) and adapter_name in config:
        configs.append(vars(config[adapter_name]))
    if "lora_A" in children and "base_layer" in children:
        if adapter_name in children["lora_embedding_A"]._parameters:
            raise AdapterError(f"{unwrapped(path)}: lora_embedding (LoRA on an embedding table) is not supported")
        yield path, module
        children = {"base_layer": children["base_layer"]}
    for name, child in children.items():
        if child is not None and child._modules:
            yield from _lora_layers(child, f"{path}.{name}" if path else name, adapter_name, configs)


def _weight(factor: Any) -> torch.Tensor:
    """`factor.weight`, without the failed lookup that nn.Module goes through first."""
    weight = factor._parameters.get("weight")
    return factor.weight if weight is None else weight


def _read(
    component: str, name: str, module: Any, adapter: str, stacked: Config | None, dtype: torch.dtype | None
) -> tuple[Layer, dict[str, torch.Tensor]]:
    children = module._modules
    if isinstance(children["base_layer"], nn.MultiheadAttention):
        raise AdapterError(f"{name}: LoRA on nn.MultiheadAttention is not supported")
    up = children["lora_B"]._modules[adapter]
    parts = {"down": _weight(children["lora_A"]._modules[adapter]), "up": _weight(up)}
    if parts["down"].dim() < 2:
        raise AdapterError(f"{name} is flattened by FSDP; call from_peft inside summon_full_params, or use FSDP2")
    if up._parameters.get("bias") is not None:
        parts["bias"] = up.bias
    if module.use_dora.get(adapter):
        parts["magnitude"] = module.lora_magnitude_vector[adapter].weight
    parts = {role: plain_tensor(name, tensor) for role, tensor in parts.items()}
    if dtype is not None:
        parts = {role: tensor.detach().to(dtype) for role, tensor in parts.items()}
    layer = Layer(component, name, float(module.scaling[adapter]), describe(parts))
    if stacked and (targets := stacked.targets(name)):
        own = module.__dict__.get("parameter_name")
        targets = tuple(target._replace(scale=layer.scale) if target.name == own else target for target in targets)
        layer = layer._replace(scale=stacked.plain_scale(name) if own else layer.scale, targets=targets)
    return layer, parts
