"""From the name of an adapter's layer to the names that one component has for it."""

import difflib

from lora import models
from lora.binding.binding import Destination
from lora.binding.index import Index, has_weights
from lora.layout import Layer
from lora.models.model import Rows
from lora.names import joined
from lora.packing import spans


def locate(index: Index, layer: Layer, prefix: str) -> list[Destination]:
    """`prefix` is what the layer's name lacks inside the component. Empty if there is no such layer."""
    if layer.live and models.reads_otherwise(index.modules[prefix], layer.name):
        return translated(index, layer, prefix)
    name = layer.name.replace(".base_layer", "") if layer.targets else layer.name
    dot = "_" if layer.flattened else "."
    if (in_vllm := models.in_vllm(index.modules[prefix])) and in_vllm.prefix:
        name = name.removeprefix(f"{in_vllm.prefix}{dot}")
    if prefix:
        name = f"{prefix}{dot}{name}"
    found = index.find(name, layer.flattened)
    if len(found) > 1:
        return [Destination(found[0], rivals=tuple(found))]
    # A name that exists but holds no weights can be another code base's name for something else.
    if found and (
        index.takes_factors(found[0]) or found[0] in index.parameters or has_weights(index.modules[found[0]])
    ):
        return [Destination(found[0])]
    return translated(index, layer, prefix) or [Destination(name) for name in found]


def translated(index: Index, layer: Layer, prefix: str) -> list[Destination]:
    """Where the layer is if its name is another code base's."""
    for rows in models.translate(index.modules[prefix], layer.name, layer.live):
        if destinations := _destinations(index, rows, prefix):
            return destinations
    return []


def hint(index: Index, layer: Layer) -> str:
    parent = layer.name.rpartition(".")[0]
    siblings = [name for name in index.targets if name.startswith(parent)][:200]
    close = difflib.get_close_matches(layer.name, siblings, n=1, cutoff=0.8)
    if close and "qkv" in close[0].rpartition(".")[2] and close[0] not in index.fused:
        return f" (if it is part of {close[0]}, declare that with lora.Packing)"
    return f" (the nearest is {close[0]})" if close else ""


def _destinations(index: Index, rows: Rows, prefix: str) -> list[Destination]:
    names = []
    for name in rows.names:
        path = joined(prefix, name)
        found = index.find(path, False) or index.find(path, True)  # a `*` may have been flattened
        if len(found) != 1:
            return []
        names.append(found[0])
    if len(names) == 1:
        return [Destination(names[0], halves_swapped=rows.halves_swapped)]
    if not all(name in index.targets for name in names):
        return []
    sizes = [index.targets[name][0].shard.shape[0] for name in names]
    members = zip(names, spans(sizes, rows.groups), strict=True)
    return [Destination(name, span, sum(sizes), rows.halves_swapped) for name, span in members]
