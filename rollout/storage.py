"""A rollout as one safetensors file, with its description as JSON in the header."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError

from lora.errors import briefly
from lora.tensor_files import opened, write_whole
from rollout import schema
from rollout.sampling.spec import Conditioning, Sample
from rollout.schema import FORMAT

_ENTRY = "lorasync.rollout"


@briefly()
def write(
    path: str | os.PathLike[str],
    samples: Sequence[Sample],
    tensors: dict[str, torch.Tensor],
    version: int | None,
    digest: str | None,
) -> None:
    specs = {id(sample.spec): (sample.call, sample.spec) for sample in samples if sample.spec}
    conditionings = {id(sample.conditioning): sample.conditioning for sample in samples if sample.conditioning}
    numbers = {identity: number for number, identity in enumerate(conditionings)}
    encoded: dict[tuple[str, str], int] = {}  # each of a call's batches brings its own copy of the spec
    for identity, (call, spec) in specs.items():
        numbers[identity] = encoded.setdefault((call, json.dumps(schema.encode_spec(spec))), len(encoded))
    policies = {policy: number for number, policy in enumerate(dict.fromkeys(one.policy for one in samples))}
    description = {
        "format": FORMAT,
        "version": version,
        "digest": digest,
        "tensors": sorted(tensors),
        "policies": [schema.encode_policy(policy) for policy in policies],
        "recipes": [json.loads(text) for _, text in encoded],
        "samples": [
            schema.encode_sample(
                sample, policies[sample.policy], numbers.get(id(sample.spec)), numbers.get(id(sample.conditioning))
            )
            for sample in samples
        ],
    }
    stored = {name: tensor.contiguous() for name, tensor in tensors.items()}
    for identity, conditioning in conditionings.items():
        for name, tensor in conditioning.items():
            # Groups can share a negative prompt's tensor, which safetensors refuses.
            stored[f"conditioning.{numbers[identity]}.{name}"] = tensor.clone(memory_format=torch.contiguous_format)
    write_whole(Path(path), stored, {_ENTRY: json.dumps(description)})


@briefly()
def read(path: str | os.PathLike[str]) -> tuple[list[Sample], dict[str, torch.Tensor], int | None, str | None]:
    what = "rollout file"
    try:
        with opened(path) as file:
            description = json.loads((file.metadata() or {})[_ENTRY])
            if description["format"] not in range(1, FORMAT + 1):
                raise ValueError(f"{path} has format version {description['format']}; upgrade lorasync to read it")
            what += f" of format version {description['format']}"
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        description = schema.upgraded(description)
        conditionings: dict[int, Conditioning] = {}
        for name in [name for name in tensors if name.startswith("conditioning.")]:
            _, number, field = name.split(".", 2)
            conditionings.setdefault(int(number), {})[field] = tensors.pop(name)
        policies = dict(enumerate(map(schema.decode_policy, description["policies"])))
        specs = dict(enumerate(map(schema.decode_spec, description["recipes"])))
        samples = [schema.decode_sample(row, policies, specs, conditionings) for row in description["samples"]]
        for name in description["tensors"]:
            if len(tensors[name]) != len(samples):
                raise ValueError(f"{path} is not a whole {what}: {name} lacks a row for each sample")
        return samples, tensors, description["version"], description["digest"]
    except (SafetensorError, KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a whole {what}: {error!r}") from None
