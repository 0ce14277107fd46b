"""Binding factors to stacks of experts, and to single experts in vLLM's fused layers."""

from collections.abc import Iterable, Iterator

from torch import nn

from lora.binding.binding import BindError, Binding, HeldExperts
from lora.binding.index import Index
from lora.binding.vllm_experts import Cut, ExpertsHook
from lora.layout import Layer, TargetParameter


def _target_parameter(layer: Layer, parameters: Iterable[str]) -> TargetParameter:
    """PEFT wraps a module once for each targeted parameter, in the module's order, so the last is outermost."""
    by_name = {target.name: target for target in layer.targets}
    wrapped = [by_name[name] for name in parameters if name in by_name]
    depth = layer.name.count(".base_layer")
    if depth >= len(wrapped):
        raise BindError("the config's target_parameters selects no parameter for it")
    return wrapped[-1 - depth]


def expert_stack(index: Index, binding: Binding, layer: Layer) -> Iterator[Binding]:
    experts = index.experts[binding.path]
    if why := experts.refusal(stacked=True):
        raise BindError(why)
    target = _target_parameter(layer, experts.stacks)
    cut = experts.stacks[target.name]
    check_factors(layer, f"the {target.name} of {binding.path}", cut.shape, target.rank * experts.count)
    if experts.held:
        held = HeldExperts(experts.held, experts.count) if len(experts.held) < experts.count else None
        yield _on_experts(binding, experts.module, cut)._replace(scale=target.scale, held=held)


def one_expert(index: Index, binding: Binding, layer: Layer) -> Iterator[Binding]:
    """Another rank's expert yields nothing, but is checked all the same, so that every rank refuses alike."""
    fused = index.fused.get(binding.path)
    for member, span in fused.members if fused else [(binding.path, None)]:
        path, number, name = index.projections[member]
        experts = index.experts[path]
        if why := experts.refusal(stacked=False):
            raise BindError(why)
        cut = experts.projections[name]
        check_factors(layer, binding.path, (fused.outputs, cut.shape[1]) if fused else cut.shape, layer.rank)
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


def check_factors(layer: Layer, what: str, matrix: tuple[int, int], rank: int) -> None:
    outputs, inputs = matrix
    wanted = {"down": (rank, inputs), "up": (outputs, rank)}
    if layer.shapes != wanted:
        raise BindError(f"its shapes are {layer.shapes}, where {what} needs {wanted}")


def stacked(binding: Binding, layer: Layer) -> Binding:
    target = _target_parameter(layer, binding.module._parameters)
    shape = tuple(getattr(binding.module, target.name).shape)
    if len(shape) not in (2, 3):
        raise BindError(f"{target.name} has the shape {shape}, which is neither a matrix nor a stack of them")
    experts, outputs, inputs = shape if len(shape) == 3 else (1, *shape)
    if len(shape) == 3 and getattr(binding.module, "is_transposed", False):
        outputs, inputs = inputs, outputs
    check_factors(layer, f"{binding.path}.{target.name}", (outputs, inputs), experts * target.rank)
    return binding._replace(parameter=target.name, scale=target.scale)
