"""PyTorch's linear and convolution layers, in PEFT's arithmetic."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lora.buffer.weights import LoraWeights
from lora.kinds.kind import LayerKind, Traits, traits_of


def _is_transposed(module: nn.Module) -> bool:
    """Return whether a module is transformers' Conv1D, a linear layer that stores (inputs, outputs)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


class Linear(LayerKind):
    """`nn.Linear`, and transformers' Conv1D."""

    manages_placement = True

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear) or _is_transposed(module)

    def shape(self, module: Any) -> tuple[int, ...]:
        return (module.nf, module.nx) if _is_transposed(module) else (module.out_features, module.in_features)


class LinearTraits(Traits):
    """The traits of a linear layer, which supports DoRA."""

    supports_dora = True

    def takes_dense(self, module: Any) -> bool:
        return not _is_transposed(module)

    def dora_norms(
        self, module: Any, x: torch.Tensor, weight: torch.Tensor, lora: LoraWeights, scale: float | torch.Tensor
    ) -> torch.Tensor:
        eye = torch.eye(lora.down.shape[1], device=x.device, dtype=lora.down.dtype)
        product = self.kind.delta(module, eye, lora.down, lora.up, lora.bias).T.to(x.dtype)
        weight = (weight.T if _is_transposed(module) else weight).to(x.dtype)
        if lora.span:
            weight = lora.span.rows(weight)
        adapted = weight + scale * product
        return torch.linalg.norm(adapted, dim=1).to(adapted.dtype)


class Convolution(LayerKind):
    """PyTorch's convolutions in one, two and three dimensions."""

    manages_placement = True

    def matches(self, module: nn.Module) -> bool:
        # A subclass with its own forward, such as a causal convolution, pads or caches in ways that we cannot see.
        return any(
            isinstance(module, plain) and type(module).forward is plain.forward
            for plain in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
        )

    def shape(self, module: Any) -> tuple[int, ...]:
        return (module.out_channels, module.in_channels, *module.kernel_size)

    def delta(
        self, module: Any, x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[down.dim() - 3]
        padding = module.padding
        if module.padding_mode != "zeros":
            x, padding = functional.pad(x, module._reversed_padding_repeated_twice, mode=module.padding_mode), 0
        hidden = convolve(x, down, None, module.stride, padding, module.dilation)
        return convolve(hidden, up, bias, groups=module.groups)


class ConvolutionTraits(Traits):
    """The traits of a convolution, whose features come before its positions."""

    features_last = False
    supports_dora = True

    def takes_dense(self, module: Any) -> bool:
        return module.groups == 1

    def product(self, module: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return module._conv_forward(x, weight.reshape(len(weight), *self.kind.shape(module)[1:]), None)

    def up_shape(self, module: Any, outputs: int, rank: int) -> tuple[int, ...]:
        return super().up_shape(module, outputs, rank // module.groups)

    def dora_norms(
        self, module: Any, x: torch.Tensor, weight: torch.Tensor, lora: LoraWeights, scale: float | torch.Tensor
    ) -> torch.Tensor:
        if lora.span:
            weight = lora.span.rows(weight)
        rank = len(lora.down)
        product = torch.mm(lora.up.view(-1, rank), lora.down.view(rank, -1)).reshape(weight.shape)
        return (weight + scale * product).norm(p=2, dim=tuple(range(1, weight.dim())), keepdim=True).flatten()


traits_of.register(Linear, LinearTraits)
traits_of.register(Convolution, ConvolutionTraits)
