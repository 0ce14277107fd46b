"""Describing denoisers' base weights, in the same way on the engine and on a trainer, whatever wraps or shards them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from lora.casts import NO_CASTS, installed_on
from lora.names import modules_in
from rollout.result.policy import Base, Weight
from weightsync.base import BaseRecord, Sketch, base_tensors, innermost

_CASTS = "the casts of a mixed-precision policy"


@dataclasses.dataclass(frozen=True)
class ModuleSettings:
    """What diffusers' methods set on the modules of a denoiser, where neither a weight nor a config shows it."""

    processors: tuple[str, ...]  # of attention, each with any back end that was set on it
    strengths: tuple[str, ...]  # of IP-Adapters and of FreeU, which change the result by more than rounding
    casts: bool  # it repeats what FSDP casts on its trainer

    def __str__(self) -> str:
        return ", ".join([*self.processors, *self.strengths, *([_CASTS] if self.casts else [])])


def describe(denoisers: Mapping[str, nn.Module], device: torch.device) -> Base:
    """Return the `Base` of these denoisers. This hashes every weight."""
    weights = {tensor.name: Weight(tensor.dtype_name, tensor.digest()) for tensor in base_tensors(denoisers)}
    return Base(digest_of(weights), weights, str(module_settings(denoisers)), platform(device))


def with_digests(base: Base, digests: Mapping[str, str]) -> Base:
    """Return what `describe` would give once these weights have these hashes. Other components' are ignored."""
    weights = {name: weight._replace(digest=digests.get(name, weight.digest)) for name, weight in base.weights.items()}
    pushed = frozenset(digests.keys() & weights.keys())
    return dataclasses.replace(base, digest=digest_of(weights), weights=weights, pushed=pushed)


def identity(components: Mapping[str, nn.Module], device: torch.device) -> dict[str, str]:
    """Return the digest of each component's weights, by its name."""
    return {name: describe({name: module}, device).digest for name, module in components.items()}


def settings_identity(pipeline: Any) -> dict[str, str]:
    """Return a digest of each config and tokenizer, without the place that it was loaded from."""
    digests = {f"the {name}": tokenizer_digest(tokenizer) for name, tokenizer in tokenizers_of(pipeline).items()}
    for name, holder in {"pipeline": pipeline, **vars(pipeline)}.items():
        config = getattr(holder, "config", None)
        if hasattr(config, "to_dict") or isinstance(config, Mapping):
            digests[f"the {name}'s config"] = _settings_digest(config)
    return digests


def tokenizers_of(pipeline: Any) -> dict[str, Any]:
    """Return a pipeline's tokenizers by component, with any that a processor holds."""
    inner = {name: getattr(component, "tokenizer", component) for name, component in vars(pipeline).items()}
    return {name: component for name, component in inner.items() if hasattr(component, "get_vocab")}


def tokenizer_digest(tokenizer: Any) -> str:
    """Return a digest of a tokenizer's vocabulary, rules and options."""
    options = ("model_max_length", "padding_side", "truncation_side", "special_tokens_map", "chat_template")
    settings = {name: getattr(tokenizer, name, None) for name in options}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}  # each call sets those two
    else:
        rules = tokenizer.get_vocab()
    return xxhash.xxh3_128_hexdigest(json.dumps([settings, rules], sort_keys=True, default=str).encode())


def record(denoisers: Mapping[str, nn.Module], base: Base, layout: str) -> BaseRecord:
    """Return the record of the denoisers' weights that a checkpoint keeps. `base` is their description."""
    weights = {}
    for tensor in base_tensors(denoisers):
        if digest := base.weights[tensor.name].digest:
            weights[tensor.name] = Sketch.of(tensor.stored, digest)
    return BaseRecord(layout, weights)


def module_settings(denoisers: Mapping[str, nn.Module]) -> ModuleSettings:
    """Read the denoisers' present settings."""
    processors, scales, freeu, casts = set(), [], [], False
    for denoiser in denoisers.values():
        for module in modules_in(denoiser):
            processor = module.__dict__.get("processor") or module._modules.get("processor")
            if processor is not None:
                backend = getattr(getattr(processor, "_attention_backend", None), "value", "native")
                processors.add(type(processor).__name__ + ("" if backend == "native" else f" on {backend}"))
            casts = casts or installed_on(module) != NO_CASTS
            if "to_k_ip" in module._modules:
                scales.append(str(module.scale))
            if module.__dict__.get("s1"):
                freeu.append(f"s1={module.s1} s2={module.s2} b1={module.b1} b2={module.b2}")
    strengths = []
    for name, by_layer in (("IP-Adapters", scales), ("FreeU", freeu)):
        if by_layer:
            strengths.append(f"{name} at {by_layer[0] if len(set(by_layer)) == 1 else ' '.join(by_layer)}")
    return ModuleSettings(tuple(sorted(processors)), tuple(strengths), casts)


def model_settings(denoiser: nn.Module) -> dict[str, str]:
    """Describe each thing but weights and casts that decides what a denoiser computes."""
    settings, config = module_settings({"": denoiser}), getattr(innermost(denoiser), "config", {})
    fused = any(module.__dict__.get("fused_projections") for module in modules_in(denoiser))
    found = {"its attention code": settings.processors, "its strengths": settings.strengths, "fused projections": fused}
    for key, value in config.items() if isinstance(config, Mapping) else ():
        if not key.startswith("_"):
            found[f"its config's {key}"] = value
    return {key: json.dumps(value, sort_keys=True, default=_plain) for key, value in found.items()}


def repeats_casts(base: Base | None) -> bool:
    """Return whether the engine that had this base made the casts of its trainer's mixed-precision policy."""
    return base is not None and _CASTS in base.attention


def platform(device: torch.device) -> str:
    """Return the kind of device and the releases of torch and diffusers, as `Base.platform` records them."""
    import diffusers

    return f"{device.type} with torch {torch.__version__} and diffusers {diffusers.__version__}"


def digest_of(weights: Mapping[str, Weight]) -> str:
    """Return one digest of all the weights that a checkpoint would hold."""
    stored = sorted((name, weight.dtype, weight.digest) for name, weight in weights.items() if weight.digest)
    return xxhash.xxh3_128_hexdigest(json.dumps(stored).encode())


def _settings_digest(config: Any) -> str:
    def public(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {str(name): public(item) for name, item in value.items() if not str(name).startswith("_")}

    settings = public(config.to_dict() if hasattr(config, "to_dict") else config)
    return xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True, default=_plain).encode())


def _plain(value: Any) -> Any:
    """Return a value that JSON can hold. A repr will not do, as an address in it differs between processes."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, torch.dtype) else type(value).__name__
