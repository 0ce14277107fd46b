"""The guided prediction for one batch. The engine and `replay` both go through it, so that they round alike.

`linear` flattens a strided input into a matrix only if its weight requires grad, and otherwise takes a batched kernel.
A stack's lower adapters are frozen on an engine and on some trainers, so both sides flatten them. Base weights are
always frozen on an engine, so a trainer that trains them takes its values from the batched kernel.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lora.kinds.kind import foldable
from lora.peft.layers import lora_factors, selected_loras
from rollout.families import Denoisers, Family
from rollout.sampling.checkpointing import recomputing_in
from rollout.sampling.invariance import Surveys, by_row
from rollout.sampling.spec import Conditioning, SamplingSpec


@dataclass(frozen=True)
class Predictor:
    """A family's `predict` for one batch, under the precision and batch invariance of its spec."""

    family: Family
    denoisers: Denoisers
    spec: SamplingSpec
    conditionings: Sequence[Conditioning]  # one for each row
    surveys: Surveys | None = None  # of earlier calls of these denoisers

    def __call__(self, latents: Tensor, timesteps: Tensor) -> Tensor:
        conditioning, spec = self.conditioning, self.spec
        with contextlib.ExitStack() as stack:
            if torch.is_grad_enabled():
                stack.enter_context(recomputing_in(functools.partial(_recomputing, spec, self.denoisers)))
            stack.enter_context(spec.precision.autocasting(self.denoisers.device))
            stack.enter_context(_rowwise(spec, self.denoisers, self.surveys))
            return self.family.predict(self.denoisers, latents, timesteps, conditioning, spec.settings)

    def predict_distinct(self, latents: Tensor, timesteps: Tensor, keys: Sequence[Hashable]) -> Tensor:
        """Predict once for each distinct key. Rows with equal keys have equal inputs, and share the result."""
        distinct = list(dict.fromkeys(keys))
        if len(distinct) == len(keys):
            return self(latents, timesteps)
        firsts = [keys.index(key) for key in distinct]
        deduplicated = replace(self, conditionings=[self.conditionings[row] for row in firsts])
        prediction = deduplicated(torch.stack([latents[row] for row in firsts]), timesteps[firsts])
        return torch.stack([prediction[distinct.index(key)] for key in keys])

    @functools.cached_property
    def conditioning(self) -> Conditioning:
        """The rows' conditioning as one batch, on the device."""
        batch = self.family.collate(self.conditionings)
        return {
            name: value if name.startswith("host_") else self.denoisers.upload(value) for name, value in batch.items()
        }


def frozen_factors(models: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the linear A of each adapter that is on and frozen."""
    factors = []
    for model in models:
        factors += [lora_factors(layer, name)[0] for layer, name in selected_loras(model)]
    return [factor for factor in factors if isinstance(factor, nn.Linear) and not _is_trained(factor)]


def trained_layers(models: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the plain linear layers, LoRA's aside, that are trained or whose weight FSDP1 has taken away."""
    layers = []
    for model in models:
        for name, layer in model.named_modules():
            # Offloading and layerwise casting replace a layer's `forward`, and put its weight away as that ends.
            plain = type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)
            if plain and ".lora_" not in name and (_is_trained(layer) or not hasattr(layer, "weight")):
                layers.append(layer)
    return layers


def _is_trained(factor: nn.Module) -> bool:
    """Return whether a layer is trained, or False while FSDP1 has its weight. Folding for a trained one is harmless."""
    return hasattr(factor, "weight") and bool(factor.weight.requires_grad)


@contextlib.contextmanager
def _flattening_inputs(factors: Sequence[nn.Module], layers: Sequence[nn.Module]) -> Iterator[None]:
    """Hook frozen factors and trained layers so that each takes the same kernel on an engine and a trainer."""
    with contextlib.ExitStack() as stack:
        for factor in factors:
            stack.enter_context(factor.register_forward_pre_hook(_flatten_input))
        for layer in layers:  # ahead of any hook that reads the output, or that shards the weight again
            stack.enter_context(layer.register_forward_hook(_as_frozen, prepend=True))
        yield


def _flatten_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return foldable(*inputs)


def _as_frozen(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Return the frozen layer's values, with the trained one's gradients. Only a strided input runs it twice."""
    if not inputs or inputs[0].dim() < 3 or inputs[0].is_contiguous() or not layer.weight.requires_grad:
        return output
    with torch.no_grad():
        frozen = functional.linear(inputs[0], layer.weight.detach(), layer.bias)
    return frozen + (output - output.detach())


@contextlib.contextmanager
def _rowwise(spec: SamplingSpec, denoisers: Denoisers, surveys: Surveys | None = None) -> Iterator[None]:
    """Choose the kernels of a pass. A batch-invariant one runs eagerly, as compiled code has kernels of its own."""
    eager = spec.batch_invariant and denoisers.compiled
    stance = torch.compiler.set_stance("force_eager") if eager else contextlib.nullcontext()
    # A row is a matrix already, and a hook would have compiled code compiled again.
    factors, layers = denoisers.frozen_factors, denoisers.trained_layers
    needs_hooks = (factors or layers) and not (spec.batch_invariant or denoisers.compiled)
    flattening = _flattening_inputs(factors, layers) if needs_hooks else contextlib.nullcontext()
    with stance, by_row(spec.batch_invariant, surveys), flattening:
        yield


@contextlib.contextmanager
def _recomputing(spec: SamplingSpec, denoisers: Denoisers) -> Iterator[None]:
    """Restore a pass's settings for a checkpoint's recomputation. The checkpoint restores autocast by itself."""
    with spec.precision.installed(denoisers.device), _rowwise(spec, denoisers):
        yield
