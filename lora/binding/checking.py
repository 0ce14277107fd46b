"""Checking one layer of an adapter against the modules that its name leads to, stacks of experts included."""

import math
from collections.abc import Iterable, Iterator

from torch import nn

from lora import quantised
from lora.binding.binding import BindError, Binding, Destination, HeldExperts
from lora.binding.index import Index, Target
from lora.binding.vllm_experts import Cut, ExpertsHook
from lora.buffer.layout import SUFFIXES, Layer, TargetParameter
from lora.hooks.layer import WIDENING, LayerHook, WideInputHook
from lora.hooks.over_peft import OverPeftHook
from lora.kinds.kind import Traits, traits_of
from lora.packing import Span

_PARAMETERS = {"diff": "weight", "diff_b": "bias", "whole": "weight"}  # that each dense role changes


def bindings_for(
    index: Index, component: str, number: int, layer: Layer, destinations: list[Destination]
) -> list[Binding]:
    """Return the bindings of the adapter's layer `number` at its destinations, or raise `BindError`."""
    bindings: list[Binding] = []
    for destination in destinations:
        if destination.rivals:
            raise BindError(f"the flattened name could be any of {list(destination.rivals)}")
        name = destination.name
        module = index.modules.get(name)
        binding = Binding(number, component, name, module, layer.scale, halves_swapped=destination.halves_swapped)  # type: ignore[arg-type]
        if name in index.experts:
            bindings += _bind_expert_stack(index, binding, layer)
        elif index.members(name)[0] in index.projections:
            bindings += _bind_one_expert(index, binding, layer)
        elif name in index.parameters:
            bindings.append(_bind_bare_parameter(index, binding, layer))
        else:
            bindings += _bind_low_rank(index, binding, layer, destination)
            for role in filter(layer.shapes.__contains__, _PARAMETERS):
                change = binding._replace(parameter=_PARAMETERS[role], role=role, scale=1.0)
                bindings += _bind_dense(index, change, layer, destination)
    for binding in bindings:
        if binding.kind is None:
            _check_parameter(index, binding)
    return bindings


def _bind_low_rank(index: Index, binding: Binding, layer: Layer, destination: Destination) -> Iterator[Binding]:
    module = binding.module
    if module is not None and any(target.name in module._parameters for target in layer.targets):
        yield _bind_stacked_parameter(binding, layer)
    elif isinstance(module, nn.Embedding) and "down" in layer.shapes and not index.takes_factors(binding.path):
        _check_factors(layer, binding.path, (module.num_embeddings, module.embedding_dim), layer.rank)
        yield binding._replace(parameter="weight")
    elif layer.shapes.keys() - _PARAMETERS.keys():
        targets = list(_targets(index, destination))
        if not targets:
            advice = "see lora.register_kind"
            if any(parameter.dim() == 3 for parameter in module.parameters(recurse=False)):
                advice = "stacked experts need the config, with its target_parameters"
            raise BindError(f"the module is a {type(module).__name__}, which takes no LoRA here; {advice}")
        for target, rows, outputs in targets:
            placed = _on_output(index, binding, target, rows)
            weight = (outputs, *target.shard.shape[1:])
            if "down" in layer.shapes:
                yield _bind_factors(index, placed, layer, traits_of(target.kind), weight)
            else:
                yield _bind_kronecker(placed, layer, traits_of(target.kind), weight)


def _on_output(index: Index, binding: Binding, target: Target, rows: tuple[Span, ...]) -> Binding:
    """Return the binding as one that adds to the target's output."""
    if quantised.quantises_activations(target.module):
        raise BindError(f"quanto quantises the activations of {target.path}; quantise only its weight")
    shard, peft_layer = target.shard, index.peft_layers.get(target.path)
    return binding._replace(
        path=target.path,
        module=target.module,
        kind=target.kind,
        span=shard.span,
        rows=(*rows, shard.rows) if shard.rows else rows,
        columns=shard.columns,
        sharded=bool(shard.rows or shard.columns),
        hook_class=LayerHook if peft_layer is None else OverPeftHook,
        peft_layer=peft_layer,
    )


