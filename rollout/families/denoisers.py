"""A pipeline's denoisers as a family calls them, on the engine and on the trainer alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lora.placement import execution_device


class Denoisers:
    """Calls go through whatever wraps a model: DDP, FSDP2, PEFT or torch.compile."""

    def __init__(
        self, pipeline: Any, names: Sequence[str], device: torch.device | None = None, *, compile: bool = False
    ) -> None:
        found = {name: module for name in names if isinstance(module := getattr(pipeline, name, None), nn.Module)}
        if not found and isinstance(pipeline, nn.Module):
            found = {names[0]: pipeline}
        if not found:
            raise ValueError(f"the {type(pipeline).__name__} has no {' or '.join(names)} to predict with")
        self.device = device or execution_device(next(iter(found.values()))) or torch.device("cpu")
        self._dtypes = {name: _dtype_of(module) for name, module in found.items()}
        self.modules: dict[str, Any] = {
            name: torch.compile(module) if compile else module for name, module in found.items()
        }

    def dtype(self, name: str) -> torch.dtype:
        return self._dtypes[self._present(name)]

    def __call__(self, name: str, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The first output of the denoiser `name`."""
        return self.modules[self._present(name)](*args, **kwargs, return_dict=False)[0]

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host tensor on the device, without waiting for the device."""
        return tensor.to(self.device, non_blocking=True)

    def _present(self, name: str) -> str:
        if name not in self.modules:
            raise ValueError(f"this step needs the pipeline's {name}, which it does not have")
        return name


def _dtype_of(model: nn.Module) -> torch.dtype:
    # Under FSDP2's mixed precision, the stored dtype is not the one computed in.
    if hasattr(model, "_get_fsdp_state") and (dtype := model._get_fsdp_state()._mp_policy.param_dtype):  # type: ignore[operator]
        return dtype
    # diffusers' own answer knows of fp8 storage and of layers kept in float32.
    for module in model.modules():
        if isinstance(getattr(type(module), "dtype", None), property):
            return module.dtype  # type: ignore[return-value]
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
