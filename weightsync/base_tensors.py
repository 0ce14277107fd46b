"""A model's weights but LoRA's, named and hashed alike on an engine and a trainer, whatever wraps or shards them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from lora import fsdp
from lora.names import joined, unwrapped
from lora.peft.layers import idle_versions
from lora.placement import offloaded_tensor

_PEFT_WRAPPERS = ("base_layer", "original_module")
_PEFT_COPY = re.compile(r"(?<![^.])modules_to_save\.[^.]+")


class BaseTensor(NamedTuple):
    name: str  # as the engine has it, from its component on
    dtype: torch.dtype  # as a forward pass sees it
    trained: bool
    stored: Any  # a tensor, or None if no checkpoint holds it
    module: nn.Module

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.dtype)

    @property
    def attribute(self) -> str:
        """Its name in its own module."""
        return self.name.rpartition(".")[2]

    @property
    def is_buffer(self) -> bool:
        return self.attribute in self.module._buffers

    def digest(self) -> str | None:
        """This reads every byte, and under FSDP2 gathers them."""
        if self.stored is None:
            return None
        tensor = self.stored.detach()
        if hasattr(tensor, "full_tensor"):
            tensor = fsdp.whole(tensor)
        return digest_of(tensor.to(self.dtype))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def hasher_for(shape: Sequence[int]) -> "xxhash.xxh3_64":
    """Fed a tensor's bytes in order, it gives that tensor's digest."""
    return xxhash.xxh3_64(str(tuple(shape)).encode())


def digest_of(tensor: Tensor) -> str:
    hasher = hasher_for(tensor.shape)
    for plain in _plain(tensor):
        hasher.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def base_name(path: str) -> str:
    """A module's or a tensor's name as it reads with no wrapper of torch's or PEFT's."""
    parts = _PEFT_COPY.sub("", unwrapped(path)).split(".")
    return joined(*(part for part in parts if part not in _PEFT_WRAPPERS))


def is_loras(module_name: str) -> bool:
    return any(part.startswith("lora_") for part in module_name.split("."))


def base_tensors(components: Mapping[str, nn.Module], *, aliases: bool = False) -> Iterator[BaseTensor]:
    """Every parameter and buffer but LoRA's. No value is read, and no collective is involved.

    With `aliases`, a module that has several names is listed under each. Where PEFT's `modules_to_save` has copied a
    module, the version that a forward pass uses is listed, under the original's name.
    """
    for component, root in components.items():
        sharded: dict[nn.Module, dict[str, fsdp.ShardedParameter]] = {}
        for (module, name), shard in fsdp.shards_of(root).items():
            sharded.setdefault(module, {})[name] = shard
        idle: set[str] = set()
        for path, module in innermost(root).named_modules(remove_duplicate=not aliases):
            idle.update(joined(path, version) for version in idle_versions(module))
            if path.rpartition(".")[0] in idle:
                idle.add(path)
            name = base_name(path)
            if not (is_loras(name) or path in idle):
                yield from _own_tensors(f"{component}.{name}" if name else component, module, sharded.get(module, {}))


def innermost(denoiser: nn.Module) -> nn.Module:
    """The diffusers model inside any wrappers."""
    models = (module for module in denoiser.modules() if isinstance(getattr(type(module), "dtype", None), property))
    return next(models, denoiser)


def _own_tensors(path: str, module: nn.Module, shards: Mapping[str, fsdp.ShardedParameter]) -> Iterator[BaseTensor]:
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, "", keep_vars=True)  # which has a quantised layer's scales too
    for name, shard in shards.items():
        whole = own.get(name, shard.local) if shard.distributed is None else shard.distributed
        yield BaseTensor(f"{path}.{name}", shard.dtype, shard.trained, whole, module)
    for name, tensor in own.items():
        if isinstance(tensor, Tensor) and name not in shards and name != "_flat_param":
            stored = offloaded_tensor(module, name) if tensor.is_meta else tensor
            yield BaseTensor(f"{path}.{name}", tensor.dtype, tensor.requires_grad, stored, module)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in own:
            yield BaseTensor(f"{path}.{name}", buffer.dtype, False, None, module)


def _plain(tensor: Any) -> Iterator[Tensor]:
    """A quantised weight is several plain tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    else:
        yield tensor.as_subclass(Tensor)
