"""Turning a state dict, in any dialect, into layers. Every tensor is used, or the adapter is refused.

This includes multiplying out LoKr's factors, and flagging the names that PEFT or diffusers would not find on export.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lora import fsdp, models
from lora.buffer.flat import describe
from lora.buffer.layout import DENSE, DTYPE_NAMES, SUFFIXES, Layer, check_limits
from lora.errors import AdapterError, quoted, warn_user
from lora.formats.config import Config, Configs, Statement, same_alpha
from lora.formats.keys import LOKR_ROLES, keys_of
from lora.models.model import matches
from lora.models.shared import BARE_OUTPUTS, OUTPUTS, SHARED
from lora.names import joined
from lora.packing import DIFFUSERS

Parts = dict[str, torch.Tensor]
Layers = list[tuple[Layer, Parts]]

# PEFT has other keys for an embedding.
_EMBEDDING = re.compile(
    r"(?:.*\.)?(?:(?:position|token|prior_token)_embedding|embed_tokens|embed|shared|cond_type_embed|mask_embeddings"
    r"|relative_attention_bias|(?:embed_image|reference_latent)_indicator)"
)
_FUSED = tuple(f".{packing.fused}" for packing in DIFFUSERS)
_BORN_FUSED = "time_embed.pooler.to_kv"  # Mochi's
_BESIDE_FLAT_CLIP = ("down_blocks.", "mid_block.", "up_blocks.", "single_transformer_blocks.")
_SIGNS = SHARED | OUTPUTS


def parse(
    tensors: Mapping[str, Any], config: Any, adapter_name: str | None, component: str | None
) -> tuple[Layers, str]:
    """Return the layers in a caller's state dict and config, and their dialect."""
    if not isinstance(tensors, Mapping):
        raise AdapterError(f"expected a mapping of names to tensors, got {type(tensors).__name__}")
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping | None):
        raise AdapterError(f"the config must be a mapping, as in adapter_config.json, not {type(config).__name__}")
    configs = Configs([Statement("the config", config or {})], component, adapter_name)
    layers, dialect = layers_of(tensors, configs, adapter_name)
    return assign_component(layers, component), dialect


def layers_of(
    tensors: Mapping[str, Any], configs: Configs, adapter_name: str | None, ours: bool = False
) -> tuple[Layers, str]:
    """Group tensors into layers with their scales, and return those and their dialect. `ours` is a file we wrote."""
    keys = keys_of(tensors, adapter_name, configs.owners, configs.component, ours)
    grouped: dict[tuple[str, str, bool], dict[str, torch.Tensor]] = defaultdict(dict)
    for name, key in keys.items():
        parts = grouped[key[:3]]
        part = alpha_of(name, tensors[name]) if key.role == "alpha" else plain_tensor(name, tensors[name])
        if key.role in parts and not (key.role == "alpha" and same_alpha(part.item(), parts["alpha"].item())):
            raise AdapterError(f"{name} and another key name the same tensor of {key.layer}")
        parts.setdefault(key.role, part)
    first_key = next(iter(keys.values()))
    dialect = next((key for key in keys.values() if key.role != "alpha"), first_key).dialect
    if ours and dialect == "diffusers-legacy":  # as some of CLIP's layers have to be written
        dialect = "diffusers"
    without_alpha = [where for where, parts in grouped.items() if "alpha" not in parts]
    if len(without_alpha) == len(grouped):
        _warn_if_unscaled(dialect, configs, {component for component, _, _ in without_alpha})
    else:
        _warn_if_partly_scaled(grouped, configs)
    named = {key[:3] for key in keys.values() if key.adapter}
    layers: Layers = []
    for where, stored in grouped.items():
        stored |= _in_one_dtype(stored)
        layer, parts = _make_layer(*where, stored, configs.of(where[0]))
        live = where in named and models.depends_on_live_keys(layer.name)
        layers.append((layer._replace(follows=is_narrow(stored), live=live), parts))
    if dialect not in ("peft", "diffusers", "plain"):
        _refuse_lost_patterns(configs, without_alpha)
    flagged = _flag_foreign_names([layer for layer, _ in layers], dialect, configs.is_complete)
    return [(layer, parts) for layer, (_, parts) in zip(flagged, layers, strict=True)], dialect


