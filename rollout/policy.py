"""Which weights made a sample."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from weightsync import Receipt


class Applied(NamedTuple):
    """An adapter as it was applied. Files of format 1 recorded neither its name nor its scale."""

    name: str | None
    version: int | None
    digest: str
    scale: float | None


class Weight(NamedTuple):
    dtype: str
    digest: str | None  # None for a buffer that the model works out for itself, and that no checkpoint holds


@dataclass(frozen=True)
class Base:
    """An engine's denoisers. The digest says which they are; the rest lets a trainer say where its own differ."""

    digest: str
    weights: Mapping[str, Weight] = field(compare=False, repr=False)
    attention: str = field(compare=False)
    platform: str = field(compare=False)


@dataclass(frozen=True)
class Policy:
    base: Base | None
    adapters: tuple[Applied, ...]

    @classmethod
    def serving(cls, base: Base, receipt: Receipt | None, scale: float) -> "Policy":
        return cls(base, (Applied(receipt.name, receipt.version, receipt.digest, scale),) if receipt else ())

    @classmethod
    def unrecorded(cls, version: int | None, digest: str | None) -> "Policy":
        return cls(None, () if digest is None else (Applied(None, version, digest, None),))


def refuse_mix(policies: Iterable[Policy]) -> None:
    """What was not recorded conflicts with nothing."""
    recorded = {policy for policy in policies if policy.base}
    bases = {policy.base.digest for policy in recorded if policy.base}
    if len(bases) > 1:
        raise ValueError(f"a Rollout has one base model, but these have the base weights {sorted(bases)}")
    if len(recorded) > 1:
        found = sorted([(one.name, one.scale) for one in policy.adapters] for policy in recorded)
        raise ValueError(f"a Rollout has one adapter name and lora_scale, but these have {found}")
