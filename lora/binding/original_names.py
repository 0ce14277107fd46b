"""Layer names of a model's original code base, translated to diffusers' names.

diffusers has the tables, but its converters also rescale tensors and silently drop some. So no real tensor goes
through them: each name is sent alone, on a probe whose rows are numbered, and we see where the rows come out.
"""

import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from lora.formats.keys import parse_key

_PROBE_ROWS = 21504  # the one size that Flux's converter accepts for a single block's fused layer


class Translation(NamedTuple):
    names: tuple[str, ...]  # several where the original fuses them, in row order
    flattened: bool = False
    halves_swapped: bool = False  # the original has shift then scale, where diffusers has scale then shift


def translate(root: nn.Module, name: str) -> Translation | None:
    classes = " ".join(cls.__name__ for cls in type(root).__mro__)
    for marker, translator in _TRANSLATORS.items():
        if marker in classes:
            return translator(root, name)
    return None


def _flux(root: nn.Module, name: str) -> Translation | None:
    return _probe("FluxLoraLoaderMixin", f"lora_unet_{name.replace('.', '_')}")


# The converter leaves out the layers that only `.diff` tensors reach.
_WAN_NORMS = {
    "norm3": "norm2",
    "cross_attn.norm_k_img": "attn2.norm_added_k",
    "self_attn.norm_q": "attn1.norm_q",
    "self_attn.norm_k": "attn1.norm_k",
    "cross_attn.norm_q": "attn2.norm_q",
    "cross_attn.norm_k": "attn2.norm_k",
}
_WAN_STEM = {
    "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
    "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
}


def _wan(root: nn.Module, name: str) -> Translation | None:
    if "." not in name:
        name = re.sub(r"_(\d+)(?:_|$)", r".\1.", name).rstrip(".")
        name = re.sub(r"(_attn|^head|^img_emb)_", r"\1.", name)
    block = re.fullmatch(r"(blocks\.\d+)\.(.+)", name)
    if block and block[2] in _WAN_NORMS:
        return Translation((f"{block[1]}.{_WAN_NORMS[block[2]]}",))
    if name in _WAN_STEM:
        return Translation((_WAN_STEM[name],))
    # The converter needs to see a block, and both image projections or neither.
    block_name = block[1] if block else "blocks.0"
    company = tuple(f"diffusion_model.{block_name}.cross_attn.{other}" for other in ("k_img", "v_img"))
    return _probe("WanLoraLoaderMixin", f"diffusion_model.{name}", company)


def _unet(root: Any, name: str) -> Translation | None:
    key = f"lora_unet_{name.replace('.', '_')}"
    found = _probe("StableDiffusionXLLoraLoaderMixin", key, layers_per_block=root.config.layers_per_block)
    # This converter is loose about dots and underscores.
    return found and Translation(tuple(name.replace(".", "_") for name in found.names), flattened=True)


_TRANSLATORS: dict[str, Callable[[nn.Module, str], Translation | None]] = {
    "FluxTransformer": _flux,
    "WanTransformer": _wan,
    "UNet2DCondition": _unet,
}


@functools.lru_cache(maxsize=4096)
def _probe(loader: str, key: str, company: tuple[str, ...] = (), layers_per_block: int = 0) -> Translation | None:
    import diffusers.loaders

    tensors = {}
    for name in (*company, key):
        tensors[f"{name}.lora_down.weight"] = torch.ones(1, 1)
        tensors[f"{name}.lora_up.weight"] = torch.arange(1.0, _PROBE_ROWS + 1)[:, None] * (name == key)
    options = {"unet_config": SimpleNamespace(layers_per_block=layers_per_block)} if layers_per_block else {}
    try:
        converted = getattr(diffusers.loaders, loader).lora_state_dict(tensors, **options)
    except (ValueError, KeyError, IndexError, AssertionError):
        return None  # not one of its names
    if isinstance(converted, tuple):
        converted = converted[0]
    firsts: dict[str, int] = {}  # the number of the first row that each layer got
    for name, tensor in converted.items():
        parsed = parse_key(name)
        if parsed and parsed.role == "up" and tensor.any():
            firsts[parsed.layer] = int(tensor[0])
    if not firsts:
        return None
    names = tuple(sorted(firsts, key=firsts.__getitem__))
    return Translation(names, halves_swapped=min(firsts.values()) != 1)
