"""Planning which module each layer of an adapter goes to. It gives a complete plan or raises, and changes nothing."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from lora.binding.binding import BindError, Binding, Destination
from lora.binding.checking import bindings_for
from lora.binding.components import ComponentChoice, Components, hint
from lora.binding.index import Index, has_weights
from lora.buffer.layout import Layer, Layout
from lora.errors import LISTED, AdapterError, listing
from lora.hooks.tree_changes import Link
from lora.packing import Packing


@dataclass(frozen=True)
class BindingPlan:
    """All the bindings of one adapter to one model, and the modules that they were made for."""

    layout: Layout
    bindings: tuple[Binding, ...]
    roots: Mapping[str, nn.Module]  # the components that it reaches, even on a rank with none of the adapted experts
    links: tuple[Link, ...]  # from the roots to the bindings' modules
    known: frozenset[nn.Module]  # every module that the roots held
    zeros: frozenset[int]  # the layers that do not bind, and are passed over because they hold nothing
    unadapted: tuple[int, ...]  # the layers that are passed over because they have no effect under PEFT

    @property
    def components(self) -> frozenset[str]:
        return frozenset(self.roots)

    @property
    def is_partial(self) -> bool:
        """Whether other ranks have some of the adapter."""
        settled = {binding.layer for binding in self.bindings}.union(self.zeros, self.unadapted)
        return len(settled) < len(self.layout.layers) or any(binding.sharded for binding in self.bindings)

    def fits(self, roots: Mapping[str, nn.Module]) -> bool:
        """Return whether every module that it was made for is still in its place."""
        same_roots = all(roots.get(name) is root for name, root in self.roots.items())
        return same_roots and all(parent._modules.get(name) is child for parent, name, child in self.links)

    def is_cut_like(self, other: "BindingPlan") -> bool:
        """Return whether what a rank has kept for this plan would serve the other."""
        if not self.is_partial and not other.is_partial:
            return True
        ours = [(binding.layer, binding.selection, binding.held) for binding in self.bindings]
        theirs = [(binding.layer, binding.selection, binding.held) for binding in other.bindings]
        return ours == theirs


class Planner:
    """The maker of plans for one model as it is now. `allowed` is the manager's `target_modules`."""

    def __init__(
        self, roots: Mapping[str, nn.Module], packing: Sequence[Packing], allowed: str | Sequence[str] | None
    ) -> None:
        self._components = Components(roots, packing)
        self._allowed = allowed

    def plan(self, layout: Layout, is_zero: Callable[[int], bool]) -> BindingPlan:
        """Bind every layer of the layout, or raise `AdapterError`.

        `is_zero` says whether the layer of that number holds nothing. It is asked of those that do not bind.
        """
        bindings: list[Binding] = []
        roots: dict[str, nn.Module] = {}
        failures: dict[int, str] = {}
        zeros: dict[int, str] = {}
        unadapted: list[int] = []
        claimed: dict[tuple[str, str], Layer] = {}
        for number, layer, choice in self._with_components(layout, is_zero):
            try:
                if choice is None:
                    raise BindError("the model has no such component")
                component, destinations = self._components.find(choice, layer)
                index = self._components.index(component)
                if not destinations:
                    # A hint searches the whole model, so only the failures that will be shown get one.
                    advice = hint(index, layer) if len(failures) + len(zeros) < LISTED else ""
                    raise BindError(f"the model has no such layer{advice}")
                self._claim(claimed, component, index, layer, destinations)
                layer_bindings = bindings_for(index, component, number, layer, destinations)
            except BindError as error:
                unbound = zeros if is_zero(number) else failures
                unbound[number] = f"{layer.path}: {error}"
                continue
            roots[component] = self._components.roots[component]
            if destinations[0].name in index.unadapted:
                unadapted.append(number)
            else:
                bindings += layer_bindings
        if failures or not roots:
            causes = list((failures or zeros).values())
            raise AdapterError(
                f"{len(causes)} of the adapter's {len(layout.layers)} layers do not bind:{listing(causes)}"
            )
        links: set[Link] = set()
        for binding in bindings:
            links.update(self._components.index(binding.component).links_to(binding.path))
        known = frozenset(module for root in roots.values() for module in root.modules())
        return BindingPlan(layout, tuple(bindings), roots, tuple(links), known, frozenset(zeros), tuple(unadapted))

    def following(self, plan: BindingPlan) -> BindingPlan | None:
        """Return the plan updated for modules that were only wrapped, moved or dropped, or None if one is replaced."""
        if not plan.components <= self._components.roots.keys():
            return None
        roots = {name: self._components.roots[name] for name in plan.roots}
        now = frozenset(module for root in roots.values() for module in root.modules())
        has_new_weights = any(map(has_weights, now - plan.known))
        bound = {binding.module for binding in plan.bindings}
        links: set[Link] = set()
        for binding in plan.bindings:
            index = self._components.index(binding.component)
            namesake = index.modules.get(binding.path)
            is_taken = namesake is not None and namesake not in bound and has_weights(namesake)
            if is_taken and binding.module not in index.modules[binding.path].modules():
                return None
            path = index.first_paths.get(id(binding.module))
            if path is None and has_new_weights:  # it may be there as a copy, under another name
                return None
            if path is not None:
                if binding.kind and index.peft_layers.get(path) is not binding.peft_layer:
                    return None
                links.update(index.links_to(path))
        return replace(plan, roots=roots, links=tuple(links), known=now)

    def _with_components(
        self, layout: Layout, is_zero: Callable[[int], bool]
    ) -> Iterator[tuple[int, Layer, ComponentChoice | None]]:
        """Yield each layer with its number, and its component if the model has it."""
        groups: dict[str, dict[int, Layer]] = defaultdict(dict)
        for number, layer in enumerate(layout.layers):
            groups[layer.component][number] = layer
        for stated, layers in groups.items():
            choice = self._components.choose(stated, list(layers.values()), alone=len(groups) == 1)
            if choice is None and not all(map(is_zero, layers)):
                example = next(iter(layers.values())).path
                raise AdapterError(
                    f"the adapter has layers for {stated}, such as {example}, but the model has no such component"
                )
            for number, layer in layers.items():
                yield number, layer, choice

    def _claim(
        self,
        claimed: dict[tuple[str, str], Layer],
        component: str,
        index: Index,
        layer: Layer,
        destinations: list[Destination],
    ) -> None:
        """Record the logical layers that `layer` adapts, refusing any that is not allowed or is taken already."""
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
