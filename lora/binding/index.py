"""Every place in one component that an adapter's layer could name."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from lora import models
from lora.binding.vllm_experts import Experts, experts_in
from lora.errors import AdapterError
from lora.hooks.over_peft import wrapped_by
from lora.hooks.tree_changes import Link
from lora.kinds import kind_of, known_kinds
from lora.kinds.kind import LayerKind, Shard, traits_of
from lora.names import joined, unwrapped
from lora.packing import DIFFUSERS, Packing, Span, spans


class Target(NamedTuple):
    """A module that computes all or part of one logical layer."""

    path: str
    module: nn.Module
    kind: LayerKind
    shard: Shard


class Projection(NamedTuple):
    """One matrix of one expert in a fused layer of experts, as it would be a module of its own."""

    path: str  # of the layer
    expert: int
    name: str


class Fused(NamedTuple):
    """A fused layer's logical members, each with its rows, and the number of rows in all."""

    members: tuple[tuple[str, Span], ...]
    outputs: int


class Index:
    """The modules, logical layers, fused layers and experts of one component, by name.

    A logical layer can have several targets: after fusing, both its own module and its rows of the fused one.
    Filling them all makes the adapter take effect whichever the attention processor calls.
    """

    def __init__(self, root: nn.Module, packing: Sequence[Packing]) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.peft_layers: dict[str, nn.Module] = {}  # around those of `modules`
        self._outermost = root
        self._real_paths: dict[str, str] = {}
        for real_path, module in root.named_modules(remove_duplicate=False):
            path = unwrapped(real_path)  # a wrapper comes first, and gives way to what it wraps
            self.modules[path], self._real_paths[path] = module, real_path
            inside = wrapped_by(module)
            if inside is not None:
                self.modules[path], self.peft_layers[path] = inside, module
        self.root = self.modules[""]
        self.targets: dict[str, list[Target]] = defaultdict(list)
        self.fused: dict[str, Fused] = {}
        self.experts: dict[str, Experts] = {}
        self.projections: dict[str, Projection] = {}
        self.input_layers: set[str] = set()
        self.unadapted: set[str] = set()
        for path, module in self.modules.items():
            for model in models.describing(module):
                self.unadapted.update(joined(path, name) for name in model.unadapted)
                if model.input_layer:
                    self.input_layers.add(joined(path, model.input_layer))
        self._add_all_layers(packing)

    def _add_all_layers(self, packing: Sequence[Packing]) -> None:
        kinds = known_kinds()
        declared = _declared_by_vllm(self.root)
        in_vllm = {}
        for path, module in self.modules.items():
            if differences := models.in_vllm(module):
                in_vllm[path] = differences
        for path, module in self.modules.items():
            if kind := kind_of(module, kinds):
                known = next((names.members for model, names in in_vllm.items() if _is_in(path, model)), {})
                self._add_layer(path, module, kind, {**declared, **known})
            elif experts := experts_in(module):
                self._add_experts(path, experts)
        for path, names in in_vllm.items():
            self._add_checkpoint_layers(path, names.layers(self.modules[path]))
        for path, module in self.modules.items():
            if module._modules:
                for description in (*getattr(module, "lora_packing", ()), *packing, *DIFFUSERS):
                    self._add_packing(path, description)

    def _add_layer(self, path: str, module: nn.Module, kind: LayerKind, declared: dict[str, list[str]]) -> None:
        parent, _, name = path.rpartition(".")
        shards = traits_of(kind).shards(module, name, declared)
        for shard in shards:
            self.targets[joined(parent, shard.name)].append(Target(path, module, kind, shard))
        if len(shards) > 1:
            members = [joined(parent, shard.name) for shard in shards]
            sizes = [shard.shape[0] for shard in shards]
            self._record_fused(path, members, sizes, 1)

    def _add_experts(self, path: str, experts: Experts) -> None:
        self.experts[path] = experts
        for number in range(experts.count):
            for name in experts.projections:
                self.projections[f"{path}.{number}.{name}"] = Projection(path, number, name)
            for name, members in experts.other_names.items():
                self._add_alias(f"{path}.{number}", Packing(name, members))

    def _add_checkpoint_layers(self, model: str, layers: Sequence[Packing]) -> None:
        parents = dict.fromkeys(name.rpartition(".")[0] for name in (*self.targets, *self.projections))
        for parent in parents:
            if _is_in(parent, model):
                for layer in layers:
                    self._add_alias(parent, layer)

    def _add_alias(self, parent: str, packing: Packing) -> None:
        """Let an adapter's layer of the fused name fill the members' rows, if `parent` has those members."""
        members = [joined(parent, member) for member in packing.members]
        if all(member in self.targets or member in self.projections for member in members):
            sizes = [self._outputs(member) for member in members]
            self._record_fused(joined(parent, packing.fused), members, sizes, packing.groups)

    def _outputs(self, name: str) -> int:
        if projection := self.projections.get(name):
            return self.experts[projection.path].projections[projection.name].shape[0]
        return self.targets[name][0].shard.shape[0]

    def _add_packing(self, parent: str, packing: Packing) -> None:
        path = joined(parent, packing.fused)
        if path in self.fused:
            return
        members = [joined(parent, member) for member in packing.members]
        fused_targets = self.targets.get(path)
        separate = all(member in self.targets for member in members)
        if not separate and not (fused_targets and packing.sizes):
            return
        sizes = packing.sizes or [self.targets[member][0].shard.shape[0] for member in members]
        if fused_targets:
            target = fused_targets[0]
            outputs, *rest = target.shard.shape
            if outputs != sum(sizes):
                if packing in DIFFUSERS:
                    return  # a namesake with another meaning
                raise AdapterError(f"the packing of {path} has {sum(sizes)} outputs, but the layer has {outputs}")
            for member, size, span in zip(members, sizes, spans(sizes, packing.groups), strict=True):
                self.targets[member].append(target._replace(shard=Shard(member, (size, *rest), span)))
        self._record_fused(path, members, sizes, packing.groups)

    def _record_fused(self, path: str, members: Sequence[str], sizes: Sequence[int], groups: int) -> None:
        self.fused[path] = Fused(tuple(zip(members, spans(sizes, groups), strict=True)), sum(sizes))

    def links_to(self, path: str) -> Iterator[Link]:
        """Yield the links from the root to a module, through whatever wraps it and those above it."""
        parent = self._outermost
        real_path = joined(self._real_paths[path], "base_layer" if path in self.peft_layers else "")
        for name in real_path.split(".") if real_path else ():
            child: Any = parent._modules[name]
            yield Link(parent, name, child)
            parent = child

    def takes_factors(self, name: str) -> bool:
        """Return whether `name` is a logical layer, a fused layer or an expert's projection."""
        return name in self.targets or name in self.fused or name in self.projections

    def members(self, name: str) -> list[str]:
        """Return the logical layers that an adapter's layer of this name changes."""
        return [member for member, _ in self.fused[name].members] if name in self.fused else [name]

    def first_name(self, name: str) -> str:
        """Return one name for a layer that has several, as where its parent is both `model` and `transformer`."""
        parent, _, last = name.rpartition(".")
        if parent in self.modules:
            return joined(self.first_paths[id(self.modules[parent])], last)
        return joined(self.first_name(parent), last)

    @functools.cached_property
    def first_paths(self) -> dict[int, str]:
        """The first path of each module, by its id."""
        return {id(module): path for path, module in reversed(self.modules.items())}

    def find(self, name: str, flattened: bool) -> list[str]:
        """Return the model's own names for `name`: more than one only if a flattened name is ambiguous."""
        if flattened:
            for spelt in _spellings(name.replace(".", "_"), "_"):  # some files flatten only the prefix
                if spelt in self._flattened:
                    return self._flattened[spelt]
            return []
        for spelt in _spellings(name, "."):
            if self.takes_factors(spelt):
                return [spelt]
        for spelt in _spellings(name, "."):
            if spelt in self.modules:
                return [spelt]
        return [name] if name in self.parameters else []

    @functools.cached_property
    def parameters(self) -> set[str]:
        """The paths of the parameters that are no layer's weight or bias, such as a modulation table."""
        paths: set[str] = set()
        for path, module in self.modules.items():
            paths.update(joined(path, name) for name in module._parameters.keys() - {"weight", "bias"})
        return paths

    @functools.cached_property
    def _flattened(self) -> dict[str, list[str]]:
        table = defaultdict(list)
        weighted = (path for path, module in self.modules.items() if has_weights(module))
        for path in dict.fromkeys([*self.targets, *self.fused, *self.projections, *weighted, *self.parameters]):
            table[path.replace(".", "_")].append(path)
        return table


