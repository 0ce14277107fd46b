"""Checking one layer of an adapter against the modules that its name leads to."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from lora.binding import vllm_experts
from lora.binding.bypass import bypasser
from lora.binding.index import Index, Slot
from lora.kinds.kind import LayerKind
from lora.layout import Layer, Target
from lora.packing import Span
from lora.sites import ParameterSite


class Miss(Exception):
    """Why one layer does not bind."""


class Destination(NamedTuple):
    name: str
    rows: Span | None = None  # of lora_B, where the adapter's layer is fused and the model's is not
    outputs: int | None = None  # how many rows lora_B then has in all
    halves_swapped: bool = False
    rivals: tuple[str, ...] = ()


class Step(NamedTuple):
    """One term to be: which of the adapter's tensors, cut how, applied where."""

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
    site: type[ParameterSite] = ParameterSite


def steps_for(index: Index, component: str, number: int, layer: Layer, destinations: list[Destination]) -> list[Step]:
    steps: list[Step] = []
    for destination in destinations:
        if destination.rivals:
            raise Miss(f"the flattened name could be any of {list(destination.rivals)}")
        name = destination.name
        module = index.modules.get(name)
        step = Step(number, component, name, module, layer.scale, halves_swapped=destination.halves_swapped)  # type: ignore[arg-type]
        if name in index.experts or vllm_experts.experts_in(module) is not None:
            steps.append(_fused_experts(index, step, layer))
            continue
        if module is not None and any(target.name in module._parameters for target in layer.targets):
            steps.append(_stacked(step, layer))
        elif "down" in layer.shapes:
            steps += _factors(index, step, layer, destination)
        for role, parameter in (("diff", "weight"), ("diff_b", "bias")):
            if role in layer.shapes:
                steps += _difference(
                    index, step._replace(parameter=parameter, role=role, scale=1.0), layer, destination
                )
    for step in steps:
        if culprit := bypasser(index.modules, step.path, step.parameter or "weight"):
            raise Miss(
                f"{culprit} uses the weight of {step.path} without calling the layer, so LoRA cannot take effect"
            )
    return steps


def _slots(index: Index, destination: Destination) -> Iterator[tuple[Slot, tuple[Span, ...], int]]:
    """Each slot to fill, the rows of lora_B that it takes, and how many rows lora_B must have."""
    rows = (destination.rows,) if destination.rows else ()
    own = index.slots.get(destination.name, [])
    for slot in own:
        yield slot, rows, destination.outputs or slot.share.shape[0]
    if fused := index.fused.get(destination.name):
        for member, span in fused.members:
            for slot in index.slots[member]:
                if all(slot.module is not whole.module for whole in own):
                    yield slot, (*rows, span), destination.outputs or fused.outputs


def _factors(index: Index, step: Step, layer: Layer, destination: Destination) -> Iterator[Step]:
    slots = list(_slots(index, destination))
    if not slots:
        advice = "remove PEFT's adapter from it" if hasattr(step.module, "lora_A") else "see lora.register_kind"
        if any(parameter.dim() == 3 for parameter in step.module.parameters(recurse=False)):
            advice = "stacked experts need the config, with its target_parameters"
        raise Miss(f"the module is a {type(step.module).__name__}, which takes no LoRA here; {advice}")
    down, up = layer.shapes["down"], layer.shapes["up"]
    for (path, module, kind, share), rows, outputs in slots:
        wanted = (down[0], *share.shape[1:]), kind._up_shape(module, outputs, down[0])
        if (_without_unit_kernel(down), _without_unit_kernel(up)) != tuple(map(_without_unit_kernel, wanted)):
            raise Miss(f"its shapes are lora_A {down} and lora_B {up}, where {path} needs {wanted[0]} and {wanted[1]}")
        if "magnitude" in layer.shapes and (type(kind)._dora is LayerKind._dora or getattr(module, "groups", 1) > 1):
            raise Miss(f"DoRA (lora_magnitude_vector) is not supported on this {type(module).__name__}")
        yield step._replace(
            path=path,
            module=module,
            kind=kind,
            span=share.span,
            rows=(*rows, share.rows) if share.rows else rows,
            columns=share.columns,
            sharded=bool(share.rows or share.columns),
        )


