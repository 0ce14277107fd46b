"""The description in a rollout file, field by field. The keys here are the format: no class's names reach a file."""

import itertools
from collections.abc import Mapping
from typing import Any

from rollout.policy import Applied, Base, Loaded, Policy, Weight
from rollout.sampling.precision import Precision
from rollout.sampling.schedule import Schedule
from rollout.sampling.spec import Conditioning, Sample, SamplingSpec
from rollout.scales import Scales

FORMAT = 3
Row = dict[str, Any]


def upgraded(description: Row) -> Row:
    """A description of any earlier format, as one of today's."""
    for number in range(description["format"], FORMAT):
        description = _UPGRADES[number](description)
    return description


def _from_first(description: Row) -> Row:
    """Format 1 had no policies, switches or batch sizes, and numbered groups by the order of the samples."""
    counts: dict[str, int] = {}
    sizes: dict[tuple[str, int], int] = {}
    for row in description["samples"]:
        request, batch = row["request"], (row["request"], row["batch"])
        counts[request] = max(counts.get(request, 0), row["group"] + 1)
        sizes[batch] = max(sizes.get(batch, 0), row["position"] + 1)
    offsets = dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))
    for row in description["samples"]:
        request = row.pop("request")
        label, size = offsets[request] + row["group"], sizes[request, row["batch"]]
        row |= {"call": request, "origin": request, "groups": counts[request], "label": label}
        row |= {"batch_size": size, "policy": 0}
    for row in description["recipes"]:
        row |= {"batch_invariant": False, "wide_outputs": None}
        row["precision"]["switches"] = {}
    adapter = {"name": None, "version": description["version"], "digest": description["digest"], "scale": None}
    return description | {"policies": [{"base": None, "adapters": [adapter] if adapter["digest"] else []}]}


def _from_second(description: Row) -> Row:
    for row in description["samples"]:
        row |= {"own_seed": False, "audio_rate": None}
    for row in description["recipes"]:
        row["tail"] = []
    return description | {
        "tensors": ["media", "latents", "log_probs", "final_latents"] if description["recipes"] else ["media"]
    }


_UPGRADES = {1: _from_first, 2: _from_second}


def encode_sample(sample: Sample, policy: int, spec: int | None, conditioning: int | None) -> Row:
    """What samples share is stored once, and a sample has its number."""
    return {
        "call": sample.call,
        "origin": sample.origin,
        "seed": sample.seed,
        "own_seed": sample.own_seed,
        "prompt": sample.prompt,
        "group": sample.group,
        "groups": sample.groups,
        "member": sample.member,
        "label": sample.label,
        "batch": sample.batch,
        "position": sample.position,
        "batch_size": sample.batch_size,
        "audio_rate": sample.audio_rate,
        "policy": policy,
        "recipe": spec,
        "conditioning": conditioning,
        **({} if sample.finite_pixels else {"finite_pixels": False}),
        **_encode_unserved(sample.unserved),
    }


def _encode_unserved(scales: Scales | None) -> Row:
    entries = list(scales.items()) if scales else []
    if len(entries) > 1:
        return {"unserved_stack": entries}
    return {"unserved": entries[0]} if entries else {}


def decode_sample(
    row: Row,
    policies: Mapping[int, Policy],
    specs: Mapping[int, SamplingSpec],
    conditionings: Mapping[int, Conditioning],
) -> Sample:
    return Sample(
        call=row["call"],
        origin=row["origin"],
        seed=row["seed"],
        prompt=row["prompt"],
        group=row["group"],
        groups=row["groups"],
        member=row["member"],
        label=row["label"],
        batch=row["batch"],
        position=row["position"],
        batch_size=row["batch_size"],
        policy=policies[row["policy"]],
        spec=None if row["recipe"] is None else specs[row["recipe"]],
        conditioning={} if row["conditioning"] is None else conditionings[row["conditioning"]],
        finite_pixels=row.get("finite_pixels", True),
        own_seed=row["own_seed"],
        audio_rate=row["audio_rate"],
        unserved=Scales([row["unserved"]] if "unserved" in row else row.get("unserved_stack", ())) or None,
    )