def has_weights(module: nn.Module) -> bool:
    """Return whether a module has parameters of its own, apart from its children's."""
    return next(module.parameters(recurse=False), None) is not None


def _is_in(path: str, ancestor: str) -> bool:
    return not ancestor or f"{path}.".startswith(f"{ancestor}.")


def _spellings(name: str, dot: str) -> Iterator[str]:
    # transformers dropped CLIP's `text_model` level from some classes, and files exist from before and after.
    for stem in (name, name.removeprefix(f"text_model{dot}"), f"text_model{dot}{name}"):
        yield stem
        if stem.endswith(f"to_out{dot}0"):
            yield stem[:-2]
        elif stem.endswith("to_out"):
            yield f"{stem}{dot}0"


def _declared_by_vllm(root: nn.Module) -> dict[str, list[str]]:
    """Return fused layers' member names, from either of the tables that vLLM models carry."""
    declared: dict[str, list[str]] = defaultdict(list)
    order = {"q": 0, "k": 1, "v": 2}
    stacked = getattr(root, "stacked_params_mapping", None) or ()
    for fused, member, _ in sorted(stacked, key=lambda row: order.get(row[2], row[2])):
        members = declared[_last_name(fused)]
        name = _last_name(member)
        if name not in members:
            members.append(name)
    packed = getattr(root, "packed_modules_mapping", None) or {}
    return {**declared, **packed}


def _last_name(path: str) -> str:
    return path.strip(".").rpartition(".")[2]