def is_narrow(parts: Mapping[str, torch.Tensor]) -> bool:
    """Return whether any of the tensors has 16 bits or fewer."""
    return any(part.itemsize <= 2 for part in parts.values())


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
    """Return a factor as a dense tensor in a dtype that a layout can hold, gathering it under FSDP2."""
    if not isinstance(tensor, torch.Tensor):
        raise AdapterError(f"{name} is a {type(tensor).__name__}, not a tensor")
    if type(tensor) is not torch.nn.Parameter and hasattr(tensor, "full_tensor"):  # a shard under FSDP2
        tensor = fsdp.gather_full(tensor)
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


def alpha_of(name: str, value: Any) -> torch.Tensor:
    """Return an alpha as a float64 scalar on the host, or raise `AdapterError`."""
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


def _warn_if_unscaled(dialect: str, configs: Configs, components: set[str]) -> None:
    if dialect == "peft" and not configs.owners:
        cause = "these PEFT tensors come without their config (adapter_config.json), which holds the scale"
    elif any(configs.of(component).lacks_alpha for component in components):
        cause = "the config has a rank but no lora_alpha, which holds the scale"
    else:
        return
    warn_user(f"{cause}; assuming alpha = rank")


def _warn_if_partly_scaled(grouped: dict[tuple[str, str, bool], dict[str, torch.Tensor]], configs: Configs) -> None:
    alphas: dict[str, set[float]] = defaultdict(set)
    for (component, _, _), parts in grouped.items():
        if "alpha" in parts:
            alphas[component].add(parts["alpha"].item())
    for (component, name, _), parts in grouped.items():
        if "alpha" in parts or "down" not in parts or configs.of(component).has_alpha(name):
            continue
        if not alphas[component] <= set(parts["down"].shape[:1]):
            warn_user(
                f"some layers have an .alpha and others, such as {joined(component, name)}, have none; assuming "
                "alpha = rank for those, as ComfyUI does, though diffusers may give them the commonest alpha"
            )
            return


