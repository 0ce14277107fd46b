"""Quantised weights. All that leans on bitsandbytes, GGUF, quanto and torchao is here, and imports them only in use.

The predicates read no values, so a model may be asleep, offloaded, on the meta device or not yet packed.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")  # of vLLM, transformers and ComfyUI
_QUANTISERS = ("weight_qtype", "weight_quantizer", "weight_fake_quantizer")  # of quanto, ModelOpt and torchao's QAT


def is_quantised(module: nn.Module, name: str) -> bool:
    """Return whether the layer computes with other values than the stored tensor's, so nothing can be added to it."""
    tensor = _stored(module, name)
    if name == "weight":
        if _is_bitsandbytes(module) or _has_own_scheme(module) or _has_any(module, _QUANTISERS):
            return True
        if tensor is None:  # it is kept under another name
            return isinstance(module, nn.Linear)
    if tensor is None:
        return False
    if _is_wrapper(tensor) or _is_gguf(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    return tensor.dtype.itemsize == 1 and (_may_hold_scale(module) or not _is_recast(module))


def holds_codes(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is quantised, as far as can be told without its layer."""
    packed = type(tensor).__name__ in ("Params4bit", "Int8Params")  # of bitsandbytes
    return tensor.is_quantized or packed or _is_wrapper(tensor) or _is_gguf(tensor)


def can_dequantise(module: nn.Module, name: str) -> bool:
    """Return whether `dequantised` knows the values, as it does for any tensor that is not quantised."""
    tensor = _stored(module, name)
    if tensor is None or (name == "weight" and _has_own_scheme(module)):
        return False
    if _is_gguf(tensor) or (name == "weight" and _is_bitsandbytes(module)):
        return True
    if _is_wrapper(tensor):
        return type(tensor).dequantize is not torch.Tensor.dequantize
    return tensor.is_floating_point() and (tensor.dtype.itemsize > 1 or not _may_hold_scale(module))


def quantises_activations(module: nn.Module) -> bool:
    """Return whether quanto's hooks clip the layer's input and output to ranges measured without the adapter."""
    return getattr(module, "activation_qtype", None) is not None


def rounds_each_adapter(module: nn.Module) -> bool:
    """Return whether PEFT rounds each adapter's output to the layer's dtype, rather than only their sum."""
    return _is_bitsandbytes(module)


def factor_dtype(module: nn.Module, own: torch.dtype) -> torch.dtype | None:
    """Return the dtype that diffusers gives a file's factors of dtype `own`, or None if the weight's dtype decides."""
    if _is_bitsandbytes(module) and hasattr(module, "state"):
        return own
    return getattr(module, "compute_dtype", None) if isinstance(module, nn.Linear) else None


def dequantised(module: Any, name: str, tensor: Any, offloaded: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return the values of `tensor`, the module's `name`. A layer that rounds it anew in each call has them unrounded.

    `offloaded` is what an offload hook holds of the module's state dict.
    """
    if _is_wrapper(tensor):
        return tensor.dequantize()
    if _is_gguf(tensor):
        from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

        return dequantize_gguf_tensor(tensor).to(getattr(module, "compute_dtype", None))
    if name == "weight" and _is_bitsandbytes(module):
        return _from_8_bits(module, tensor, offloaded) if hasattr(module, "state") else _from_4_bits(module, tensor)
    return tensor


def _from_8_bits(module: Any, weight: Any, offloaded: Mapping[str, torch.Tensor]) -> torch.Tensor:
    from bitsandbytes import functional

    if weight.is_floating_point():
        return weight.data
    scales = getattr(weight, "SCB", None)
    if scales is None:  # the first call moves them
        scales = offloaded["SCB"] if module.state.SCB is None else module.state.SCB
    return functional.int8_vectorwise_dequant(weight.data.to(scales.device), scales)


def _from_4_bits(module: Any, weight: Any) -> torch.Tensor:
    from bitsandbytes import functional

    state = getattr(weight, "quant_state", None) or module.quant_state
    if state is None:
        return weight.data
    codes = weight.data.to(state.absmax.device)
    if getattr(state, "packing_format_for_cpu", False):  # a CPU with AVX-512 BF16 reorders codes and scales
        state = copy.copy(state)
        state.original_nested = False  # or the scales would be rounded once more
        codes, state = functional._convert_weight_packed_for_cpu_inverse(codes, state)
        state.absmax = state.absmax.T.flatten().float()
    return functional.dequantize_4bit(codes, state)


def _stored(module: nn.Module, name: str) -> torch.Tensor | None:
    tensor = module._parameters.get(name, module._buffers.get(name))
    return getattr(tensor, "_local_tensor", tensor)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Return whether a tensor looks like floats but holds codes and scales, as torchao's and quanto's weights do."""
    held = getattr(tensor, "_local_tensor", tensor)  # a DTensor holds a plain shard
    return hasattr(type(held), "__tensor_flatten__")  # torch.compile does not find it on the instance


def _is_gguf(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "GGUFParameter"


def _is_bitsandbytes(module: nn.Module) -> bool:
    """Recognise a bitsandbytes layer by its class, since sharding and offloading can leave it a plain parameter."""
    return any(cls.__name__ in ("Linear4bit", "Linear8bitLt") for cls in type(module).__mro__)


def _has_own_scheme(module: nn.Module) -> bool:
    """Return whether only the layer knows what its weight means: it has scales, or one of vLLM's methods."""
    method = getattr(module, "quant_method", None)
    if hasattr(method, "apply") and not any("Unquantized" in cls.__name__ for cls in type(method).__mro__):
        return True
    return _has_any(module, _SCALES)


def _has_any(module: nn.Module, names: tuple[str, ...]) -> bool:
    return any(getattr(module, name, None) is not None for name in names)


def _may_hold_scale(module: nn.Module) -> bool:
    """Return whether a layer with an 8-bit float weight has anything that could be its scale."""
    if not isinstance(module, nn.Linear):
        return False
    names = [*module._parameters, *module._buffers, *module._modules]
    names += [name for name, value in vars(module).items() if "scale" in name or isinstance(value, torch.Tensor)]
    return any(name not in ("weight", "bias") for name in names)


def _is_recast(module: nn.Module) -> bool:
    """Return whether diffusers' layerwise casting widens the stored tensor for each call."""
    registry = module.__dict__.get("_diffusers_hook")
    return registry is not None and "layerwise_casting" in registry.hooks
