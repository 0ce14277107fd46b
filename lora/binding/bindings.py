"""Checking one layer of an adapter against the modules that its name leads to."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

from lora.binding.bypass import bypasser
from lora.binding.index import Index, Target
from lora.binding.vllm_experts import Cut, ExpertsHook
from lora.hooks import ParameterHook
from lora.kinds.kind import LayerKind
from lora.kinds.traits import traits_of
from lora.layout import Layer, TargetParameter
from lora.packing import Span


class BindError(Exception):
    """Why one layer does not bind."""


class Destination(NamedTuple):
    name: str
    rows: Span | None = None  # of lora_B, where the adapter's layer is fused and the model's is not
    outputs: int | None = None  # how many rows lora_B then has in all
    halves_swapped: bool = False
    rivals: tuple[str, ...] = ()


class HeldExperts(NamedTuple):
    """This rank's part of a stack, under expert parallelism."""

    numbers: tuple[int, ...]
    among: int


class Binding(NamedTuple):
    """The plan for one `LoraWeights`: which of the adapter's tensors, cut how, applied where."""

    layer: int
    component: str
    path: str
    module: nn.Module
    scale: float
    kind: LayerKind | None = None  # None for a change to a parameter
    parameter: str = ""
    role: str = ""  # "diff" or "diff_b", where that is the change
    span: Span | None = None
    halves_swapped: bool = False
    rows: tuple[Span, ...] = ()
    columns: Span | None = None
    sharded: bool = False
    expert: int | None = None  # where it changes one matrix of a stack
    held: HeldExperts | None = None  # where the factors are for a whole stack, and the rank has part of it
    hook_class: type[ParameterHook] = ParameterHook  # where there is no kind


def bindings_for(
    index: Index, component: str, number: int, layer: Layer, destinations: list[Destination]
) -> list[Binding]:
    bindings: list[Binding] = []
    for destination in destinations:
        if destination.rivals:
            raise BindError(f"the flattened name could be any of {list(destination.rivals)}")
        name = destination.name
        module = index.modules.get(name)
        binding = Binding(number, component, name, module, layer.scale, halves_swapped=destination.halves_swapped)  # type: ignore[arg-type]
        if name in index.experts:
            bindings += _expert_stack(index, binding, layer)
            continue
        if index.members(name)[0] in index.projections:
            bindings += _one_expert(index, binding, layer)
            continue
        if module is not None and any(target.name in module._parameters for target in layer.targets):
            bindings.append(_stacked(binding, layer))
        elif "down" in layer.shapes:
            bindings += _factors(index, binding, layer, destination)
        for role, parameter in (("diff", "weight"), ("diff_b", "bias")):
            if role in layer.shapes:
                change = binding._replace(parameter=parameter, role=role, scale=1.0)
                bindings += _difference(index, change, layer, destination)
    for binding in bindings:
        if culprit := bypasser(index.modules, binding.path, binding.parameter or "weight"):
            raise BindError(
                f"{culprit} uses the weight of {binding.path} without calling the layer, so LoRA cannot take effect"
            )
    return bindings


def _targets(index: Index, destination: Destination) -> Iterator[tuple[Target, tuple[Span, ...], int]]:
    """Each target to fill, the rows of lora_B that it takes, and how many rows lora_B must have."""
    rows = (destination.rows,) if destination.rows else ()
    own = index.targets.get(destination.name, [])
    for target in own:
        yield target, rows, destination.outputs or target.shard.shape[0]
    if fused := index.fused.get(destination.name):
        for member, span in fused.members:
            for target in index.targets[member]:
                if all(target.module is not whole.module for whole in own):
                    yield target, (*rows, span), destination.outputs or fused.outputs


def _factors(index: Index, binding: Binding, layer: Layer, destination: Destination) -> Iterator[Binding]:
    targets = list(_targets(index, destination))
    if not targets:
        advice = "remove PEFT's adapter from it" if hasattr(binding.module, "lora_A") else "see lora.register_kind"
        if any(parameter.dim() == 3 for parameter in binding.module.parameters(recurse=False)):
            advice = "stacked experts need the config, with its target_parameters"
        raise BindError(f"the module is a {type(binding.module).__name__}, which takes no LoRA here; {advice}")
    down, up = layer.shapes["down"], layer.shapes["up"]
    for (path, module, kind, shard), rows, outputs in targets:
        traits = traits_of(kind)
        wanted_down = (down[0], *shard.shape[1:])
        wanted_up = traits.up_shape(module, outputs, down[0])
        if not (_same_shape(down, wanted_down) and _same_shape(up, wanted_up)):
            raise BindError(
                f"its shapes are lora_A {down} and lora_B {up}, where {path} needs {wanted_down} and {wanted_up}"
            )
        if "magnitude" in layer.shapes and (not traits.supports_dora or getattr(module, "groups", 1) > 1):
            raise BindError(f"DoRA (lora_magnitude_vector) is not supported on this {type(module).__name__}")
        yield binding._replace(
            path=path,
            module=module,
            kind=kind,
            span=shard.span,
            rows=(*rows, shard.rows) if shard.rows else rows,
            columns=shard.columns,
            sharded=bool(shard.rows or shard.columns),
        )


