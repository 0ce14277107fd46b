"""Writing an adapter for PEFT, for diffusers, or for ourselves."""

import base64
import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lora.buffer.layout import SUFFIXES, Layer, Layout
from lora.errors import AdapterError, listing
from lora.formats.state_dict import Layers, assign_component, is_never_own
from lora.formats.tensor_files import write_atomically

FORMAT = 2  # the newest; a file has the oldest that can hold it
CONFIG = "adapter_config.json"
PEFT_FILE = "adapter_model.safetensors"
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
DIFFUSERS_ENTRY = "lora_adapter_metadata"
COMPONENT_ENTRY = "lorasync.component"
FOLLOWS_ENTRY = "lorasync.follows"
_CLIPS = ("text_encoder", "text_encoder_2")
_CLIP_LAYER = re.compile(r"(text_model\.)?encoder\.layers\.|text_projection$")
_CLIP_SUFFIXES = SUFFIXES | {"magnitude": "lora_magnitude_vector.weight"}  # transformers drops PEFT's spelling
# diffusers fails on a text encoder that has no adapted attention, unless its keys are in this older spelling.
_OLD_CLIP_SUFFIXES = _CLIP_SUFFIXES | {role: f"lora_linear_layer.{role}.weight" for role in ("down", "up")}
_SECOND_EXPERT = "transformer_2"
_BLOCKS = {
    "unet": ("down_blocks.", "mid_block.", "up_blocks."),
    "transformer": (
        "transformer_blocks.",
        "single_transformer_blocks.",
        "joint_transformer_blocks.",
        "blocks.",
        "layers.",
    ),
}
_READ_BY_DIFFUSERS = ("transformer", "unet", "transformer_ref", "prior", "connectors", "text_conditioner", *_CLIPS)


def write_peft(layout: Layout, flat: torch.Tensor, folder: str | os.PathLike[str]) -> None:
    """Write a folder that PEFT loads, or one subfolder for each of several components."""
    components = _by_component(_layers_in(layout, flat))
    _refuse_foreign("PEFT", [layer for layer in layout.layers if layer.foreign_to_peft])
    configs = {component: _peft_config(layers) for component, layers in components.items()}
    if len(components) > 1 and "" in components:
        raise AdapterError("the adapter has several components but does not name its denoiser; load it with component=")
    for component in components:
        # A file's header can give any name.
        if len(components) > 1 and (component == ".." or Path(component).name != component):
            raise AdapterError(f"the component {component!r} cannot be a folder's name; load it with component=")
    for component, layers in components.items():
        place = Path(folder, component if len(components) > 1 else "")
        header = {COMPONENT_ENTRY: component} if component else {}
        _write(place / PEFT_FILE, _tensors("base_model.model", layers), header | _format_header({component: layers}))
        (place / CONFIG).write_text(json.dumps({"peft_type": "LORA", **configs[component]}, indent=2) + "\n")


def write_diffusers(layout: Layout, flat: torch.Tensor, path: str | os.PathLike[str], component: str | None) -> None:
    """Write one file that a pipeline's `load_lora_weights` loads."""
    tensors: dict[str, torch.Tensor] = {}
    header: dict[str, Any] = {}
    components = _by_component(_chosen(_layers_in(layout, flat), component))
    # diffusers reads the second expert's file under the first's name.
    is_second = component == _SECOND_EXPERT and list(components) == [_SECOND_EXPERT]
    for name, layers in components.items():
        _refuse_foreign("diffusers", [layer for layer, _ in layers if _is_lost_in_diffusers(layer)])
        prefix = "transformer" if is_second else name
        _refuse_unread(prefix, layers)
        config = _peft_config(layers, _clip_regex if name in _CLIPS else re.escape)
        header |= {f"{prefix}.{field}": value for field, value in config.items()}
        tensors |= _tensors(prefix, layers, _clip_suffixes(layers) if name in _CLIPS else SUFFIXES)
    file = Path(path) if os.fspath(path).endswith(".safetensors") else Path(path, DIFFUSERS_FILE)
    owner = {COMPONENT_ENTRY: _SECOND_EXPERT} if is_second else {}
    _write(file, tensors, {DIFFUSERS_ENTRY: json.dumps(header), **owner, **_format_header(components)})


def write_native(layout: Layout, flat: torch.Tensor, path: str | os.PathLike[str]) -> None:
    """Write one file with the layout in its header, which can hold any adapter."""
    views = layout.views(flat)
    tensors = {layout.key(extent): views[extent.layer][extent.part.role] for extent in layout.extents}
    header = {"lorasync.format": str(layout.format), "lorasync.layout": base64.b64encode(layout.encoded).decode()}
    _write(Path(path), tensors, header)


def _format_header(components: dict[str, Layers]) -> dict[str, str]:
    """Return the header's format fields, listing the components whose 16-bit tensors compute in the layer's dtype."""
    following = [name for name, layers in components.items() if any(layer.follows for layer, _ in layers)]
    return {"lorasync.format": "2", FOLLOWS_ENTRY: json.dumps(following)} if following else {"lorasync.format": "1"}


def _write(path: Path, tensors: dict[str, torch.Tensor], header: dict[str, str]) -> None:
    write_atomically(path, tensors, {"format": "pt", **header})


def _layers_in(layout: Layout, flat: torch.Tensor) -> Layers:
    return list(zip(layout.layers, layout.views(flat), strict=True))


