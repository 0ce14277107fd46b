"""A rollout as one safetensors file.

safetensors limits a header to 100 MB, so nothing that grows with the samples is in it: the description is a tensor of
JSON, and the conditioning is one flat tensor for each dtype.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from lora.tensor_files import opened, write_whole
from rollout import schema
from rollout.sampling.spec import Conditioning, Sample
from rollout.schema import FORMAT, Row
from weightsync.base_tensors import dtype_name

_ENTRY = "lorasync.rollout"
_DAMAGE = (SafetensorError, LookupError, TypeError, AttributeError, RecursionError, json.JSONDecodeError, UnicodeError)


def write(
    path: str | os.PathLike[str],
    samples: Sequence[Sample],
    tensors: dict[str, Tensor],
    version: int | None,
    digest: str | None,
) -> None:
    conditionings = {id(sample.conditioning): sample.conditioning for sample in samples if sample.conditioning}
    numbers = {identity: number for number, identity in enumerate(conditionings)}
    flat, layout = _flattened(conditionings.values())
    description = {"version": version, "digest": digest, "tensors": sorted(tensors)}
    text = json.dumps(description | layout | schema.encode_samples(samples, numbers))
    stored = {name: tensor.contiguous() for name, tensor in tensors.items()} | flat
    stored["description"] = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
    # Unflushed, a machine that goes down can leave an empty file in the place of the one that was there.
    write_whole(Path(path), stored, {_ENTRY: json.dumps({"format": FORMAT})}, flush=True)


def read(path: str | os.PathLike[str]) -> tuple[list[Sample], dict[str, Tensor], int | None, str | None]:
    what = "rollout file"
    try:
        with opened(path) as file:
            description = json.loads((file.metadata() or {})[_ENTRY])
            if description["format"] not in range(1, FORMAT + 1):
                raise ValueError(f"{path} has format version {description['format']}; upgrade lorasync to read it")
            what += f" of format version {description['format']}"
            names = file.keys()
            mapped = {name: file.get_tensor(name) for name in names}
        if description["format"] < 4:
            conditionings = _named_conditionings(mapped)
        else:
            description |= json.loads(mapped["description"].numpy().tobytes())
            conditionings = _unflattened(mapped, description)
        description = schema.upgraded(description)
        samples = schema.decode_samples(description, conditionings)
        for name in description["tensors"]:
            if len(mapped[name]) != len(samples):
                raise ValueError(f"{path} is not a whole {what}: {name} lacks a row for each sample")
        tensors = {name: mapped[name].clone() for name in description["tensors"]}
        return samples, tensors, description["version"], description["digest"]
    except _DAMAGE as error:
        raise ValueError(f"{path} is not a whole {what}: {error!r}") from None


def _flattened(conditionings: Iterable[Conditioning]) -> tuple[dict[str, Tensor], Row]:
    """The flat tensors, and the lists that describe them. A tensor that groups share is stored once."""
    places: dict[int, tuple[str, int]] = {}
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    rows = []
    for conditioning in conditionings:
        for tensor in conditioning.values():
            if id(tensor) not in places:
                dtype = dtype_name(tensor.dtype)
                places[id(tensor)] = dtype, len(pieces[dtype])
                pieces[dtype].append(tensor)
        rows.append({name: places[id(tensor)] for name, tensor in conditioning.items()})
    flat = {f"conditioning.{dtype}": torch.cat([one.reshape(-1) for one in own]) for dtype, own in pieces.items()}
    shapes = {dtype: [one.shape for one in own] for dtype, own in pieces.items()}
    return flat, {"shapes": shapes, "conditionings": rows}


def _unflattened(mapped: dict[str, Tensor], description: Row) -> dict[int, Conditioning]:
    pieces = {}
    for dtype, shapes in description["shapes"].items():
        try:
            cut = mapped[f"conditioning.{dtype}"].split([math.prod(shape) for shape in shapes])
            views = [one.view(shape) for one, shape in zip(cut, shapes, strict=True)]
        except RuntimeError:
            raise LookupError(f"conditioning.{dtype} does not have the shapes that are listed") from None
        pieces[dtype] = [view.clone() for view in views]
    conditionings = {}
    for number, row in enumerate(description["conditionings"]):
        conditionings[number] = {name: pieces[dtype][place] for name, (dtype, place) in row.items()}
    return conditionings


def _named_conditionings(mapped: dict[str, Tensor]) -> dict[int, Conditioning]:
    """Before format 4, each tensor was stored under a name of its own."""
    conditionings: dict[int, Conditioning] = {}
    for name, tensor in mapped.items():
        if name.startswith("conditioning."):
            _, number, field = name.split(".", 2)
            conditionings.setdefault(int(number), {})[field] = tensor.clone()
    return conditionings
