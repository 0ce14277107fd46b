"""Which component of a pipeline an adapter's layers are for, and the names that it has for them."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from lora import models
from lora.binding.binding import BindError, Destination
from lora.binding.checking import bindings_for
from lora.binding.index import Index, has_weights
from lora.buffer.layout import Layer
from lora.errors import AdapterError
from lora.models.model import Rows
from lora.names import DENOISERS, STAND_INS, joined
from lora.packing import Packing, spans


class ComponentChoice(NamedTuple):
    """The component that a group of an adapter's layers is for."""

    component: str
    prefix: str = ""  # what the layers' names lack inside it


class Components:
    """A model's components, each with an `Index` that is built on first use."""

    def __init__(self, roots: Mapping[str, nn.Module], packing: Sequence[Packing]) -> None:
        self.roots = roots
        self._packing = packing
        self._indexes: dict[str, Index] = {}

    def index(self, component: str) -> Index:
        if component not in self._indexes:
            self._indexes[component] = Index(self.roots[component], self._packing)
        return self._indexes[component]

    def choose(self, stated: str, layers: list[Layer], alone: bool) -> ComponentChoice | None:
        """Choose where the layers that state one component, or none, go. They are `alone` if there are no others."""
        if stated and stated in self.roots:
            return ComponentChoice(stated)
        candidates = list(self._candidates(stated, alone))
        if len(candidates) < 2:
            return next(iter(candidates), None)
        counts = {candidate: self._count(candidate, layers) for candidate in candidates}
        complete = [candidate for candidate, count in counts.items() if count == len(layers)]
        if len(complete) > 1 and complete[0] != ComponentChoice(""):
            complete = [candidate for candidate in complete if self._shapes_fit(candidate, layers)] or complete[:1]
            if len(complete) > 1:
                raise AdapterError(
                    f"the adapter's layers fit {' and '.join(joined(*candidate) for candidate in complete)} alike; "
                    "say which with component= when you make the Adapter"
                )
        if complete:
            return complete[0]
        return max(counts, key=lambda option: (counts[option], _is_denoiser(option.component)))

    def find(self, choice: ComponentChoice, layer: Layer) -> tuple[str, list[Destination]]:
        """Return the layer's component and its destinations there.

        A file for the denoiser can have layers that diffusers keeps in another component, such as a connector.
        """
        if destinations := locate(self.index(choice.component), layer, choice.prefix):
            return choice.component, destinations
        first, _, rest = layer.name.partition(".")
        if first and first in self.roots and layer.component in ("", first):
            return first, locate(self.index(first), layer._replace(name=rest), "")
        if layer.component in self.index(choice.component).root._modules:  # its own part, named as it is
            return choice.component, locate(self.index(choice.component), layer, layer.component)
        if layer.component in ("", *DENOISERS):
            for other in self.roots:
                if _is_denoiser(other):
                    continue
                if destinations := _translated(self.index(other), layer, ""):
                    return other, destinations
        return choice.component, []

    def _candidates(self, stated: str, alone: bool) -> Iterator[ComponentChoice]:
        if "" in self.roots:  # a lone module is whichever component the adapter is for, or contains it
            children = self.index("").root._modules
            if stated in children:
                yield ComponentChoice("", stated)
            elif alone or stated in ("", *DENOISERS):
                yield ComponentChoice("")
                yield from (ComponentChoice("", name) for name in children if name.removesuffix("_2") in DENOISERS)
        else:
            names = STAND_INS.get(stated, ()) if stated else self.roots
            yield from (ComponentChoice(name) for name in names if name in self.roots)

    def _count(self, choice: ComponentChoice, layers: list[Layer]) -> int:
        """Count the layers that this choice has a place for.

        Another code base's names are for the denoiser, even where they reach a connector or fit a twin.
        """
        index = self.index(choice.component)
        if not _is_denoiser(choice.component):
            layers = [layer for layer in layers if not _translated(index, layer, choice.prefix)]
        return sum(1 for layer in layers if locate(index, layer, choice.prefix))

    def _shapes_fit(self, choice: ComponentChoice, layers: list[Layer]) -> bool:
        index = self.index(choice.component)
        try:
            for layer in layers:
                bindings_for(index, choice.component, 0, layer, locate(index, layer, choice.prefix))
        except BindError:
            return False
        return True


def locate(index: Index, layer: Layer, prefix: str) -> list[Destination]:
    """Return the layer's destinations in one component, or none. `prefix` is what its name lacks there."""
    if layer.live and models.reads_otherwise(index.modules[prefix], layer.name):
        return _translated(index, layer, prefix)
    name = layer.name.replace(".base_layer", "") if layer.targets else layer.name
    dot = "_" if layer.flattened else "."
    in_vllm = models.in_vllm(index.modules[prefix])
    if in_vllm and in_vllm.prefix:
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
    return _translated(index, layer, prefix) or [Destination(name) for name in found]


def hint(index: Index, layer: Layer) -> str:
    """Return advice, in brackets, on a layer that the model lacks, or "" if no name is close."""
    parent = layer.name.rpartition(".")[0]
    siblings = [name for name in index.targets if name.startswith(parent)][:200]
    close = difflib.get_close_matches(layer.name, siblings, n=1, cutoff=0.8)
    if close and "qkv" in close[0].rpartition(".")[2] and close[0] not in index.fused:
        return f" (if it is part of {close[0]}, declare that with lora.Packing)"
    return f" (the nearest is {close[0]})" if close else ""


def _translated(index: Index, layer: Layer, prefix: str) -> list[Destination]:
    """Return the layer's destinations if its name is another code base's."""
    for rows in models.translate(index.modules[prefix], layer.name, layer.live):
        if destinations := _destinations(index, rows, prefix):
            return destinations
    return []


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


def _is_denoiser(component: str) -> bool:
    """Return whether a component is a denoiser. A lone module, which has no name, counts as one."""
    return not component or component.startswith(DENOISERS)
