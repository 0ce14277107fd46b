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

_SWITCH = "Use set_adapters, or base_model.set_adapter on a PeftModel"


@dataclass
class Differences:
    """How the trainer's stack differs from the engine's."""

    causes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # worth saying only if no cause of any kind is known
    lacks_trained: bool = False


@dataclass(eq=False)
class _TrainerAdapter:
    """One of the trainer's adapters. It has no digests where they could not be taken."""

    adapter: ActiveAdapter
    weight: float
    scales: dict[str, float] = field(default_factory=dict)  # each digest that it goes by, and its scale as that one
    parts: dict[str, str] = field(default_factory=dict)  # by denoiser, without the weight


class _EngineAdapter(NamedTuple):
    """One of the engine's adapters."""

    applied: Applied
    parts: tuple[tuple[str, str], ...] | None = None  # on the trainer's denoisers, if it was loaded into the pipeline

    def scale_in(self, own: _TrainerAdapter) -> float | None:
        """Return the scale at which the trainer applies this very adapter, if `own` is known to be it."""
        if self.parts is None:
            return own.scales.get(self.applied.digest)
        return own.weight if own.parts == dict(self.parts) else None


def differences(model: Any, denoisers: Denoisers, sample: Sample, *, hashing: bool) -> Differences:
    """Compare the two stacks, but for the trained adapter's own values and scale.

    `hashing` reads the adapters. Under FSDP2 that gathers, in the same way whatever the sample is.
    """
    active = [_trainer_adapter(model, denoisers, adapter, hashing) for adapter in active_adapters(denoisers.modules)]
    active = [own for own in active if own.weight]
    entries = _engine_adapters(denoisers, sample)
    trained = sample.policy.trained
    pairs = _paired(denoisers, entries, active, trained)
    missing = [entry for entry in entries if entry not in pairs]
    result = Differences(lacks_trained=bool(active) and any(entry.applied == trained for entry in missing))
    stacks = f"the engine applied {[entry.applied.name for entry in entries]}, and the trainer has {_names(active)} on"
    for entry in missing:
        if active or entry.applied != trained:
            elsewhere = entry.applied.digest in (spec_of(sample).encoders or "")  # perhaps on no denoiser at all
            cause = f"a missing adapter: {stacks}, none of which seems to be {entry.applied.name!r}. {_SWITCH}"
            (result.doubts if elsewhere else result.causes).append(cause)
    extra = [own for own in active if own not in pairs.values()]
    if extra and entries:
        kind = "a second" if len(entries) == 1 else "an extra"
        result.causes.append(f"{kind} active adapter, {_names(extra)}: {stacks}. {_SWITCH}")
    if _reordered([pairs[entry] for entry in entries if entry in pairs], active):
        result.causes.append(f"another order of adapters, whose sum rounds otherwise: {stacks}. {_SWITCH}")
    for entry, own in pairs.items():
        if entry.applied != trained:
            _compare(entry, own, result)
    return result


def count_applied(denoisers: Denoisers, sample: Sample) -> int:
    """Return how many adapters the engine had on these denoisers."""
    return len(_engine_adapters(denoisers, sample))


def _trainer_adapter(model: Any, denoisers: Denoisers, adapter: ActiveAdapter, hashing: bool) -> _TrainerAdapter:
    """Describe one of the trainer's adapters, with its digests if `hashing`."""
    own = _TrainerAdapter(adapter, adapter.weight())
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


def _engine_adapters(denoisers: Denoisers, sample: Sample) -> list[_EngineAdapter]:
    """Return the adapters that the engine applied to these denoisers, in order."""
    policy = sample.policy
    entries = []
    for loaded, applied in zip(policy.loaded, policy.stack, strict=False):
        parts = tuple(part for part in loaded.parts if part[0] in denoisers.modules)
        if parts and loaded.scale:
            entries.append(_EngineAdapter(applied, parts))
    return entries + [_EngineAdapter(applied) for applied in policy.adapters]


def _paired(
    denoisers: Denoisers, entries: list[_EngineAdapter], active: list[_TrainerAdapter], trained: Applied | None
) -> dict[_EngineAdapter, _TrainerAdapter]:
    """Pair the engine's adapters with the trainer's. Their names need not agree, so the surest signs go first."""

    def snapshot(entry: _EngineAdapter, own: _TrainerAdapter) -> bool:
        marked = (marks.find(model, entry.applied.digest) for model in denoisers.modules.values())
        return any(mark and mark.adapter_name == own.adapter.name for mark in marked)

    signs: list[Callable[[_EngineAdapter, _TrainerAdapter], bool]] = [
        lambda entry, own: entry.scale_in(own) is not None,
        snapshot,
        lambda entry, own: entry.applied.name == own.adapter.name,
        lambda entry, own: entry.applied == trained and own.adapter.name == "default",
        lambda entry, own: entry.applied == trained and own is active[-1],
        lambda entry, own: True,
    ]
    pairs: dict[_EngineAdapter, _TrainerAdapter] = {}
    for sign, entry, own in itertools.product(signs, entries, active):
        if entry not in pairs and own not in pairs.values() and sign(entry, own):
            pairs[entry] = own
    return pairs


def _reordered(wanted: list[_TrainerAdapter], active: list[_TrainerAdapter]) -> bool:
    """Return whether two adapters that share a layer are added in another order."""
    return any(
        active.index(first) > active.index(second) and not set(first.adapter.sites).isdisjoint(second.adapter.sites)
        for first, second in itertools.combinations(wanted, 2)
    )


def _compare(entry: _EngineAdapter, own: _TrainerAdapter, result: Differences) -> None:
    """Add to `result` how an adapter other than the trained one differs in its values or its scale."""
    applied, name = entry.applied, own.adapter.name
    scale = entry.scale_in(own)
    weight = own.weight if scale is None else scale
    if scale is None and own.parts and entry.parts:
        result.causes.append(
            f"another lower adapter: the trainer's {name!r} has other values, layers or dtypes than the "
            f"{applied.name!r} that is loaded into the engine's pipeline. Load both in the same way"
        )
    elif scale is None and own.parts:
        result.doubts.append(
            f"perhaps another lower adapter: the trainer's {name!r} does not have the digest of the engine's "
            f"{applied.name!r}, though two readings of one file can differ in that and compute alike. "
            "A float32 file computes in float32 on the engine, and in the layer's dtype under load_lora_weights. "
            f"To be sure, push Adapter.from_peft(model, {name!r})"
        )
    elif weight != applied.scale:
        (result.doubts if scale is None else result.causes).append(
            f"another scale of a lower adapter: the engine applied {applied.name!r} at {applied.scale}, and the "
            f"trainer has {name!r} at {weight}. Use set_adapters, or set_scale on each LoRA layer of a PeftModel"
        )


def _names(active: Collection[_TrainerAdapter]) -> list[str]:
    return [own.adapter.name for own in active]
