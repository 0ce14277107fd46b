"""From a mapping of keys to tensors, in any dialect, to layers. Every tensor is used or the whole is refused."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from lora import fsdp, models
from lora.errors import AdapterError, listing, quoted
from lora.flat import describe
from lora.formats import lokr
from lora.formats.config import Config
from lora.formats.keys import Key, parse_key
from lora.layout import DENSE, DTYPE_NAMES, SUFFIXES, Layer
from lora.names import COMPONENTS, joined

Layers = list[tuple[Layer, dict[str, torch.Tensor]]]


def parse(
    tensors: Mapping[str, Any], config: Any, adapter_name: str | None, component: str | None
) -> tuple[Layers, str]:
    if not isinstance(tensors, Mapping):
        raise AdapterError(f"expected a mapping of names to tensors, got {type(tensors).__name__}")
    configs = _configs(config)
    keys = _keys(tensors, adapter_name)
    grouped: dict[tuple[str, str, bool], dict[str, torch.Tensor]] = defaultdict(dict)
    narrow, named = set(), set()
    for name, key in keys.items():
        parts = grouped[key[:3]]
        if key.role in parts:
            raise AdapterError(f"{name} and another key name the same tensor of {key.layer}")
        parts[key.role] = _alpha(name, tensors[name]) if key.role == "alpha" else plain_tensor(name, tensors[name])
        if key.role != "alpha" and parts[key.role].itemsize <= 2:
            narrow.add(key[:3])
        if key.adapter:
            named.add(key[:3])
    dialect = next(iter(keys.values())).dialect
    if dialect == "peft" and not config and not any("alpha" in parts for parts in grouped.values()):
        warnings.warn(
            "these PEFT tensors come without their config (adapter_config.json), which holds the scale; "
            "assuming alpha = rank",
            stacklevel=3,
        )
    fallback = configs.get("") or Config({})
    layers: Layers = []
    for where, parts in grouped.items():
        layer, parts = _layer(*where, parts, configs.get(where[0], fallback))
        live = where in named and models.depends_on_live_keys(layer.name)
        layers.append((layer._replace(follows=where in narrow, live=live), parts))
    return assign_component(layers, component), dialect


def as_trained(layers: Layers) -> Layers:
    """As `from_peft` has them: under the model's own names, and computing in their own dtypes."""
    return [(layer._replace(follows=False, live=False), parts) for layer, parts in layers]


def assign_component(layers: Layers, component: str | None) -> Layers:
    """Send the layers to `component`. Beside a denoiser's, a text encoder's layers stay where they are."""
    if component is None:
        return layers
    present = {layer.component for layer, _ in layers}
    moved = present if len(present) == 1 else {name for name in present if not name.startswith("text_encoder")}
    if len(moved) != 1:
        raise AdapterError(f"component={component!r} is ambiguous: the adapter names {sorted(present)} itself")
    return [
        (layer._replace(component=component) if layer.component in moved else layer, parts) for layer, parts in layers
    ]


