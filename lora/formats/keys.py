"""What the keys of a state dict mean, and which of them are the adapter's."""

import re
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import torch

from lora.errors import AdapterError, listing, quoted
from lora.formats.config import ALPHA_NAMES
from lora.names import COMPONENTS, unwrapped

_NAME = r"(?:\.(?P<adapter>[^.]+))?"  # a live PEFT state dict has the adapter's name here
LOKR_ROLES = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2")
_SUFFIXES = [
    (re.compile(rf"(?P<layer>.+?){pattern}"), role, dialect)
    for pattern, role, dialect in (
        (rf"\.lora_A{_NAME}\.weight", "down", None),
        (rf"\.lora_B{_NAME}\.weight", "up", None),
        (rf"\.lora_B{_NAME}\.bias", "bias", None),
        (r"\.lora_magnitude_vector(?:\.weight)?", "magnitude", None),
        (rf"\.lora_magnitude_vector{_NAME}(?:\.weight)?", "magnitude", None),
        (rf"\.lora_down{_NAME}\.weight", "down", None),
        (rf"\.lora_up{_NAME}\.weight", "up", None),
        (rf"\.lora_up{_NAME}\.bias", "bias", None),
        (r"(?:\.lora|_lora|\.lora_linear_layer)\.down\.weight", "down", "diffusers-legacy"),
        (r"(?:\.lora|_lora|\.lora_linear_layer)\.up\.weight", "up", "diffusers-legacy"),
        # Only after such a name: some models have layers of their own that are called `down` and `up`.
        (r"(?<=_lora[12])\.down\.weight", "down", "xlabs"),
        (r"(?<=_lora[12])\.up\.weight", "up", "xlabs"),
        (r"\.alpha", "alpha", None),
        (r"\.diff", "diff", None),
        (r"\.diff_b", "diff_b", None),
        (r"\.w_norm", "diff", None),
        (r"\.b_norm", "diff_b", None),
        # Flux's Control LoRAs replace the weights of the norms of queries and keys.
        (r"(?:(?<=\.query_norm)|(?<=\.key_norm))\.scale", "whole", None),
        (r"(?:(?<=\.norm_[qk])|(?<=\.norm_added_[qk]))\.weight", "whole", None),
        *((rf"\.{role}{_NAME}", role, None) for role in LOKR_ROLES),
    )
]
# prefix: (component, or "" for whichever the names fit; dialect; whether dots became underscores)
_PREFIXES = {
    "lora_unet__": ("", "kohya", True),
    "lora_unet_": ("", "kohya", True),
    "lora_transformer_": ("transformer", "kohya", True),
    "lycoris_": ("", "lycoris", True),
    "lora_te_": ("text_encoder", "kohya", True),
    "lora_te1_": ("text_encoder", "kohya", True),
    "lora_te2_": ("text_encoder_2", "kohya", True),
    "lora_te3_": ("text_encoder_3", "kohya", True),
    "diffusion_model.": ("", "comfyui", False),
    "model.diffusion_model.": ("", "comfyui", False),
    "text_encoders.clip_l.transformer.": ("text_encoder", "comfyui", False),
    "text_encoders.clip_h.transformer.": ("text_encoder", "comfyui", False),
    "text_encoders.clip_g.transformer.": ("text_encoder_2", "comfyui", False),
    "text_encoders.t5xxl.transformer.": ("text_encoder_3", "comfyui", False),
    "conditional_transformer.": ("transformer", "diffusers", False),
    "pipe.dit.": ("", "diffsynth", False),
    "pipe.dit2.": ("transformer_2", "diffsynth", False),
    **{f"{component}.": (component, "diffusers", False) for component in COMPONENTS},
}
_REFUSED = [
    (re.compile(pattern), why)
    for pattern, why in (
        (r"\.dora_scale$", "dora_scale (kohya's DoRA normalises differently from PEFT's lora_magnitude_vector)"),
        (r"\.lora_mid\.", "lora_mid (a Tucker decomposition)"),
        (r"\.(hada_|oft_|boft_)|\.(a1|a2|b1|b2)\.weight$|\.on_input$", "a LyCORIS tensor (LoHa, OFT, ...)"),
        (r"\.modules_to_save\.", "modules_to_save (whole retrained modules)"),
        (r"\.lora_embedding_[AB]", "lora_embedding (LoRA on an embedding table)"),
        (r"trainable_tokens", "trainable_tokens (retrained embedding rows)"),
    )
]


