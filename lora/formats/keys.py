"""What a tensor's key says: which component, which layer, which part."""

import re
from typing import NamedTuple

from lora.errors import AdapterError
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


class Key(NamedTuple):
    component: str
    layer: str
    flattened: bool
    role: str
    adapter: str | None
    dialect: str


def parse_key(key: str) -> Key | None:
    """None for a key that is no part of any adapter; an error for one of a kind that we cannot apply."""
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


def _split_prefix(path: str) -> tuple[str, str, str | None, bool]:
    name = unwrapped(path)
    if re.match(r"(?:(?:module|_orig_mod|_fsdp_wrapped_module)\.)*base_model\.model\.", path):
        return "", name, "peft", False  # what follows is relative to the model, even if it starts with "transformer"
    for prefix, (component, dialect, flattened) in _PREFIXES.items():
        if name.startswith(prefix):
            return component, unwrapped(name.removeprefix(prefix)), dialect, flattened
    return "", name, None, False
