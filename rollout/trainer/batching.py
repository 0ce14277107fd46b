"""Which of a rollout's samples go through the denoiser together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from lora import fsdp
from rollout.families import Denoisers, family_named
from rollout.policy import Policy
from rollout.result import Rollout, batch_rows, samples_of
from rollout.sampling.spec import Sample, SamplingSpec

_SHAPES = "the shapes of their prompts or images"


def spec_of(sample: Sample) -> SamplingSpec:
    assert sample.spec is not None
    return sample.spec


def newest(rollout: Rollout, rows: Sequence[int]) -> list[int]:
    """Places in `rows` of the samples of the highest version. Of a mixed rollout, no others can be on-policy."""
    policies = [samples_of(rollout)[row].policy for row in rows]
    top = max(policies, key=_recency)
    return [place for place, policy in enumerate(policies) if _computes_alike(policy, top)]


def _computes_alike(one: Policy, other: Policy) -> bool:
    """Another version may have the same values, or differ only in an encoder."""
    same_weights = one.weights_version == other.weights_version or one.base == other.base
    return same_weights and [digest for _, digest in one.versions] == [digest for _, digest in other.versions]


def _recency(policy: Policy) -> tuple[int, list[int]]:
    """A stack is shorter before its policy's first push."""
    versions = [*(version for version, _ in reversed(policy.versions)), policy.weights_version]
    return len(policy.adapters), [-1 if version is None else version for version in versions]


def batches_of(
    denoisers: Denoisers, rollout: Rollout, rows: Sequence[int], rebatch: bool
) -> tuple[list[list[int]], bool]:
    """Places in `rows` for each batch, and whether they are regrouped rather than as the engine ran them.

    Only samples that are exact in their own batch and in no other keep it. The first place may come again in further
    batches, which keep this rank in step with one that has more.
    """
    samples = [samples_of(rollout)[row] for row in rows]
    if not rebatch and any(spec.exact and not spec.batch_invariant for spec in map(spec_of, samples)):
        return batch_rows(rollout, rows), False
    needs = [_needs(sample, rebatch) for sample in samples]
    parts: dict[int, list[int]] = {}  # by their first places
    for place, own in enumerate(needs):
        parts.setdefault(next((first for first in parts if needs[first] == own), place), []).append(place)
    if not has_ranks():
        return list(parts.values()), True
    # Any rank may have drawn input images of several sizes, so those that share a sharded model compare their counts.
    family = family_named(spec_of(samples[0]).family)
    agrees = "image" in family.inputs and is_sharded(denoisers)
    in_step = len(parts) > 1 and (is_sharded(denoisers) or any(map(_broadcasts, denoisers.layers)))
    for place in list(parts)[1:] if in_step else ():
        first, other = needs[0], needs[place]
        unlike = [name for name in first | other if first.get(name) != other.get(name)]
        if unlike != [_SHAPES] or not agrees:
            name = unlike[0]
            raise ValueError(
                f"samples {rows[0]} and {rows[place]} cannot share a batch, as they differ in {name}: "
                f"{first.get(name)!r} and {other.get(name)!r}. Every rank must call this model as "
                "often as the others, so replay each kind in a call of its own"
            )
    idle = most_among_ranks(denoisers, len(parts)) - len(parts) if agrees else 0
    return [*parts.values(), *[[0]] * idle], True


def is_sharded(denoisers: Denoisers) -> bool:
    return any(map(fsdp.process_groups, denoisers.modules.values()))


def most_among_ranks(denoisers: Denoisers, number: int) -> int:
    """The largest `number` among the ranks that the model is sharded over."""
    most = torch.tensor(number, device=denoisers.device)
    for denoiser in denoisers.modules.values():
        for group in fsdp.process_groups(denoiser):
            distributed.all_reduce(most, distributed.ReduceOp.MAX, group)
    return int(most)


def _broadcasts(layer: nn.Module) -> bool:
    """DDP's forward pass involves the other ranks only to broadcast buffers."""
    return isinstance(layer, DistributedDataParallel) and layer.broadcast_buffers and bool(layer.modules_buffers)


def has_ranks() -> bool:
    """Then each must make the same number of calls."""
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _needs(sample: Sample, rebatch: bool) -> dict[str, Any]:
    """All that one call of the denoiser has only one of."""
    spec = spec_of(sample)
    family, precision = family_named(spec.family), spec.precision
    needs: dict[str, Any] = {"family": spec.family, "autocast": precision.autocast}
    needs |= {name: value for name, value in spec.settings.items() if name not in family.request_settings}
    needs[_SHAPES] = family.batch_key(sample.conditioning or {})
    if spec.exact and not rebatch:
        settings = {**precision.switches, **vars(precision), "switches": None}
        needs |= {f"the engine's {name}": value for name, value in settings.items()}
    return needs
