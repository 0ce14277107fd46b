"""Making PEFT's frozen factors round as its trained ones do.

`linear` folds a strided input into a matrix only if its weight requires grad, and otherwise takes a batched kernel. A
stack's lower adapters are frozen on an engine and on some trainers, so both sides fold for them.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from lora.formats import live
from lora.kinds.kind import foldable


def frozen_factors(models: Iterable[nn.Module]) -> list[nn.Module]:
    """The linear A of each adapter that is on and frozen."""
    found = []
    for model in models:
        for layer in live.layers_with(model, None):
            found += [live.factors_of(layer, name)[0] for name in layer.active_adapters if name in layer.lora_A]
    return [factor for factor in found if isinstance(factor, nn.Linear) and not _is_trained(factor)]


def _is_trained(factor: nn.Module) -> bool:
    """FSDP1 may have taken its weight away until the forward pass. Folding for a trained one is harmless."""
    return hasattr(factor, "weight") and bool(factor.weight.requires_grad)


@contextlib.contextmanager
def folding(factors: Sequence[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for factor in factors:
            stack.enter_context(factor.register_forward_pre_hook(_fold))
        yield


def _fold(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return foldable(*inputs)
