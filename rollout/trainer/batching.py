"""Which of a rollout's samples go through the denoiser together."""

from collections.abc import Sequence
from typing import Any

from torch import distributed

from rollout.families import family_named
from rollout.policy import Policy
from rollout.result import Rollout, batch_rows, samples_of
from rollout.sampling.spec import Sample, SamplingSpec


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


def batches_of(rollout: Rollout, rows: Sequence[int], rebatch: bool) -> tuple[list[list[int]], bool]:
    """Places in `rows` for each batch, and whether they are all together rather than as the engine ran them."""
    samples = [samples_of(rollout)[row] for row in rows]
    if not rebatch and not all(spec_of(sample).batch_invariant for sample in samples):
        return batch_rows(rollout, rows), False
    if len({sample.origin for sample in samples}) == 1 and not _has_ranks():
        parts = _by_shape(samples)
    else:
        parts = [list(range(len(rows)))]
    for places in parts:
        _check_alike([rows[place] for place in places], [samples[place] for place in places], rebatch)
    return parts, True


def _has_ranks() -> bool:
    """Then each must make the same number of calls."""
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _by_shape(samples: Sequence[Sample]) -> list[list[int]]:
    """One request's prompts can have images of different sizes."""
    family = family_named(spec_of(samples[0]).family)
    keys = [family.batch_key(sample.conditioning or {}) for sample in samples]
    parts: dict[int, list[int]] = {}
    for place, key in enumerate(keys):
        parts.setdefault(keys.index(key), []).append(place)
    return list(parts.values())


def _check_alike(rows: Sequence[int], samples: Sequence[Sample], rebatch: bool) -> None:
    first = _needs(samples[0], rebatch)
    for row, sample in zip(rows, samples, strict=True):
        other = _needs(sample, rebatch)
        if other != first:
            name = next(name for name in first | other if first.get(name) != other.get(name))
            raise ValueError(
                f"samples {rows[0]} and {row} cannot share a batch, as they differ in {name:.200}: "
                f"{first.get(name)!r:.200} and {other.get(name)!r:.200}. Replay each kind in a call of its own"
            )


def _needs(sample: Sample, rebatch: bool) -> dict[str, Any]:
    """All that one call of the denoiser has only one of."""
    spec = spec_of(sample)
    family, precision = family_named(spec.family), spec.precision
    needs: dict[str, Any] = {"family": spec.family, "autocast": precision.autocast}
    needs |= {name: value for name, value in spec.settings.items() if name not in family.request_settings}
    needs["the shapes of their prompts or images"] = family.batch_key(sample.conditioning or {})
    if not rebatch:
        settings = {**precision.switches, **vars(precision), "switches": None}
        needs |= {f"the engine's {name}": value for name, value in settings.items()}
    return needs
