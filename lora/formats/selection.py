"""Which keys of a state dict are the adapter's. One is passed over only if it cannot change the result."""

import re
from collections.abc import Mapping, Set
from typing import Any

import torch

from lora.errors import AdapterError, listing, quoted
from lora.formats.keys import Key, parse_key
from lora.formats.statements import ALPHA_NAMES
from lora.names import unwrapped

_ALPHA_ENDS = tuple(f".{name}" for name in ALPHA_NAMES)
_PEFT_PART = re.compile(r"(?<![^.])(?:lora_(?:[A-Z]|down|up|magnitude_vector)|lokr_\w+)(?![^.])")


def keys_of(
    tensors: Mapping[str, Any], adapter_name: str | None, components: Set[str], component: str | None, ours: bool
) -> dict[str, Key]:
    """`components` are those that the config names, which may be any of a pipeline's. `ours` is a file we wrote.

    `component` is the caller's, whose name every key may begin with.
    """
    for name in tensors:
        if not isinstance(name, str):
            raise AdapterError(f"the tensors' names must be strings, not {quoted(name)}")
    parsed = {name: _parse(name, tensors) for name in tensors}
    if component and all(name.startswith(f"{component}.") for name, key in parsed.items() if key):
        components = {*components, component}
    keys = {name: _placed(name, key, components) for name, key in parsed.items() if key}
    if not keys:
        raise AdapterError(f"there are no LoRA tensors among these {len(parsed)} keys{listing(list(parsed), 3)}")
    if not ours and not any(key.role != "alpha" and (key.adapter or key.dialect == "peft") for key in keys.values()):
        keys = {name: _respelt(key) for name, key in keys.items()}
    strays = [name for name, key in parsed.items() if not key]
    adapted = {key[:3] for key in keys.values() if key.adapter}
    # A live model's whole state dict holds its frozen weights too, which `base_layer` gives away.
    if adapted and any(name.endswith(".base_layer.weight") for name in strays):
        keys = {name: key for name, key in keys.items() if key.role not in ("whole", "alpha") or key[:3] in adapted}
        strays = list(filter(_PEFT_PART.search, strays))
    if strays := [name for name in strays if not _is_zero(tensors[name])]:
        raise AdapterError(f"these tensors are not LoRA factors, and would be lost:{listing(strays)}")
    names = sorted({key.adapter for key in keys.values() if key.adapter})
    if adapter_name is None and len(names) > 1:
        raise AdapterError(f"the tensors hold several adapters, {names}; say which with adapter_name=")
    if adapter_name is not None and names and adapter_name not in names:
        raise AdapterError(f"there is no adapter named {adapter_name!r}; the tensors hold {names}")
    return {name: key for name, key in keys.items() if adapter_name is None or key.adapter in (None, adapter_name)}


def is_alpha(name: str) -> bool:
    return name.endswith(_ALPHA_ENDS)


def _parse(name: str, tensors: Mapping[str, Any]) -> Key | None:
    if is_alpha(name):
        stem = name.rpartition(".")[0]
        for factor in (stem, f"{stem}.weight", f"{stem}.down.weight"):  # it may follow all or part of a factor's key
            if factor in tensors and not is_alpha(factor) and (key := _parse(factor, tensors)):
                return key._replace(role="alpha")
        return parse_key(f"{stem}.alpha")
    key = parse_key(name)
    # Older diffusers left out the place of this layer in its list.
    if key and ".to_out_lora." in name and not key.component.startswith("text_encoder"):
        return key._replace(layer=f"{key.layer}.0")
    return key


def _respelt(key: Key) -> Key:
    # Older diffusers kept the factors on the attention processor. IP-Adapter's layers really are there.
    layer = re.sub(r"\.processor\.(?!to_[kv]_ip)", ".", key.layer)
    layer = re.sub(r"\.to\.([qkv])$", r".to_\1", layer)  # unflattened too eagerly, and its alpha perhaps not
    return key._replace(layer=layer)


def _placed(name: str, key: Key, components: Set[str]) -> Key:
    first, _, rest = key.layer.partition(".")
    if not key.component and rest and first in components and name.startswith(f"{first}."):
        return key._replace(component=first, layer=unwrapped(rest), dialect="diffusers")
    return key


def _is_zero(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor):
        return False
    try:
        return not (tensor != 0).any()
    except RuntimeError:  # it has no values, or none that torch can compare
        return False
