"""Which weights made a sample."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lora.errors import briefly
from weightsync import Receipt

VLLM_OMNI = "vllm-omni"  # as a `Base.platform`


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

    @property
    def version(self) -> int | None:
        return self.adapters[-1].version if self.adapters else None

    @property
    def digest(self) -> str | None:
        return self.adapters[-1].digest if self.adapters else None

    @classmethod
    def serving(cls, base: Base, receipt: Receipt | None, scale: float) -> "Policy":
        return cls(base, (Applied(receipt.name, receipt.version, receipt.digest, scale),) if receipt else ())

    @classmethod
    def unrecorded(cls, version: int | None, digest: str | None) -> "Policy":
        return cls(None, () if digest is None else (Applied(None, version, digest, None),))


@briefly()
def refuse_mix(policies: Iterable[Policy], *, versions_may_differ: bool) -> None:
    """What was not recorded conflicts with nothing."""
    recorded = {policy for policy in policies if policy.base}
    bases = {policy.base.digest for policy in recorded if policy.base}
    if len(bases) > 1:
        raise ValueError(f"a Rollout has one base model, but these have the base weights {sorted(bases)}")
    if versions_may_differ:  # the base model is what an engine serves before the first version
        recorded = {policy for policy in recorded if policy.adapters}
    stacks = {tuple((one.name, one.scale) for one in policy.adapters) for policy in recorded}
    if len(stacks) > 1:
        raise ValueError(f"a Rollout has one adapter name and lora_scale, but these have {sorted(map(list, stacks))}")
