"""What a stock pipeline's call needs around it, to depend on its request alone and to leave nothing behind."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_BY_SIZE = (torch.randn, torch.rand, torch.randint, torch.normal)


class SeededDraws(TorchFunctionMode):
    """Gives `generator` to this thread's draws that name none, such as those of SD3's ControlNet pipeline.

    Seeding torch's global generator instead would disturb a trainer in the same process.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn_like and kwargs.get("generator") is None:
            like = args[0]
            func, args, kwargs = torch.randn, (like.shape,), {"dtype": like.dtype, "device": like.device} | kwargs
        if func not in _BY_SIZE or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        if any(isinstance(one, torch.Tensor) for one in (*args, *kwargs.values())):  # it is drawn where that tensor is
            return func(*args, **kwargs)
        drawn = func(*args, **kwargs | {"generator": self._generator, "device": "cpu"})
        return drawn.to(kwargs.get("device") or torch.get_default_device())


@contextlib.contextmanager
def processors_kept(denoisers: Iterable[nn.Module]) -> Iterator[None]:
    """A PAG pipeline swaps attention processors, and puts them back only if it runs to its end."""
    layers: list[Any] = [one for denoiser in denoisers for one in denoiser.modules() if hasattr(one, "set_processor")]
    before = [layer.processor for layer in layers]
    try:
        yield
    finally:
        for layer, processor in zip(layers, before, strict=True):
            if layer.processor is not processor:
                layer.set_processor(processor)


@contextlib.contextmanager
def latents_cast_for(vae: nn.Module | None) -> Iterator[None]:
    """SDXL's pipelines widen their latents only as they widen the VAE, and so fail on one that is float32 already."""
    with contextlib.ExitStack() as stack:
        if first := getattr(vae, "post_quant_conv", None):
            stack.enter_context(first.register_forward_pre_hook(_in_its_dtype))
        yield


def _in_its_dtype(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    widen = next(layer.parameters()).dtype == torch.float32
    return (inputs[0].float(), *inputs[1:]) if widen else inputs