def _chosen(layers: Layers, component: str | None) -> Layers:
    """Return the layers to write for `component`. Of two experts, the first takes any other components too."""
    experts = ("transformer", _SECOND_EXPERT)
    present = {layer.component for layer, _ in layers}
    if component in experts and present.issuperset(experts):
        wants_second = component == _SECOND_EXPERT
        return [(layer, parts) for layer, parts in layers if (layer.component == _SECOND_EXPERT) == wants_second]
    return assign_component(layers, component)


def _by_component(layers: Layers) -> dict[str, Layers]:
    components: dict[str, Layers] = defaultdict(list)
    for layer, parts in layers:
        if layer.flattened:
            raise AdapterError(f"{layer.name} is a flattened (kohya) name, which PEFT cannot match; keep the original")
        if parts.keys() & {"diff", "diff_b"}:
            raise AdapterError(f"{layer.path} has a .diff or .diff_b, which PEFT cannot hold; keep the original")
        if parts.keys() & {"left", "whole"}:
            raise AdapterError(f"{layer.path} is LoKr or a whole weight, which is not plain LoRA; keep the original")
        components[layer.component].append((layer, parts))
    return components


def _is_lost_in_diffusers(layer: Layer) -> bool:
    """Return whether diffusers might not find the layer.

    A snapshot has no flags, and its model may be fused or of the original's class. A lone word shows neither.
    """
    return layer.foreign_to_diffusers or ("." in layer.name and is_never_own(layer))


def _refuse_foreign(library: str, layers: list[Layer]) -> None:
    if layers:
        raise AdapterError(
            f"{library} would not find these layers in every model that they fit here, as their names are fused or may "
            "be another code base's. Keep the original, or export Adapter.from_peft of the unfused diffusers model:"
            f"{listing([layer.path for layer in layers], 3)}"
        )


def _refuse_unread(component: str, layers: Layers) -> None:
    """Refuse layers that `load_lora_weights` would pass over, as it does any prefix that it does not look for."""
    if not component:
        raise AdapterError('diffusers needs to know the component: pass component="transformer" or "unet"')
    if component not in _READ_BY_DIFFUSERS:
        advice = "use save"
        if component == _SECOND_EXPERT:
            advice = (
                'save a file for each expert, with component="transformer" and component="transformer_2", and load the '
                "second with load_into_transformer_2=True"
            )
        elif component == "dit":
            advice = 'pass component="transformer"'
        raise AdapterError(f"no diffusers pipeline loads keys for {component}; {advice}")
    for layer, _ in layers if component in _BLOCKS else ():
        for owner, blocks in _BLOCKS.items():
            if owner != component and layer.name.startswith(blocks):
                raise AdapterError(
                    f'diffusers would pass over {layer.path}, as no {component} has it; pass component="{owner}"'
                )
    for layer, _ in layers if component in _CLIPS else ():
        if not _CLIP_LAYER.match(layer.name):
            raise AdapterError(f"diffusers adapts no text encoder but CLIP, and {layer.path} is not CLIP's; use save")
        if component == "text_encoder_2" and layer.name.startswith("encoder."):
            raise AdapterError(f"diffusers would not find {layer.path}: a second CLIP has its layers under text_model")


def _clip_suffixes(layers: Layers) -> dict[str, str]:
    return _CLIP_SUFFIXES if any(layer.name.endswith("_proj") for layer, _ in layers) else _OLD_CLIP_SUFFIXES


def _clip_regex(name: str) -> str:
    """Return a regex with `text_model.` optional, as diffusers may take it off the keys but not off the config."""
    return re.escape(name).replace(r"text_model\.", r"(?:text_model\.)?")


def _tensors(prefix: str, layers: Layers, suffixes: dict[str, str] = SUFFIXES) -> dict[str, torch.Tensor]:
    tensors = {}
    for layer, parts in layers:
        for role, part in parts.items():
            tensors[f"{prefix}.{layer.name}.{suffixes[role]}"] = part
    return tensors


def _peft_config(layers: Layers, regex: Callable[[str], str] = re.escape) -> dict[str, Any]:
    modules: dict[str, tuple[int, float]] = {}
    parameters: dict[str, tuple[int, float]] = {}
    for layer, _ in layers:
        if not layer.targets:
            modules[layer.name] = (layer.rank, layer.scale)
        for target in layer.targets:
            module = layer.name.replace(".base_layer", "")
            parameters[f"{module}.{target.name}"] = (target.rank, target.scale)
    settings = {path: (rank, _alpha(rank, scale)) for path, (rank, scale) in (modules | parameters).items()}
    rank, alpha = Counter(settings.values()).most_common(1)[0][0]
    config: dict[str, Any] = {
        "r": rank,
        "lora_alpha": alpha,
        # Regexes, as PEFT matches plain names against the end of any path and so would reach other layers too.
        "target_modules": "|".join(map(regex, modules)) or [],
        "rank_pattern": {f"^{regex(path)}": own for path, (own, _) in settings.items() if own != rank},
        "alpha_pattern": {f"^{regex(path)}": own for path, (_, own) in settings.items() if own != alpha},
    }
    if parameters:
        config["target_parameters"] = list(parameters)
    for field, role in (("use_dora", "magnitude"), ("lora_bias", "bias")):
        have = {role in parts for _, parts in layers}
        if len(have) > 1:
            raise AdapterError(f"only some layers have {SUFFIXES[role]}, and PEFT's {field} is for all or none")
        config[field] = have.pop()
    return config


def _alpha(rank: int, scale: float) -> float:
    alpha = rank * scale
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-14) else alpha
