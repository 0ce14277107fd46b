"""Making a linear layer round alike on an engine and a trainer, whichever of them has it frozen.

`linear` folds a strided input into a matrix only if its weight requires grad, and otherwise takes a batched kernel. A
stack's lower adapters are frozen on an engine and on some trainers, so both sides fold for them. Base weights are
always frozen on an engine, so a trainer that trains them takes its values from the batched kernel.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lora.kinds.kind import foldable
from lora.peft.layers import lora_factors, selected_loras


def frozen_factors(models: Iterable[nn.Module]) -> list[nn.Module]:
    """The linear A of each adapter that is on and frozen."""
    found = [lora_factors(layer, name)[0] for model in models for layer, name in selected_loras(model)]
    return [factor for factor in found if isinstance(factor, nn.Linear) and not _is_trained(factor)]


def trained_layers(models: Iterable[nn.Module]) -> list[nn.Module]:
    """The plain linear layers, LoRA's aside, that are trained. So may one be whose weight FSDP1 has taken away."""
    found = []
    for model in models:
        for name, layer in model.named_modules():
            # Offloading and layerwise casting replace a layer's `forward`, and put its weight away as that ends.
            plain = type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)
            if plain and ".lora_" not in name and (_is_trained(layer) or not hasattr(layer, "weight")):
                found.append(layer)
    return found


def _is_trained(factor: nn.Module) -> bool:
    """FSDP1 may have taken its weight away until the forward pass. Folding for a trained one is harmless."""
    return hasattr(factor, "weight") and bool(factor.weight.requires_grad)


@contextlib.contextmanager
def folding(factors: Sequence[nn.Module], layers: Sequence[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for factor in factors:
            stack.enter_context(factor.register_forward_pre_hook(_fold))
        for layer in layers:  # ahead of any hook that reads the output, or that shards the weight again
            stack.enter_context(layer.register_forward_hook(_as_frozen, prepend=True))
        yield


def _fold(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return foldable(*inputs)


def _as_frozen(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """The frozen layer's values, with the trained one's gradients. Only a strided input runs it twice."""
    if not inputs or inputs[0].dim() < 3 or inputs[0].is_contiguous() or not layer.weight.requires_grad:
        return output
    with torch.no_grad():
        frozen = functional.linear(inputs[0], layer.weight.detach(), layer.bias)
    return frozen + (output - output.detach())
