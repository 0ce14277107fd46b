"""Describing denoisers' base weights, in the same way on the engine and on a trainer, whatever wraps or shards them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from lora import fsdp
from lora.names import unwrapped
from lora.placement import offloaded_tensor
from rollout.policy import Base, Weight
from weightsync.base_record import BaseRecord, Sketch

_PEFT_WRAPPERS = ("base_layer", "original_module")


class BaseTensor(NamedTuple):
    name: str  # as the engine has it, from its component on
    dtype: torch.dtype  # as a forward pass sees it
    trained: bool
    stored: Any  # a tensor, or None if no checkpoint holds it

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def described(self) -> Weight:
        """This reads every byte, and under FSDP2 gathers them."""
        if self.stored is None:
            return Weight(self.dtype_name, None)
        tensor = self.stored.detach()
        if hasattr(tensor, "full_tensor"):
            tensor = fsdp.whole(tensor)
        hasher = xxhash.xxh3_64(str(tuple(tensor.shape)).encode())
        for plain in _plain(tensor.to(self.dtype)):
            hasher.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return Weight(self.dtype_name, hasher.hexdigest())


def describe(denoisers: Mapping[str, nn.Module], device: torch.device) -> Base:
    weights = {tensor.name: tensor.described() for tensor in base_tensors(denoisers)}
    stored = sorted((name, weight.dtype, weight.digest) for name, weight in weights.items() if weight.digest)
    return Base(xxhash.xxh3_128_hexdigest(json.dumps(stored).encode()), weights, attention(denoisers), platform(device))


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


def base_tensors(denoisers: Mapping[str, nn.Module]) -> Iterator[BaseTensor]:
    """Every parameter and buffer but LoRA's. No value is read, and no collective is involved."""
    for component, denoiser in denoisers.items():
        sharded: dict[nn.Module, dict[str, fsdp.Shard]] = {}
        for (module, name), shard in fsdp.shards_of(denoiser).items():
            sharded.setdefault(module, {})[name] = shard
        for path, module in innermost(denoiser).named_modules():
            parts = [part for part in unwrapped(path).split(".") if part and part not in _PEFT_WRAPPERS]
            if not any(part.startswith("lora_") for part in parts):
                yield from _own_tensors(".".join([component, *parts]), module, sharded.get(module, {}))


def innermost(denoiser: nn.Module) -> nn.Module:
    """The diffusers model inside any wrappers."""
    models = (module for module in denoiser.modules() if isinstance(getattr(type(module), "dtype", None), property))
    return next(models, denoiser)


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


def _own_tensors(path: str, module: nn.Module, shards: Mapping[str, fsdp.Shard]) -> Iterator[BaseTensor]:
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, "", keep_vars=True)  # which has a quantised layer's scales too
    for name, shard in shards.items():
        whole = own.get(name, shard.local) if shard.distributed is None else shard.distributed
        yield BaseTensor(f"{path}.{name}", shard.dtype, shard.trained, whole)
    for name, tensor in own.items():
        if isinstance(tensor, Tensor) and name not in shards and name != "_flat_param":
            stored = offloaded_tensor(module, name) if tensor.is_meta else tensor
            yield BaseTensor(f"{path}.{name}", tensor.dtype, tensor.requires_grad, stored)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in own:
            yield BaseTensor(f"{path}.{name}", buffer.dtype, False, None)


def _plain(tensor: Any) -> Iterator[Tensor]:
    """A quantised weight is several plain tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    else:
        yield tensor.as_subclass(Tensor)