_ALPHA_ENDS = tuple(f".{name}" for name in ALPHA_NAMES)
_PEFT_PART = re.compile(r"(?<![^.])(?:lora_(?:[A-Z]|down|up|magnitude_vector)|lokr_\w+)(?![^.])")


class Key(NamedTuple):
    """The meaning of one key of a state dict. Its first three fields identify the layer."""

    component: str
    layer: str
    flattened: bool
    role: str
    adapter: str | None
    dialect: str


def keys_of(
    tensors: Mapping[str, Any], adapter_name: str | None, components: Set[str], component: str | None, ours: bool
) -> dict[str, Key]:
    """Return the parsed keys of the chosen adapter, by name, and refuse any tensor that would be lost.

    `components` are those that the config names, which may be any of a pipeline's. `component` is the caller's, whose
    name every key may begin with. `ours` says that we wrote the file.
    """
    for name in tensors:
        if not isinstance(name, str):
            raise AdapterError(f"the tensors' names must be strings, not {quoted(name)}")
    parsed = {name: _parse(name, tensors) for name in tensors}
    if component and all(name.startswith(f"{component}.") for name, key in parsed.items() if key):
        components = {*components, component}
    keys = {name: _with_component(name, key, components) for name, key in parsed.items() if key}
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
    strays = [name for name in strays if not _is_zero(tensors[name])]
    if strays:
        raise AdapterError(f"these tensors are not LoRA factors, and would be lost:{listing(strays)}")
    names = sorted({key.adapter for key in keys.values() if key.adapter})
    if adapter_name is None and len(names) > 1:
        raise AdapterError(f"the tensors hold several adapters, {names}; say which with adapter_name=")
    if adapter_name is not None and names and adapter_name not in names:
        raise AdapterError(f"there is no adapter named {adapter_name!r}; the tensors hold {names}")
    return {name: key for name, key in keys.items() if adapter_name is None or key.adapter in (None, adapter_name)}


def parse_key(key: str) -> Key | None:
    """Parse a key, or return None if it is no part of any adapter. One of a kind that we cannot apply is refused."""
    for refused, why in _REFUSED:
        if refused.search(key):
            raise AdapterError(f"{key} is not plain LoRA and is not supported: {why}")
    if key.endswith(".diff_m"):  # lightx2v's spelling
        key = f"{key.removesuffix('.diff_m')}.modulation.diff"
    for pattern, role, style in _SUFFIXES:
        if match := pattern.fullmatch(key):
            adapter = match.groupdict().get("adapter")
            component, layer, dialect, flattened = _split_prefix(match["layer"])
            return Key(component, layer, flattened, role, adapter, style or dialect or ("peft" if adapter else "plain"))
    return None


def is_alpha(name: str) -> bool:
    """Return whether a key names a layer's alpha."""
    return name.endswith(_ALPHA_ENDS)


def _split_prefix(path: str) -> tuple[str, str, str | None, bool]:
    """Return a path's component, its layer's name, its dialect, and whether the name is flattened."""
    name = unwrapped(path)
    if re.match(r"(?:(?:module|_orig_mod|_fsdp_wrapped_module)\.)*base_model\.model\.", path):
        return "", name, "peft", False  # what follows is relative to the model, even if it starts with "transformer"
    for prefix, (component, dialect, flattened) in _PREFIXES.items():
        if name.startswith(prefix):
            return component, unwrapped(name.removeprefix(prefix)), dialect, flattened
    return "", name, None, False


def _parse(name: str, tensors: Mapping[str, Any]) -> Key | None:
    if is_alpha(name):
        stem = name.rpartition(".")[0]
        for factor in (stem, f"{stem}.weight", f"{stem}.down.weight"):  # it may follow all or part of a factor's key
            if factor in tensors and not is_alpha(factor):
                key = _parse(factor, tensors)
                if key:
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


def _with_component(name: str, key: Key, components: Set[str]) -> Key:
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
