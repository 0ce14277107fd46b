"""Where a trainer's stack of PEFT adapters differs from the one that made a rollout."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lora.peft import marks
from lora.peft.layers import ActiveAdapter, active_adapters, fsdp_dtype
from rollout.backends.diffusers.loaded_adapters import tensor_hash
from rollout.families import Denoisers
from rollout.result.policy import Applied
from rollout.sampling.spec import Sample
from rollout.trainer.scoring import spec_of


@dataclass
class Differences:
    causes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # worth saying only if no cause of any kind is known
    lacks_trained: bool = False


@dataclass(eq=False)
class _Own:
    """One of the trainer's adapters. It has no digests where they could not be taken."""

    adapter: ActiveAdapter
    weight: float
    scales: dict[str, float] = field(default_factory=dict)  # each digest that it goes by, and its scale as that one
    parts: dict[str, str] = field(default_factory=dict)  # by denoiser, without the weight


class _Entry(NamedTuple):
    """One of the engine's adapters."""

    applied: Applied
    parts: tuple[tuple[str, str], ...] | None = None  # on the trainer's denoisers, if it was loaded into the pipeline

    def scale_in(self, own: _Own) -> float | None:
        """The scale at which the trainer applies this very adapter, if `own` is known to be it."""
        if self.parts is None:
            return own.scales.get(self.applied.digest)
        return own.weight if own.parts == dict(self.parts) else None


def differences(model: Any, denoisers: Denoisers, sample: Sample, *, hashing: bool) -> Differences:
    """Compare the two stacks, but for the trained adapter's own values and scale.

    `hashing` reads the adapters. Under FSDP2 that gathers, in the same way whatever the sample is.
    """
    owns = [_own(model, denoisers, adapter, hashing) for adapter in active_adapters(denoisers.modules)]
    owns = [own for own in owns if own.weight]
    entries, trained = _entries(denoisers, sample), sample.policy.trained
    pairs = _paired(denoisers, entries, owns, trained)
    missing = [entry for entry in entries if entry not in pairs]
    found = Differences(lacks_trained=bool(owns) and any(entry.applied == trained for entry in missing))
    stacks = f"the engine applied {[one.applied.name for one in entries]}, and the trainer has {_names(owns)} on"
    for entry in missing:
        if owns or entry.applied != trained:
            elsewhere = entry.applied.digest in (spec_of(sample).encoders or "")  # perhaps on no denoiser at all
            said = f"a missing adapter: {stacks}, none of which seems to be {entry.applied.name!r}. Use set_adapters"
            (found.doubts if elsewhere else found.causes).append(said)
    if (extra := [own for own in owns if own not in pairs.values()]) and entries:
        kind = "a second" if len(entries) == 1 else "an extra"
        found.causes.append(f"{kind} active adapter, {_names(extra)}: {stacks}. Use set_adapters")
    if _reordered([pairs[entry] for entry in entries if entry in pairs], owns):
        found.causes.append(f"another order of adapters, whose sum rounds otherwise: {stacks}. Use set_adapters")
    for entry, own in pairs.items():
        if entry.applied != trained:
            _compare(entry, own, found)
    return found


def count_applied(denoisers: Denoisers, sample: Sample) -> int:
    """How many adapters the engine had on these denoisers."""
    return len(_entries(denoisers, sample))


def _own(model: Any, denoisers: Denoisers, adapter: ActiveAdapter, hashing: bool) -> _Own:
    own = _Own(adapter, adapter.weight())
    if not hashing:
        return own
    roots = list(adapter.roots.values())
    dtype = fsdp_dtype(roots[0], adapter.name)
    sources = {id(source): source for source in (model, dict(adapter.roots), *roots)}.values()

    def digests() -> set[str]:
        snapshots = (marks.try_snapshot(source, adapter.name, dtype=dtype) for source in sources)
        return {digest for layers in snapshots for digest in marks.digests_of(layers)}

    own.scales = dict.fromkeys(digests(), 1.0)
    with adapter.unweighted():
        if own.weight != 1:
            own.scales |= dict.fromkeys(digests(), own.weight)
        own.parts = {name: tensor_hash(adapter.within(name), dtype) for name in adapter.roots}
    return own


def _entries(denoisers: Denoisers, sample: Sample) -> list[_Entry]:
    policy, entries = sample.policy, []
    for loaded, applied in zip(policy.loaded, policy.stack, strict=False):
        parts = tuple(part for part in loaded.parts if part[0] in denoisers.modules)
        if parts and loaded.scale:
            entries.append(_Entry(applied, parts))
    return entries + [_Entry(applied) for applied in policy.adapters]


def _paired(
    denoisers: Denoisers, entries: list[_Entry], owns: list[_Own], trained: Applied | None
) -> dict[_Entry, _Own]:
    """Pair the engine's adapters with the trainer's. Their names need not agree, so the surest signs go first."""

    def snapshot(entry: _Entry, own: _Own) -> bool:
        found = (marks.find(model, entry.applied.digest) for model in denoisers.modules.values())
        return any(mark and mark.adapter_name == own.adapter.name for mark in found)

    signs: list[Callable[[_Entry, _Own], bool]] = [
        lambda entry, own: entry.scale_in(own) is not None,
        snapshot,
        lambda entry, own: entry.applied.name == own.adapter.name,
        lambda entry, own: entry.applied == trained and own.adapter.name == "default",
        lambda entry, own: entry.applied == trained and own is owns[-1],
        lambda entry, own: True,
    ]
    pairs: dict[_Entry, _Own] = {}
    for sign, entry, own in itertools.product(signs, entries, owns):
        if entry not in pairs and own not in pairs.values() and sign(entry, own):
            pairs[entry] = own
    return pairs


def _reordered(wanted: list[_Own], owns: list[_Own]) -> bool:
    """Whether two adapters that share a layer are added in another order."""
    return any(
        owns.index(first) > owns.index(second) and not set(first.adapter.sites).isdisjoint(second.adapter.sites)
        for first, second in itertools.combinations(wanted, 2)
    )


def _compare(entry: _Entry, own: _Own, found: Differences) -> None:
    applied, name, scale = entry.applied, own.adapter.name, entry.scale_in(own)
    if scale is None and own.parts and entry.parts:
        found.causes.append(
            f"another lower adapter: the trainer's {name!r} has other values, layers or dtypes than the "
            f"{applied.name!r} that is loaded into the engine's pipeline. Load both in the same way"
        )
    elif scale is None and own.parts:
        found.doubts.append(
            f"perhaps another lower adapter: the trainer's {name!r} does not have the digest of the engine's "
            f"{applied.name!r}, though two readings of one file can differ in that and compute alike. "
            "A float32 file computes in float32 on the engine, and in the layer's dtype under load_lora_weights. "
            f"To be sure, push Adapter.from_peft(model, {name!r})"
        )
    elif (weight := own.weight if scale is None else scale) != applied.scale:
        (found.doubts if scale is None else found.causes).append(
            f"another scale of a lower adapter: the engine applied {applied.name!r} at {applied.scale}, and the "
            f"trainer has {name!r} at {weight}. Use set_adapters"
        )


def _names(owns: Collection[_Own]) -> list[str]:
    return [own.adapter.name for own in owns]