def _targets(index: Index, destination: Destination) -> Iterator[tuple[Target, tuple[Span, ...], int]]:
    """Yield each target to fill, the rows of lora_B that it takes, and how many rows lora_B must have."""
    rows = (destination.rows,) if destination.rows else ()
    own = index.targets.get(destination.name, [])
    for target in own:
        yield target, rows, destination.outputs or target.shard.shape[0]
    if fused := index.fused.get(destination.name):
        for member, span in fused.members:
            for target in index.targets[member]:
                if all(target.module is not whole.module for whole in own):
                    yield target, (*rows, span), destination.outputs or fused.outputs


def _bind_factors(index: Index, binding: Binding, layer: Layer, traits: Traits, weight: tuple[int, ...]) -> Binding:
    """Check lora_A and lora_B against `weight`, the shape of the whole logical weight, and return their binding."""
    module = binding.module
    down, up = layer.shapes["down"], layer.shapes["up"]
    wanted_down = (down[0], *weight[1:])
    wanted_up = traits.up_shape(module, weight[0], down[0])
    if binding.path in index.input_layers and len(down) == len(weight) == 2 and "magnitude" not in layer.shapes:
        if down[1] < weight[1]:
            binding = binding._replace(padding=weight[1] - down[1])
            wanted_down = down
        elif down[1] == WIDENING * weight[1] and hasattr(index.root, "register_to_config"):
            binding = binding._replace(hook_class=WideInputHook)
            wanted_down = down
    if not (_same_shape(down, wanted_down) and _same_shape(up, wanted_up)):
        raise BindError(
            f"its shapes are lora_A {down} and lora_B {up}, where {binding.path} needs {wanted_down} and {wanted_up}"
        )
    if "magnitude" in layer.shapes:
        refusal = f"DoRA (lora_magnitude_vector) is not supported on this {type(module).__name__}"
        if not traits.supports_dora or getattr(module, "groups", 1) > 1:
            raise BindError(refusal)
        if quantised.is_quantised(module, "weight") and not quantised.can_dequantise(module, "weight"):
            raise BindError(f"{refusal}, as we cannot read its quantised weight")
    return binding


def _bind_kronecker(binding: Binding, layer: Layer, traits: Traits, weight: tuple[int, ...]) -> Binding:
    left, right = layer.shapes["left"], layer.shapes["right"]
    if not traits.takes_dense(binding.module):
        raise BindError(f"LoKr is not supported on this {type(binding.module).__name__}")
    if (left[0] * right[0], left[1] * math.prod(right[1:])) != (weight[0], math.prod(weight[1:])):
        raise BindError(f"the Kronecker product of {left} and {right} is not the {weight} that {binding.path} needs")
    return binding