def plain_tensor(name: str, tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise AdapterError(f"{name} is a {type(tensor).__name__}, not a tensor")
    if type(tensor) is not torch.nn.Parameter and hasattr(tensor, "full_tensor"):  # a shard under FSDP2
        tensor = fsdp.whole(tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise AdapterError(f"{name} is a sparse or nested tensor; LoRA factors must be dense")
    if tensor.dtype in DTYPE_NAMES:
        return tensor
    if not tensor.dtype.is_floating_point:
        raise AdapterError(f"{name} has the dtype {tensor.dtype}; LoRA factors must be floating point")
    try:
        return tensor.to(torch.bfloat16)  # which holds every fp8 value
    except NotImplementedError:
        raise AdapterError(f"{name} has the dtype {tensor.dtype}, which torch cannot convert") from None


def _alpha(name: str, value: Any) -> torch.Tensor:
    try:
        alpha = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise AdapterError(f"{name} must be one number, not {quoted(value)}") from None
    if alpha.numel() != 1:
        raise AdapterError(f"{name} must be one number, but has the shape {tuple(alpha.shape)}")
    try:
        return torch.tensor(float(alpha.detach()), dtype=torch.float64, device="cpu")
    except RuntimeError as error:
        raise AdapterError(f"{name}, of {alpha.dtype} on {alpha.device}, holds no real number: {error}") from None


def _configs(config: Any) -> dict[str, Config]:
    """By component. diffusers' header has fields such as "transformer.lora_alpha"; PEFT's have no prefix."""
    if config is None:
        return {}
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise AdapterError(f"the config must be a mapping, as in adapter_config.json, not {type(config).__name__}")
    fields: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in config.items():
        prefix, _, field = str(key).partition(".")
        owner, field = (prefix, field) if prefix in COMPONENTS and field else ("", str(key))
        fields[owner][field] = value
    return {owner: Config(values) for owner, values in fields.items()}


def _keys(tensors: Mapping[str, Any], adapter_name: str | None) -> dict[str, Key]:
    for name in tensors:
        if not isinstance(name, str):
            raise AdapterError(f"the tensors' names must be strings, not {quoted(name)}")
    parsed = {name: parse_key(name) for name in tensors}
    keys = {name: key for name, key in parsed.items() if key}
    if not keys:
        raise AdapterError(f"there are no LoRA tensors among these {len(parsed)} keys{listing(list(parsed), 3)}")
    # A live model's whole state dict holds its frozen weights too, which `base_layer` gives away.
    has_base_layers = any(name.endswith(".base_layer.weight") for name in parsed)
    whole_model = has_base_layers and any(key.adapter for key in keys.values())
    if whole_model:
        keys = {name: key for name, key in keys.items() if key.role != "whole"}
    strays = [name for name, key in parsed.items() if not key and (not whole_model or "lora" in name)]
    if strays:
        raise AdapterError(f"these tensors are not LoRA factors, and would be lost:{listing(strays)}")
    names = sorted({key.adapter for key in keys.values() if key.adapter})
    if adapter_name is None and len(names) > 1:
        raise AdapterError(f"the tensors hold several adapters, {names}; say which with adapter_name=")
    if adapter_name is not None and names and adapter_name not in names:
        raise AdapterError(f"there is no adapter named {adapter_name!r}; the tensors hold {names}")
    return {name: key for name, key in keys.items() if adapter_name is None or key.adapter in (None, adapter_name)}


def _layer(
    component: str, name: str, flattened: bool, parts: dict[str, torch.Tensor], config: Config
) -> tuple[Layer, dict[str, torch.Tensor]]:
    alpha = parts.pop("alpha", None)
    if not parts:
        raise AdapterError(f"{joined(component, name)} has an alpha, but no lora_A or lora_B")
    if config.kind not in ("", "LOKR" if lokr.is_lokr(parts) else "LORA") and parts.keys() - DENSE:
        raise AdapterError(f"the config's peft_type is {config.kind}, which {joined(component, name)} is not")
    if lokr.is_lokr(parts):
        whole = lokr.multiplied_out(joined(component, name), parts)
        scale = config.lokr_scale(name, lokr.rank_of(parts), None if alpha is None else float(alpha))
        return Layer(component, name, scale, describe(whole), flattened), whole
    layer = Layer(component, name, 1.0, describe(parts), flattened)
    down = parts.get("down")
    if down is None or down.dim() < 2 or not len(down):
        return layer, parts  # a plain difference, or a fault that the layout will name
    for role, stated in (("magnitude", config.use_dora), ("bias", config.lora_bias)):
        if stated and role not in parts:
            raise AdapterError(f"{layer.path}.{SUFFIXES[role]} is missing, though the config calls for it")
    if targets := config.targets(name):
        # A bare parameter name fits any module, so the layer may yet turn out to be an ordinary one.
        return layer._replace(scale=config.plain_scale(name), targets=targets), parts
    scale = config.scale(name, len(down), None if alpha is None else float(alpha))
    return layer._replace(scale=scale), parts
