"""Describing denoisers' base weights, in the same way on the engine and on a trainer, whatever wraps or shards them."""

import dataclasses
import json
from collections.abc import Mapping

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
