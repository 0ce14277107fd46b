"""Which adapters a request asks for, and which weights made a sample."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

POLICY = "policy"  # the default name of the adapter that is trained
VLLM_OMNI = "vllm-omni"  # as a `Base.platform`


class Scales(Mapping[str, float]):
    """Names with their scales, in the order in which they are added. Unlike a dict's, that order counts in `==`."""

    def __init__(self, entries: Iterable[tuple[str, float]] = ()) -> None:
        self._scales = dict(entries)

    def __getitem__(self, name: str) -> float:
        return self._scales[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scales)

    def __len__(self) -> int:
        return len(self._scales)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return repr(self._scales)


class Applied(NamedTuple):
    """An adapter as it was applied. Files of format 1 recorded neither its name nor its scale."""

    name: str | None
    version: int | None
    digest: str
    scale: float | None


class Loaded(NamedTuple):
    """A PEFT adapter that the engine's pipeline came with. It is hashed as it would be at a scale of 1."""

    name: str
    digest: str
    scale: float
    parts: tuple[tuple[str, str], ...]  # each component that it is on, with a hash of that part alone


class Weight(NamedTuple):
    """The dtype and the hash of one base tensor."""

    dtype: str
    digest: str | None  # None for a buffer that the model works out for itself, and that no checkpoint holds


@dataclass(frozen=True)
class Base:
    """An engine's denoisers. The digest says which they are; the rest lets a trainer say where its own differ."""

    digest: str
    weights: Mapping[str, Weight] = field(compare=False, repr=False)
    attention: str = field(compare=False)
    platform: str = field(compare=False)
    pushed: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # those that an update has set


@dataclass(frozen=True)
class Policy:
    """All the weights that made a sample: the base, and the adapters on it."""

    base: Base | None
    adapters: tuple[Applied, ...]  # those that were pushed, or came from `lora_path`
    loaded: tuple[Loaded, ...] = ()  # under them
    weights_version: int | None = None  # of the last update of weights that are not LoRA
    # Other components' changed weights, and the pipeline's changed settings. It is None if they were not recorded.
    others: str | None = None
    # These two are for `replay` to explain a policy that was asked for and not served. Files do not keep them.
    held: tuple[str, ...] | None = field(default=None, compare=False)  # the names of all the engine's pushed adapters
    time: float = field(default=0.0, compare=False)  # when it sampled, in seconds since the epoch

    @property
    def stack(self) -> tuple[Applied, ...]:
        """Every adapter, in the order applied: the pipeline's own, and then those that were pushed."""
        return (
            *(Applied(adapter.name, None, adapter.digest, adapter.scale) for adapter in self.loaded),
            *self.adapters,
        )

    @property
    def versions(self) -> tuple[tuple[int | None, str], ...]:
        """The version and the digest of each pushed adapter."""
        return tuple((adapter.version, adapter.digest) for adapter in self.adapters)

    @property
    def trained(self) -> Applied | None:
        """The adapter that a trainer is taken to be changing: "policy", or else the last."""
        named = [adapter for adapter in self.adapters if adapter.name == POLICY]
        return next(reversed(named or self.adapters), None)

    @property
    def version(self) -> int | None:
        """The version of the last pushed adapter."""
        return self.adapters[-1].version if self.adapters else None

    @property
    def digest(self) -> str | None:
        """The digest of the last pushed adapter."""
        return self.adapters[-1].digest if self.adapters else None

    @classmethod
    def unrecorded(cls, version: int | None, digest: str | None) -> "Policy":
        """Return a policy of which only a version and a digest are known."""
        return cls(None, () if digest is None else (Applied(None, version, digest, None),))


def refuse_mix(policies: Iterable[Policy], *, versions_may_differ: bool) -> None:
    """Refuse policies that one `Rollout` cannot hold together. What was not recorded conflicts with nothing."""
    recorded = {policy for policy in policies if policy.base}
    bases = {(policy.weights_version, policy.base) for policy in recorded if policy.base}
    if not _of_one_model(bases):
        digests = sorted({base.digest for _, base in bases})
        raise ValueError(f"a Rollout has one base model, but these have the base weights {digests}")
    others = {(policy.weights_version, policy.others) for policy in recorded if policy.others is not None}
    if len(dict(others)) < len(others):
        found = sorted({changes or "the weights that were loaded" for _, changes in others})
        raise ValueError(
            "a Rollout has one set of encoders and one VAE for each weights version, and one state of the pipeline's "
            f"settings and hooks, but these had {found}"
        )
    loaded = {policy.loaded for policy in recorded}
    if len(loaded) > 1:
        had = sorted([adapter[:3] for adapter in stack] for stack in loaded)
        raise ValueError(f"a Rollout has one base model, but these pipelines had the adapters {had} loaded")
    stacks = {tuple((adapter.name, adapter.scale) for adapter in policy.adapters) for policy in recorded}
    if versions_may_differ:  # before the first version an engine serves the rest of the stack, or the base model
        with_policy = [stack for stack in stacks if POLICY in dict(stack)]
        stacks.discard(())
        for stack in with_policy:
            stacks.discard(tuple(entry for entry in stack if entry[0] != POLICY))
    if len(stacks) > 1:
        mixed = sorted(map(list, stacks))
        raise ValueError(f"a Rollout has one adapter name and lora_scale, or one stack, but these have {mixed}")


def _of_one_model(bases: Collection[tuple[int | None, Base]]) -> bool:
    """Return whether each weights version has one base, and they differ in nothing but what was pushed."""
    if len(bases) < 2:
        return True
    pushed = {name for _, base in bases for name in base.pushed}
    unpushed = set()
    for _, base in bases:
        unpushed.add(frozenset((name, weight) for name, weight in base.weights.items() if name not in pushed))
    return len(unpushed) == 1 and len({version for version, _ in bases}) == len(bases)
