"""Which module each layer of an adapter goes to. It yields a whole plan or raises, and changes nothing."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from lora.binding import checkpoint_names, original_names
from lora.binding.bindings import BindError, Binding, Destination, bindings_for
from lora.binding.index import Index, has_weights
from lora.errors import LISTED, AdapterError, briefly, listing
from lora.layout import Layer, Layout
from lora.names import DENOISERS, joined
from lora.packing import Packing, spans


@dataclass(frozen=True)
class Plan:
    layout: Layout
    bindings: tuple[Binding, ...]
    components: frozenset[str]  # the same on every rank, even one that holds none of the adapted experts

    @property
    def is_partial(self) -> bool:
        """Whether other ranks have some of the adapter."""
        bound = {binding.layer for binding in self.bindings}
        return len(bound) < len(self.layout.layers) or any(binding.sharded for binding in self.bindings)


class Planner:
    def __init__(
        self, roots: Mapping[str, nn.Module], packing: Sequence[Packing], allowed: str | Sequence[str] | None
    ) -> None:
        self._roots = roots
        self._packing = packing
        self._allowed = allowed
        self._indexes: dict[str, Index] = {}

    @briefly()
    def plan(self, layout: Layout) -> Plan:
        groups: dict[str, list[int]] = defaultdict(list)
        for number, layer in enumerate(layout.layers):
            groups[layer.component].append(number)
        bindings: list[Binding] = []
        components: set[str] = set()
        failures: list[str] = []
        claimed: dict[tuple[str, str], Layer] = {}
        for stated, numbers in groups.items():
            layers = [layout.layers[number] for number in numbers]
            component, prefix = self._choose(stated, layers, alone=len(groups) == 1)
            components.add(component)
            index = self._index(component)
            for number, layer in zip(numbers, layers, strict=True):
                try:
                    destinations = _locate(index, layer, prefix)
                    if not destinations:
                        # A hint searches the whole model, so only the failures that will be shown get one.
                        hint = _hint(index, layer) if len(failures) < LISTED else ""
                        raise BindError(f"the model has no such layer{hint}")
                    self._claim(claimed, component, index, layer, destinations)
                    bindings += bindings_for(index, component, number, layer, destinations)
                except BindError as error:
                    failures.append(f"{layer.path}: {error}")
        if failures:
            raise AdapterError(
                f"{len(failures)} of the adapter's {len(layout.layers)} layers do not bind:{listing(failures)}"
            )
        return Plan(layout, tuple(bindings), frozenset(components))

    def _index(self, component: str) -> Index:
        if component not in self._indexes:
            self._indexes[component] = Index(self._roots[component], self._packing)
        return self._indexes[component]

    def _choose(self, stated: str, layers: list[Layer], alone: bool) -> tuple[str, str]:
        """The component for these layers, and what their names lack inside it."""
        if stated in self._roots and stated:
            return stated, ""
        candidates = list(self._candidates(stated, alone))
        if not candidates:
            raise AdapterError(
                f"the adapter has layers for {stated}, such as {layers[0].path}, but the model has no such component"
            )
        if len(candidates) == 1:
            return candidates[0]
        found: dict[tuple[str, str], int] = {}
        for component, prefix in candidates:
            index = self._index(component)
            found[component, prefix] = sum(1 for layer in layers if _locate(index, layer, prefix))
        whole = [candidate for candidate, count in found.items() if count == len(layers)]
        if len(whole) > 1 and whole[0] != ("", ""):
            raise AdapterError(
                f"the adapter's layers fit {' and '.join(joined(*candidate) for candidate in whole)} alike; "
                "say which with component= when you make the Adapter"
            )
        return max(found, key=found.__getitem__)

    def _candidates(self, stated: str, alone: bool) -> Iterator[tuple[str, str]]:
        if "" in self._roots:  # a lone module is whichever component the adapter is for, or contains it
            children = self._index("").root._modules
            if stated in children:
                yield "", stated
            elif alone or stated in ("", *DENOISERS):
                yield "", ""
                yield from (("", name) for name in children if name.removesuffix("_2") in DENOISERS)
        elif not stated:
            yield from ((name, "") for name in self._roots)
        elif stated in DENOISERS:
            yield from ((name, "") for name in self._roots if name in DENOISERS)
        elif stated == "text_encoder_3" and "text_encoder_2" in self._roots:  # kohya counts Flux's T5 as the third
            yield "text_encoder_2", ""

    def _claim(
        self,
        claimed: dict[tuple[str, str], Layer],
        component: str,
        index: Index,
        layer: Layer,
        destinations: list[Destination],
    ) -> None:
        for name, *_ in destinations:
            if not self._is_allowed(name):
                raise BindError(f"{name} is outside this manager's target_modules")
            if layer.targets:
                continue
            for member in index.members(name):
                other = claimed.setdefault((component, index.first_name(member)), layer)
                if other is not layer:
                    raise BindError(f"it adapts {member}, and so does {other.path}")

    def _is_allowed(self, name: str) -> bool:
        if isinstance(self._allowed, str):
            return re.fullmatch(self._allowed, name) is not None
        return self._allowed is None or any(f".{name}".endswith(f".{end}") for end in self._allowed)


def _locate(index: Index, layer: Layer, prefix: str) -> list[Destination]:
    name = layer.name.replace(".base_layer", "") if layer.targets else layer.name
    dot = "_" if layer.flattened else "."
    if in_checkpoint := checkpoint_names.names_of(index.modules[prefix]).prefix:
        name = name.removeprefix(f"{in_checkpoint}{dot}")
    if prefix:
        name = f"{prefix}{dot}{name}"
    found = index.find(name, layer.flattened)
    if len(found) > 1:
        return [Destination(found[0], rivals=tuple(found))]
    # A name that exists but holds no weights can be another code base's name for something else.
    if found and (index.takes_factors(found[0]) or has_weights(index.modules[found[0]])):
        return [Destination(found[0])]
    translation = original_names.translate(index.modules[prefix], layer.name)
    if translation is None:
        return [Destination(name) for name in found]
    return _locate_translated(index, translation, prefix)


def _locate_translated(index: Index, translation: original_names.Translation, prefix: str) -> list[Destination]:
    dot = "_" if translation.flattened else "."
    names = []
    for translated in translation.names:
        full_name = f"{prefix}{dot}{translated}" if prefix else translated
        matches = index.find(full_name, translation.flattened)
        if len(matches) != 1:
            return []
        names.append(matches[0])
    if len(names) == 1:
        return [Destination(names[0], halves_swapped=translation.halves_swapped)]
    if not all(name in index.targets for name in names):
        return []
    sizes = [index.targets[name][0].shard.shape[0] for name in names]
    return [Destination(name, span, sum(sizes)) for name, span in zip(names, spans(sizes), strict=True)]


def _hint(index: Index, layer: Layer) -> str:
    parent = layer.name.rpartition(".")[0]
    siblings = [name for name in index.targets if name.startswith(parent)][:200]
    close = difflib.get_close_matches(layer.name, siblings, n=1, cutoff=0.8)
    if close and "qkv" in close[0].rpartition(".")[2] and close[0] not in index.fused:
        return f" (if it is part of {close[0]}, declare that with lora.Packing)"
    return f" (the nearest is {close[0]})" if close else ""