def _same_shape(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return _without_unit_kernel(one) == _without_unit_kernel(other)


def _without_unit_kernel(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A 1 × 1 convolution is a linear layer, and Stable Diffusion's projections come as either."""
    return shape[:2] if set(shape[2:]) <= {1} else shape


def _difference(index: Index, binding: Binding, layer: Layer, destination: Destination) -> Iterator[Binding]:
    places: list[tuple[Binding, int | None]] = []  # each with the rows that the difference must have, if known
    for target, rows, outputs in _targets(index, destination):
        if target.shard.rows or target.shard.columns:
            raise BindError(f".{binding.role} is not supported on the tensor-parallel layer {target.path}")
        placed = binding._replace(path=target.path, module=target.module, span=target.shard.span, rows=rows)
        places.append((placed, outputs))
    if not places:  # a layer that takes no factors, such as a norm
        places.append((binding, None))
    shape = layer.shapes[binding.role]
    for placed, leading in places:
        base = placed.module._parameters.get(binding.parameter)
        if base is None:
            raise BindError(f"it has a .{binding.role}, but {placed.path} has no {binding.parameter}")
        wanted = tuple(base.shape) if leading is None else (leading, *base.shape[1:])
        if shape != wanted:
            raise BindError(f"its .{binding.role} has the shape {shape}, where {placed.path} needs {wanted}")
        yield placed


def _target_parameter(layer: Layer, parameters: Iterable[str]) -> TargetParameter:
    """PEFT wraps a module once for each targeted parameter, in the module's order, so the last is outermost."""
    by_name = {target.name: target for target in layer.targets}
    wrapped = [by_name[name] for name in parameters if name in by_name]
    depth = layer.name.count(".base_layer")
    if depth >= len(wrapped):
        raise BindError("the config's target_parameters selects no parameter for it")
    return wrapped[-1 - depth]


def _expert_stack(index: Index, binding: Binding, layer: Layer) -> Iterator[Binding]:
    experts = index.experts[binding.path]
    if why := experts.refusal(stacked=True):
        raise BindError(why)
    target = _target_parameter(layer, experts.stacks)
    cut = experts.stacks[target.name]
    _check_factors(layer, f"the {target.name} of {binding.path}", cut.shape, target.rank * experts.count)
    if experts.held:
        held = HeldExperts(experts.held, experts.count) if len(experts.held) < experts.count else None
        yield _on_experts(binding, experts.module, cut)._replace(scale=target.scale, held=held)


def _one_expert(index: Index, binding: Binding, layer: Layer) -> Iterator[Binding]:
    """Another rank's expert yields nothing, but is checked all the same, so that every rank refuses alike."""
    fused = index.fused.get(binding.path)
    for member, span in fused.members if fused else [(binding.path, None)]:
        path, number, name = index.projections[member]
        experts = index.experts[path]
        if why := experts.refusal(stacked=False):
            raise BindError(why)
        cut = experts.projections[name]
        _check_factors(layer, binding.path, (fused.outputs, cut.shape[1]) if fused else cut.shape, layer.rank)
        if number in experts.held:
            own = binding._replace(path=path, rows=(span,) if span else (), expert=experts.held.index(number))
            yield _on_experts(own, experts.module, cut)


def _on_experts(binding: Binding, module: nn.Module, cut: Cut) -> Binding:
    return binding._replace(
        module=module,
        parameter=cut.parameter,
        span=cut.span,
        rows=(*binding.rows, cut.rows) if cut.rows else binding.rows,
        columns=cut.columns,
        sharded=True,
        hook_class=ExpertsHook,
    )


def _check_factors(layer: Layer, what: str, matrix: tuple[int, int], rank: int) -> None:
    outputs, inputs = matrix
    wanted = {"down": (rank, inputs), "up": (outputs, rank)}
    if layer.shapes != wanted:
        raise BindError(f"its shapes are {layer.shapes}, where {what} needs {wanted}")


def _stacked(binding: Binding, layer: Layer) -> Binding:
    target = _target_parameter(layer, binding.module._parameters)
    shape = tuple(getattr(binding.module, target.name).shape)
    if len(shape) not in (2, 3):
        raise BindError(f"{target.name} has the shape {shape}, which is neither a matrix nor a stack of them")
    experts, outputs, inputs = shape if len(shape) == 3 else (1, *shape)
    if len(shape) == 3 and getattr(binding.module, "is_transposed", False):
        outputs, inputs = inputs, outputs
    _check_factors(layer, f"{binding.path}.{target.name}", (outputs, inputs), experts * target.rank)
    return binding._replace(parameter=target.name, scale=target.scale)
