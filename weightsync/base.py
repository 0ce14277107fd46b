"""A model's base weights: named and hashed alike on an engine and a trainer, and recorded in checkpoints."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import xxhash
from torch import Tensor, nn

from lora import fsdp
from lora.names import joined, unwrapped
from lora.peft.layers import idle_versions
from lora.placement import offloaded_tensor

_PEFT_WRAPPERS = ("base_layer", "original_module")
_PEFT_COPY = re.compile(r"(?<![^.])modules_to_save\.[^.]+")
_SKETCH_VALUES = 16
_SKETCH_STRIDE = 2654435761  # a prime, so that the values come from all over a tensor of any shape
_NARROW = (torch.bfloat16, torch.float16)
_DTYPES = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class BaseTensor(NamedTuple):
    """A parameter or a buffer of the base model."""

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
        """Return the tensor's hash, or None if it is not stored. It reads every byte, and gathers any shards."""
        if self.stored is None:
            return None
        with fsdp.unpartitioned([self.stored]):
            tensor = self.stored.detach()
            if hasattr(tensor, "full_tensor"):
                tensor = fsdp.gather_full(tensor)
            return digest_of(tensor.to(self.dtype))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def hasher_for(shape: Sequence[int]) -> "xxhash.xxh3_64":
    """Return a hasher that gives a tensor's digest once it is fed that tensor's bytes in order."""
    return xxhash.xxh3_64(str(tuple(shape)).encode())


def digest_of(tensor: Tensor) -> str:
    """Return the hash of a tensor's shape and bytes."""
    hasher = hasher_for(tensor.shape)
    for plain in _plain(tensor):
        hasher.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def base_name(path: str) -> str:
    """Return a module's or a tensor's name as it reads with no wrapper of torch's or PEFT's."""
    parts = _PEFT_COPY.sub("", unwrapped(path)).split(".")
    return joined(*(part for part in parts if part not in _PEFT_WRAPPERS))


def is_lora_name(module_name: str) -> bool:
    """Tell whether the name is that of a LoRA's module or tensor."""
    return any(part.startswith("lora_") for part in module_name.split("."))


def base_tensors(components: Mapping[str, nn.Module], *, aliases: bool = False) -> Iterator[BaseTensor]:
    """Yield every parameter and buffer but LoRA's. No value is read, and no collective is involved.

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
            if not (is_lora_name(name) or path in idle):
                yield from _own_tensors(f"{component}.{name}" if name else component, module, sharded.get(module, {}))


def innermost(denoiser: nn.Module) -> nn.Module:
    """Return the diffusers model inside any wrappers."""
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
    """Yield the plain tensors that make up this one. A quantised weight has several."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    else:
        yield tensor.as_subclass(Tensor)


class Sketch(NamedTuple):
    """Enough of a weight to recognise it, even in another precision."""

    dtype: str
    shape: list[int]
    digest: str
    values: list[float]  # a few, from fixed places; none if it is quantised, or not floating point

    @classmethod
    def of(cls, tensor: torch.Tensor, digest: str) -> Self:
        values = []
        if tensor.is_floating_point() and tensor.numel() and not hasattr(tensor, "__tensor_flatten__"):
            places = [number * _SKETCH_STRIDE % tensor.numel() for number in range(_SKETCH_VALUES)]
            values = tensor.detach().reshape(-1)[places].cpu().double().tolist()
        return cls(dtype_name(tensor.dtype), list(tensor.shape), digest, values)

    def matches(self, other: "Sketch") -> bool:
        """Tell whether both are one weight: to the bit at one precision, and else as far as the coarser can tell."""
        if self.digest == other.digest:
            return True
        if self.shape != other.shape or not (self.values and other.values) or self._precision() == other._precision():
            return False
        formats = [torch.finfo(dtype) for dtype in (*_NARROW, getattr(torch, self.dtype), getattr(torch, other.dtype))]
        relative = max(info.eps for info in formats)
        absolute = max(info.tiny * info.eps for info in formats)
        pairs = zip(self.values, other.values, strict=True)
        return all(math.isclose(*pair, rel_tol=relative, abs_tol=absolute) for pair in pairs)

    def _precision(self) -> tuple[object, ...]:
        """Return the dtype, and which narrow ones hold the values: float32 may have come from a narrower file."""
        values = torch.tensor(self.values, dtype=torch.float64, device="cpu")
        return self.dtype, *(values.to(dtype).double().equal(values) for dtype in _NARROW)


@dataclass(frozen=True)
class BaseRecord:
    """A sketch of each base weight, by which a checkpoint knows the model that it was trained on."""

    layout: str  # back ends, and numbers of ranks, fuse and cut the same weights in different ways
    weights: Mapping[str, Sketch]

    def encode(self) -> dict[str, Any]:
        """Return the record as JSON data. The keys, and the order of each weight's values, are the format."""
        weights = {name: [one.dtype, one.shape, one.digest, one.values] for name, one in self.weights.items()}
        return {"layout": self.layout, "weights": weights}

    @classmethod
    def decode(cls, row: Mapping[str, Any]) -> Self:
        """Read what `encode` wrote."""
        weights = {
            name: Sketch(dtype=dtype, shape=shape, digest=digest, values=values)
            for name, (dtype, shape, digest, values) in dict(row["weights"]).items()
        }
        unknown = {sketch.dtype for sketch in weights.values() if sketch.values} - _DTYPES
        if unknown:
            raise ValueError(f"its base has the unknown dtype {min(unknown)!r}")
        return cls(row["layout"], weights)

    def differences(self, other: "BaseRecord") -> list[str]:
        """Return the names of the weights that differ. Across layouts, only those alike in name and shape count."""
        ours, theirs = self.weights, other.weights
        names = sorted(ours.keys() | theirs.keys())
        shared = [name for name in names if name in ours and name in theirs and ours[name].shape == theirs[name].shape]
        alike = {name for name in shared if ours[name].matches(theirs[name])}
        compared = shared if shared and self.layout != other.layout else names
        return [name for name in compared if name not in alike]
