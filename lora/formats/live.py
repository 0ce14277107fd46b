"""Layers read straight from PEFT's modules, with the scales that they compute with.

Every snapshot reads the tree, the scales and the tensors afresh. What is remembered is only what follows from names,
scales, dtypes and shapes, and is looked up by those. So nothing can be stale, and no model is kept alive.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lora import fsdp
from lora.errors import AdapterError, briefly
from lora.formats import beside
from lora.formats.config import Config, refuse_unsupported
from lora.formats.state_dict import Layers, assign_component, plain_tensor
from lora.layout import Layer, Part
from lora.names import components_of, unwrapped

_REMEMBERED = 1 << 14  # layers
_name_of = functools.lru_cache(_REMEMBERED)(unwrapped)


@briefly()
def snapshot(
    model: Any, adapter_name: str, component: str | None, dtype: torch.dtype | None, *, to_push: bool = False
) -> Layers:
    """Any `modules_to_save` are left out. `to_push` refuses them unless they have been packed as weights."""
    layers: Layers = []
    present: set[str] = set()
    for owner, root in roots_of(model, component).items():
        shards = fsdp.shards_of(root)
        configs: list[Any] = []
        found = list(_lora_layers(root, "", adapter_name, configs))
        has_copies = any(config.get("modules_to_save") for config in configs)
        configs = [config | {"modules_to_save": None} for config in configs]
        for config in configs:
            refuse_unsupported(config)
        if to_push and has_copies:
            beside.refuse_unpacked(root, adapter_name)
        stacked = Config(configs[0]) if configs and configs[0].get("target_parameters") else None
        for path, module in found:
            present.update(module._modules["lora_A"]._modules)
            if adapter_name in module._modules["lora_A"]._modules:
                layers.append(_read(owner, _name_of(path), module, adapter_name, stacked, dtype, shards))
    if not layers:
        advice = f"it has {sorted(present)}" if present else "add one with PEFT first"
        raise AdapterError(f"the model has no LoRA adapter named {adapter_name!r}; {advice}")
    return assign_component(layers, component)


def refuse_switched_off(model: Any, adapter_name: str, component: str | None) -> None:
    """A snapshot that names no adapter is taken for what the model computes with."""
    for root in roots_of(model, component).values():
        for layer in layers_with(root, adapter_name):
            if layer.disable_adapters or adapter_name not in layer.active_adapters:
                state = "its adapters are disabled" if layer.disable_adapters else f"it has {layer.active_adapters} on"
                raise AdapterError(
                    f"the model does not compute with its adapter {adapter_name!r}, as {state}. Switch that one on, "
                    f"or name the one that you mean, as in from_peft(model, {adapter_name!r})"
                )


def roots_of(model: Any, component: str | None) -> dict[str, nn.Module]:
    roots = components_of(model)
    return {component: roots[component]} if component in roots else roots


def layers_with(model: nn.Module, adapter_name: str | None) -> Iterator[Any]:
    """PEFT's LoRA layers that have this adapter; with None, all of them."""
    for _, layer in _lora_layers(model, "", None, []):
        if adapter_name is None or adapter_name in layer._modules["lora_A"]._modules:
            yield layer


def factors_of(layer: Any, adapter_name: str) -> list[Any]:
    """The modules that hold A, B and any DoRA magnitude, inside whatever FSDP1 has wrapped them in."""
    tables = (layer._modules[name]._modules for name in ("lora_A", "lora_B", "lora_magnitude_vector"))
    found = (table[adapter_name] for table in tables if adapter_name in table)
    return [factor._modules.get("_fsdp_wrapped_module", factor) for factor in found]


def _lora_layers(module: Any, path: str, adapter_name: str | None, configs: list[Any]) -> Iterator[tuple[str, Any]]:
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


def _parameter(factor: Any, name: str, shards: fsdp.Shards) -> Any:
    """After a pass with no backward, FSDP2's modules hold gathered copies, which are cast and can be stale."""
    if shards and (shard := shards.get((factor, name))) and shard.distributed is not None:
        return shard.distributed
    found = factor._parameters.get(name)  # without the failed lookup that nn.Module goes through first
    return getattr(factor, name) if found is None else found


def _read(
    component: str,
    name: str,
    module: Any,
    adapter: str,
    stacked: Config | None,
    dtype: torch.dtype | None,
    shards: fsdp.Shards,
) -> tuple[Layer, dict[str, torch.Tensor]]:
    children = module._modules
    if isinstance(children["base_layer"], nn.MultiheadAttention):
        raise AdapterError(f"{name}: LoRA on nn.MultiheadAttention is not supported")
    up = children["lora_B"]._modules[adapter]
    down = children["lora_A"]._modules[adapter]
    parts = {"down": _parameter(down, "weight", shards), "up": _parameter(up, "weight", shards)}
    if any(map(fsdp.is_partitioned, parts.values())):
        raise AdapterError(
            f"{name} is partitioned by DeepSpeed's ZeRO-3; call from_peft on every rank inside "
            "deepspeed.zero.GatheredParameters(the adapter's parameters), or use ZeRO-2"
        )
    if parts["down"].dim() < 2:
        raise AdapterError(f"{name} is flattened by FSDP; call from_peft inside summon_full_params, or use FSDP2")
    if up._parameters.get("bias") is not None:
        parts["bias"] = _parameter(up, "bias", shards)
    if module.use_dora.get(adapter):
        parts["magnitude"] = _parameter(module.lora_magnitude_vector[adapter], "weight", shards)
    forms = []
    for role, tensor in parts.items():
        tensor = plain_tensor(name, tensor)
        parts[role] = tensor = tensor if dtype in (None, tensor.dtype) else tensor.detach().to(dtype)
        forms.append((role, tensor.dtype, tensor.shape))
    layer = _described(component, name, float(module.scaling[adapter]), *forms)
    if stacked and (targets := stacked.targets(name)):
        own = module.__dict__.get("parameter_name")
        targets = tuple(target._replace(scale=layer.scale) if target.name == own else target for target in targets)
        layer = layer._replace(scale=stacked.plain_scale(name) if own else layer.scale, targets=targets)
    return layer, parts


@functools.lru_cache(_REMEMBERED)
def _described(component: str, name: str, scale: float, *forms: tuple[str, torch.dtype, torch.Size]) -> Layer:
    return Layer(component, name, scale, tuple(Part.of(*form) for form in forms))
