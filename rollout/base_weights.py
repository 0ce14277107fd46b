"""Describing denoisers' base weights, in the same way on the engine and on a trainer, whatever wraps or shards them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from rollout.policy import Base, Weight
from weightsync.base_record import BaseRecord, Sketch
from weightsync.base_tensors import base_tensors


def describe(denoisers: Mapping[str, nn.Module], device: torch.device) -> Base:
    weights = {tensor.name: Weight(tensor.dtype_name, tensor.digest()) for tensor in base_tensors(denoisers)}
    return Base(_digest(weights), weights, attention(denoisers), platform(device))


def following(base: Base, digests: Mapping[str, str]) -> Base:
    """What `describe` would give once these weights have these hashes. Other components' are passed over."""
    weights = {name: one._replace(digest=digests.get(name, one.digest)) for name, one in base.weights.items()}
    pushed = frozenset(digests.keys() & weights.keys())
    return dataclasses.replace(base, digest=_digest(weights), weights=weights, pushed=pushed)


def identity(components: Mapping[str, nn.Module], device: torch.device) -> dict[str, str]:
    """Each one's own digest."""
    return {name: describe({name: module}, device).digest for name, module in components.items()}


def settings_identity(pipeline: Any) -> dict[str, str]:
    """A digest of each config and tokenizer, without the place that it was loaded from."""
    found = {f"the {name}": tokenizer_digest(one) for name, one in tokenizers_of(pipeline).items()}
    for name, holder in {"pipeline": pipeline, **vars(pipeline)}.items():
        config = getattr(holder, "config", None)
        if hasattr(config, "to_dict") or isinstance(config, Mapping):
            found[f"the {name}'s config"] = _settings_digest(config)
    return found


def tokenizers_of(pipeline: Any) -> dict[str, Any]:
    """By component. A processor holds one."""
    inner = {name: getattr(one, "tokenizer", one) for name, one in vars(pipeline).items()}
    return {name: one for name, one in inner.items() if hasattr(one, "get_vocab")}


def tokenizer_digest(tokenizer: Any) -> str:
    """A digest of its vocabulary, rules and options."""
    options = ("model_max_length", "padding_side", "truncation_side", "special_tokens_map", "chat_template")
    settings = {name: getattr(tokenizer, name, None) for name in options}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}  # each call sets those two
    else:
        rules = tokenizer.get_vocab()
    return xxhash.xxh3_128_hexdigest(json.dumps([settings, rules], sort_keys=True, default=str).encode())


def _settings_digest(config: Any) -> str:
    def public(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {str(name): public(one) for name, one in value.items() if not str(name).startswith("_")}

    settings = public(config.to_dict() if hasattr(config, "to_dict") else config)
    return xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True, default=_plain).encode())


def _plain(value: Any) -> Any:
    """For JSON. The repr of an unknown object may hold its address, which differs between processes."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, torch.dtype) else type(value).__name__


def record(denoisers: Mapping[str, nn.Module], base: Base, layout: str) -> BaseRecord:
    """`base` is their description."""
    weights = {}
    for tensor in base_tensors(denoisers):
        if digest := base.weights[tensor.name].digest:
            weights[tensor.name] = Sketch.of(tensor.stored, digest)
    return BaseRecord(layout, weights)


def attention(denoisers: Mapping[str, nn.Module]) -> str:
    """The attention processors, with any back end that was set on them."""
    found = set()
    for denoiser in denoisers.values():
        for module in denoiser.modules():
            if (processor := module.__dict__.get("processor")) is not None:
                backend = getattr(getattr(processor, "_attention_backend", None), "value", "native")
                found.add(type(processor).__name__ + ("" if backend == "native" else f" on {backend}"))
    return ", ".join(sorted(found))


def platform(device: torch.device) -> str:
    import diffusers

    return f"{device.type} with torch {torch.__version__} and diffusers {diffusers.__version__}"


def _digest(weights: Mapping[str, Weight]) -> str:
    stored = sorted((name, weight.dtype, weight.digest) for name, weight in weights.items() if weight.digest)
    return xxhash.xxh3_128_hexdigest(json.dumps(stored).encode())