def _in_one_dtype(parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the factors, in the narrowest dtype that holds them all."""
    factors = {role: parts[role] for role in ("down", "up", "bias") if role in parts}
    dtypes = [factor.dtype for factor in factors.values()]
    return {role: factor.to(functools.reduce(torch.promote_types, dtypes)) for role, factor in factors.items()}


def _refuse_lost_patterns(configs: Configs, layers: list[tuple[str, str, bool]]) -> None:
    """Refuse an `alpha_pattern` key that might match only a translated name.

    diffusers matches a pattern after it has translated the names, and here no model is known yet.
    """
    components = {component for component, _, _ in layers}
    unused = {component: configs.of(component).unused_alphas() for component in components}
    for component, name, flattened in layers:
        if unused[component] and (flattened or models.is_translated(name)):
            raise AdapterError(
                f"the config's alpha_pattern has {quoted(unused[component][0])}, which fits none of the keys, "
                f"and they use another code base's names, such as {name}; spell the pattern as they do"
            )


def _make_layer(
    component: str, name: str, flattened: bool, parts: dict[str, torch.Tensor], config: Config
) -> tuple[Layer, dict[str, torch.Tensor]]:
    parts = dict(parts)
    alpha = parts.pop("alpha", None)
    if not parts:
        raise AdapterError(f"{joined(component, name)} has an alpha, but no lora_A or lora_B")
    if config.kind not in ("", "LOKR" if _is_lokr(parts) else "LORA") and parts.keys() - DENSE:
        raise AdapterError(f"the config's peft_type is {config.kind}, which {joined(component, name)} is not")
    if _is_lokr(parts):
        matrices = _multiply_out_lokr(joined(component, name), parts)
        if config.kind == "LOKR" and matrices["right"].dim() == 3:
            raise AdapterError(f"{joined(component, name)}: PEFT's LoKr on a 1-D convolution is no Kronecker product")
        scale = config.lokr_scale(name, _lokr_rank(parts), None if alpha is None else float(alpha))
        return Layer(component, name, scale, describe(matrices), flattened), matrices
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


def _is_lokr(parts: Parts) -> bool:
    return not parts.keys().isdisjoint(LOKR_ROLES)


def _lokr_rank(parts: Parts) -> int | None:
    """Return the rank that alpha is divided by. LyCORIS applies no alpha where both matrices are stored whole."""
    return next((len(parts[role]) for role in ("lokr_w2_b", "lokr_w1_b") if role in parts), None)


def _multiply_out_lokr(path: str, parts: Parts) -> Parts:
    """Return `parts` with "left" and "right" in the place of LoKr's own tensors."""
    own = {role: tensor.detach() for role, tensor in parts.items() if role in LOKR_ROLES}
    for role, tensor in own.items():
        if tensor.dim() < 2 or not tensor.numel():
            raise AdapterError(f"{path}.{role} has the shape {tuple(tensor.shape)}, which holds no matrix")
    left = _lokr_matrix(path, "lokr_w1", {role: tensor for role, tensor in own.items() if "1" in role})
    right = _lokr_matrix(path, "lokr_w2", {role: tensor for role, tensor in own.items() if "2" in role})
    dtype = torch.promote_types(left.dtype, right.dtype)
    others = {role: tensor for role, tensor in parts.items() if role not in own}
    return others | {"left": left.to(dtype), "right": right.to(dtype)}


def _lokr_matrix(path: str, name: str, parts: Parts) -> torch.Tensor:
    if parts.keys() == {name}:
        return parts[name]
    if parts.keys() - {"lokr_t2"} != {f"{name}_a", f"{name}_b"}:
        raise AdapterError(f"{path} needs either {name}, or {name}_a and {name}_b, but has {sorted(parts) or 'none'}")
    first, second, core = parts[f"{name}_a"], parts[f"{name}_b"], parts.get("lokr_t2")
    if core is None:
        fits = first.dim() == 2 and first.shape[1] == len(second)
        shape = (len(first), *second.shape[1:])
    else:
        fits = first.dim() == second.dim() == 2 and core.shape[:2] == (len(first), len(second))
        shape = (first.shape[1], second.shape[1], *core.shape[2:])
    if not fits:
        shapes = ", ".join(f"{role} {tuple(tensor.shape)}" for role, tensor in sorted(parts.items()))
        raise AdapterError(f"{path}: the shapes of {shapes} do not share a rank")
    check_limits(f"{path}.{name}, multiplied out,", 0, 8 * math.prod(shape))
    # In float64, so that the digest does not hang on the order in which one processor sums.
    if core is None:
        product = torch.tensordot(first.double(), second.double(), dims=1)
    else:
        product = torch.einsum("ij...,ip,jq->pq...", core.double(), first.double(), second.double())
    return product.to(torch.promote_types(first.dtype, torch.float32))


def _flag_foreign_names(layers: Sequence[Layer], dialect: str, configured: bool) -> list[Layer]:
    """Return the layers with `foreign_to_peft` and `foreign_to_diffusers` set.

    A whole PEFT config shows that PEFT trained the adapter under these names, though perhaps on another class.
    """
    trained = configured and dialect in ("peft", "diffusers", "plain")
    # transformers took `text_model` out of the first CLIP of Stable Diffusion and Flux, but not out of SD3's.
    flat_clip = any(layer.component == "unet" or layer.name.startswith(_BESIDE_FLAT_CLIP) for layer in layers)

    @functools.cache
    def has_any(signs: tuple[str, ...]) -> bool:
        return any(any(matches(dict.fromkeys(signs, ""), layer.name)) for layer in layers)

    flagged = []
    for layer in layers:
        name = layer.name
        if shared := [key for key, _ in matches(_SIGNS, name)]:
            is_doubtful = not has_any(_SIGNS[shared[0]])
        else:
            is_doubtful = is_never_own(layer) or (not trained and _is_respelt(name))
        nested = flat_clip and layer.component == "text_encoder" and name.startswith("text_model.")
        for_peft = layer.live or (not trained and (is_doubtful or nested))
        flagged.append(layer._replace(foreign_to_peft=for_peft, foreign_to_diffusers=layer.live or is_doubtful))
    return flagged


def is_never_own(layer: Layer) -> bool:
    """Return whether a layer has an original's name or a fused one, which no denoiser has as diffusers loads it."""
    if layer.component == "text_conditioner":  # Anima's keeps the names of the original's denoiser
        return layer.name.startswith("llm_adapter.")
    if layer.name.endswith(_FUSED):
        return layer.name != _BORN_FUSED
    return models.is_translated(layer.name) and not any(matches(SHARED, layer.name))


def _is_respelt(name: str) -> bool:
    """Return whether binding finds the layer by another spelling, or as a kind that PEFT spells differently."""
    stem = name.removesuffix(".0")
    if stem.endswith(".to_out"):
        return any(matches(BARE_OUTPUTS, stem)) == (stem != name)
    return bool(_EMBEDDING.fullmatch(name))