def encode_policy(policy: Policy) -> Row:
    adapters = [
        {"name": one.name, "version": one.version, "digest": one.digest, "scale": one.scale} for one in policy.adapters
    ]
    row: Row = {"base": policy.base and _encode_base(policy.base), "adapters": adapters}
    loaded = [
        {"name": one.name, "digest": one.digest, "scale": one.scale, "parts": dict(one.parts)} for one in policy.loaded
    ]
    if loaded:
        row["loaded"] = loaded
    if policy.weights_version is not None:
        row["weights_version"] = policy.weights_version
    return row


def decode_policy(row: Row) -> Policy:
    adapters = tuple(
        Applied(name=one["name"], version=one["version"], digest=one["digest"], scale=one["scale"])
        for one in row["adapters"]
    )
    loaded = tuple(
        Loaded(name=one["name"], digest=one["digest"], scale=one["scale"], parts=tuple(one["parts"].items()))
        for one in row.get("loaded", ())
    )
    base = row["base"] and _decode_base(row["base"])
    return Policy(base=base, adapters=adapters, loaded=loaded, weights_version=row.get("weights_version"))


def _encode_base(base: Base) -> Row:
    weights = {name: [weight.dtype, weight.digest] for name, weight in base.weights.items()}
    row = {"digest": base.digest, "weights": weights, "attention": base.attention, "platform": base.platform}
    return {**row, "pushed": sorted(base.pushed)} if base.pushed else row


def _decode_base(row: Row) -> Base:
    weights = {name: Weight(dtype=dtype, digest=digest) for name, (dtype, digest) in row["weights"].items()}
    pushed = frozenset(row.get("pushed", ()))
    return Base(row["digest"], weights, attention=row["attention"], platform=row["platform"], pushed=pushed)


def encode_spec(spec: SamplingSpec) -> Row:
    schedule, precision = spec.schedule, spec.precision
    return {
        "family": spec.family,
        "settings": spec.settings,
        "schedule": {
            "timesteps": schedule.timesteps,
            "sigmas": schedule.sigmas,
            "prediction": schedule.prediction,
            "train_steps": schedule.train_steps,
            "alphas": schedule.alphas,
            "all_alphas": schedule.all_alphas,
            "clip": schedule.clip,
        },
        "sampler": spec.sampler,
        "eta": spec.eta,
        "window": spec.window,
        "tail": spec.tail,
        "shared_noise": spec.shared_noise,
        "precision": {
            "autocast": precision.autocast,
            "tf32_matmul": precision.tf32_matmul,
            "tf32_convolution": precision.tf32_convolution,
            "cpu_matmul": precision.cpu_matmul,
            "threads": precision.threads,
            "switches": dict(precision.switches),
        },
        "exact": spec.exact,
        "batch_invariant": spec.batch_invariant,
        "wide_outputs": spec.wide_outputs,
        **({} if spec.encoders is None else {"encoders": spec.encoders}),
        **({} if spec.drawn_stds is None else {"stds": spec.drawn_stds}),
    }


def decode_spec(row: Row) -> SamplingSpec:
    schedule, precision = row["schedule"], row["precision"]
    start, stop = row["window"]
    return SamplingSpec(
        family=row["family"],
        settings=row["settings"],
        schedule=Schedule(
            timesteps=tuple(schedule["timesteps"]),
            sigmas=tuple(schedule["sigmas"]),
            prediction=schedule["prediction"],
            train_steps=schedule["train_steps"],
            alphas=tuple((alpha, following) for alpha, following in schedule["alphas"]),
            all_alphas=tuple(schedule["all_alphas"]),
            clip=schedule["clip"],
        ),
        sampler=row["sampler"],
        eta=tuple(row["eta"]) if isinstance(row["eta"], list) else row["eta"],
        window=(start, stop),
        tail=tuple(row["tail"]),
        shared_noise=row["shared_noise"],
        precision=Precision(
            autocast=precision["autocast"],
            tf32_matmul=precision["tf32_matmul"],
            tf32_convolution=precision["tf32_convolution"],
            cpu_matmul=precision["cpu_matmul"],
            threads=precision["threads"],
            switches=precision["switches"],
        ),
        exact=row["exact"],
        batch_invariant=row["batch_invariant"],
        wide_outputs=row["wide_outputs"],
        encoders=row.get("encoders"),
        drawn_stds=tuple(row["stds"]) if "stds" in row else None,
    )
