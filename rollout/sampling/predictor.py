"""The guided prediction for one batch. The engine and `replay` both go through it, and so through the same code."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rollout.families import Denoisers, Family
from rollout.sampling.checkpointing import recomputing_in
from rollout.sampling.folding import folding
from rollout.sampling.invariance import Surveys, by_row
from rollout.sampling.spec import Conditioning, SamplingSpec


@dataclass(frozen=True)
class Predictor:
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

    def once_each(self, latents: Tensor, timesteps: Tensor, keys: Sequence[Hashable]) -> Tensor:
        """Rows with equal keys have equal inputs, and share one prediction."""
        distinct = list(dict.fromkeys(keys))
        if len(distinct) == len(keys):
            return self(latents, timesteps)
        firsts = [keys.index(key) for key in distinct]
        once = replace(self, conditionings=[self.conditionings[row] for row in firsts])
        prediction = once(torch.stack([latents[row] for row in firsts]), timesteps[firsts])
        return torch.stack([prediction[distinct.index(key)] for key in keys])

    @functools.cached_property
    def conditioning(self) -> Conditioning:
        """The rows' as one batch, on the device."""
        batch = self.family.collate(self.conditionings)
        return {name: one if name.startswith("host_") else self.denoisers.upload(one) for name, one in batch.items()}


@contextlib.contextmanager
def _rowwise(spec: SamplingSpec, denoisers: Denoisers, surveys: Surveys | None = None) -> Iterator[None]:
    """Compiled code has kernels of its own, so a batch-invariant pass goes round it."""
    eager = spec.batch_invariant and denoisers.compiled
    stance = torch.compiler.set_stance("force_eager") if eager else contextlib.nullcontext()
    # A row is a matrix already, and a hook would have compiled code compiled again.
    factors, layers = denoisers.frozen_factors, denoisers.trained_layers
    plain = (factors or layers) and not (spec.batch_invariant or denoisers.compiled)
    folded = folding(factors, layers) if plain else contextlib.nullcontext()
    with stance, by_row(spec.batch_invariant, surveys), folded:
        yield


@contextlib.contextmanager
def _recomputing(spec: SamplingSpec, denoisers: Denoisers) -> Iterator[None]:
    """A checkpoint restores autocast by itself."""
    with spec.precision.installed(denoisers.device), _rowwise(spec, denoisers):
        yield