def _without_unit_kernel(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A 1 × 1 convolution is a linear layer, and Stable Diffusion's projections come as either."""
    return shape[:2] if set(shape[2:]) <= {1} else shape


def _difference(index: Index, step: Step, layer: Layer, destination: Destination) -> Iterator[Step]:
    places: list[tuple[str, Any, Span | None, tuple[Span, ...], tuple[int, ...] | None]] = []
    for slot, rows, outputs in _slots(index, destination):
        if slot.share.rows or slot.share.columns:
            raise Miss(f".{step.role} is not supported on the tensor-parallel layer {slot.path}")
        places.append((slot.path, slot.module, slot.share.span, rows, (outputs,)))
    for path, module, span, rows, leading in places or [(step.path, step.module, None, (), None)]:
        base = module._parameters.get(step.parameter)
        if base is None:
            raise Miss(f"it has a .{step.role}, but {path} has no {step.parameter}")
        wanted = (*leading, *base.shape[1:]) if leading else tuple(base.shape)
        if layer.shapes[step.role] != wanted:
            raise Miss(f"its .{step.role} has the shape {layer.shapes[step.role]}, where {path} needs {wanted}")
        yield step._replace(path=path, module=module, span=span, rows=rows)


def _target(layer: Layer, parameters: Iterable[str]) -> Target:
    """PEFT wraps a module once for each targeted parameter, in the module's order, so the last is outermost."""
    by_name = {target.name: target for target in layer.targets}
    wrapped = [by_name[name] for name in parameters if name in by_name]
    depth = layer.name.count(".base_layer")
    if depth >= len(wrapped):
        raise Miss("the config's target_parameters selects no parameter for it")
    return wrapped[-1 - depth]


def _fused_experts(index: Index, step: Step, layer: Layer) -> Step:
    path, expert, name = index.experts.get(step.path, (step.path, None, ""))
    experts = vllm_experts.experts_in(index.modules[path])
    if why := vllm_experts.unreadable(experts):
        raise Miss(why)
    rank = layer.rank
    if expert is None:
        target = _target(layer, vllm_experts.STACKS)
        step, name, rank = step._replace(scale=target.scale), target.name, target.rank * experts.global_num_experts
    cut = vllm_experts.cuts(experts)[name]
    if layer.shapes != (wanted := {"down": (rank, cut.shape[1]), "up": (cut.shape[0], rank)}):
        raise Miss(f"its shapes are {layer.shapes}, where the {name} of {path} needs {wanted}")
    return step._replace(
        path=path,
        module=experts,
        parameter=cut.parameter,
        span=cut.span,
        rows=(cut.rows,) if cut.rows else (),
        columns=cut.columns,
        sharded=True,
        expert=expert,
        site=vllm_experts.ExpertsSite,
    )


def _stacked(step: Step, layer: Layer) -> Step:
    target = _target(layer, step.module._parameters)
    shape = tuple(getattr(step.module, target.name).shape)
    if len(shape) not in (2, 3):
        raise Miss(f"{target.name} has the shape {shape}, which is neither a matrix nor a stack of them")
    experts, outputs, inputs = shape if len(shape) == 3 else (1, *shape)
    if len(shape) == 3 and getattr(step.module, "is_transposed", False):
        outputs, inputs = inputs, outputs
    wanted = {"down": (experts * target.rank, inputs), "up": (outputs, experts * target.rank)}
    if layer.shapes != wanted:
        raise Miss(f"its shapes are {layer.shapes}, where {step.path}.{target.name} needs {wanted}")
    return step._replace(parameter=target.name, scale=target.scale)