def _same_shape(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return _without_unit_kernel(one) == _without_unit_kernel(other)


def _without_unit_kernel(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop a 1 × 1 kernel from a shape, as Stable Diffusion's projections come as convolutions or as linear layers."""
    return shape[:2] if set(shape[2:]) <= {1} else shape


def _bind_expert_stack(index: Index, binding: Binding, layer: Layer) -> Iterator[Binding]:
    """Bind factors for a whole stack of experts to this rank's part of vLLM's fused layer."""
    experts = index.experts[binding.path]
    if reason := experts.refusal(stacked=True):
        raise BindError(reason)
    target = _target_parameter(layer, experts.stacks)
    cut = experts.stacks[target.name]
    _check_factors(layer, f"the {target.name} of {binding.path}", cut.shape, target.rank * experts.count)
    if experts.held:
        held = HeldExperts(experts.held, experts.count) if len(experts.held) < experts.count else None
        yield _on_experts(binding, experts.module, cut)._replace(scale=target.scale, held=held)


def _bind_one_expert(index: Index, binding: Binding, layer: Layer) -> Iterator[Binding]:
    """Bind one expert's factors to vLLM's fused layer.

    Another rank's expert yields nothing, but is checked all the same, so that every rank refuses alike.
    """
    fused = index.fused.get(binding.path)
    for member, span in fused.members if fused else [(binding.path, None)]:
        path, number, name = index.projections[member]
        experts = index.experts[path]
        if reason := experts.refusal(stacked=False):
            raise BindError(reason)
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


def _bind_stacked_parameter(binding: Binding, layer: Layer) -> Binding:
    """Bind factors to a matrix, or a stack of them, that `target_parameters` names."""
    target = _target_parameter(layer, binding.module._parameters)
    shape = tuple(getattr(binding.module, target.name).shape)
    if len(shape) not in (2, 3):
        raise BindError(f"{target.name} has the shape {shape}, which is neither a matrix nor a stack of them")
    experts, outputs, inputs = shape if len(shape) == 3 else (1, *shape)
    if len(shape) == 3 and getattr(binding.module, "is_transposed", False):
        outputs, inputs = inputs, outputs
    _check_factors(layer, f"{binding.path}.{target.name}", (outputs, inputs), experts * target.rank)
    return binding._replace(parameter=target.name, scale=target.scale)


def _target_parameter(layer: Layer, parameters: Iterable[str]) -> TargetParameter:
    """Return the parameter that a layer adapts.

    PEFT wraps a module once for each targeted parameter, in the module's order, so the last is outermost.
    """
    by_name = {target.name: target for target in layer.targets}
    wrapped = [by_name[name] for name in parameters if name in by_name]
    depth = layer.name.count(".base_layer")
    if depth >= len(wrapped):
        raise BindError("the config's target_parameters selects no parameter for it")
    return wrapped[-1 - depth]


def _check_factors(layer: Layer, what: str, matrix: tuple[int, int], rank: int) -> None:
    outputs, inputs = matrix
    wanted = {"down": (rank, inputs), "up": (outputs, rank)}
    if layer.shapes != wanted:
        raise BindError(f"its shapes are {layer.shapes}, where {what} needs {wanted}")


def _bind_dense(index: Index, binding: Binding, layer: Layer, destination: Destination) -> Iterator[Binding]:
    """Bind a full-size difference, or a new weight, to each module that computes the layer."""
    targets = list(_targets(index, destination))
    if not targets:  # a layer that takes no factors, such as a norm
        _check_dense(binding, layer, _shape_of(binding))
        yield binding
    for target, rows, outputs in targets:
        if target.shard.rows or target.shard.columns:
            raise BindError(f".{binding.role} is not supported on the tensor-parallel layer {target.path}")
        placed = binding._replace(path=target.path, module=target.module, span=target.shard.span, rows=rows)
        is_quantised = quantised.is_quantised(target.module, "weight")
        if is_quantised and binding.role != "whole" and traits_of(target.kind).takes_dense(target.module):
            placed = _on_output(index, placed, target, rows)  # whatever the weight's format, the output is plain
            inputs = target.shard.shape[1:] if binding.role == "diff" else ()
        else:
            inputs = _shape_of(placed)[1:]
        _check_dense(placed, layer, (outputs, *inputs))
        yield placed


def _bind_bare_parameter(index: Index, binding: Binding, layer: Layer) -> Binding:
    path, _, parameter = binding.path.rpartition(".")
    if layer.shapes.keys() != {"diff"}:
        raise BindError(f"{binding.path} is a parameter, not a layer, so it takes only a .diff")
    binding = binding._replace(path=path, module=index.modules[path], parameter=parameter, role="diff", scale=1.0)
    _check_dense(binding, layer, _shape_of(binding))
    return binding


def _shape_of(binding: Binding) -> tuple[int, ...]:
    base = binding.module._parameters.get(binding.parameter)
    if base is None:
        raise BindError(f"it has a .{SUFFIXES[binding.role]}, but {binding.path} has no {binding.parameter}")
    _refuse_quantised(binding)
    return tuple(base.shape)


def _check_dense(binding: Binding, layer: Layer, wanted: tuple[int, ...]) -> None:
    shape = layer.shapes[binding.role]
    if not _same_shape(shape, wanted):
        raise BindError(f"its .{SUFFIXES[binding.role]} has the shape {shape}, where {binding.path} needs {wanted}")


def _refuse_quantised(binding: Binding) -> None:
    if quantised.is_quantised(binding.module, binding.parameter):
        raise BindError(f"the {binding.parameter} of {binding.path} is quantised, so nothing can be added to it")


def _check_parameter(index: Index, binding: Binding) -> None:
    _refuse_quantised(binding)
    if hasattr(index.peft_layers.get(binding.path), "parameter_name"):
        raise BindError(
            f"PEFT has wrapped the parameters of {binding.path}; add that adapter here instead, and stack them"
        )
