"""vLLM's linear layers. A rank adds its shard's delta before the layer's own collective, so LoRA needs none."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers import linear

from lora.kinds.kind import LayerKind, OutputHook, Shard, Traits, traits_of
from lora.packing import Span, spans

_KNOWN = (
    linear.ReplicatedLinear,
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.RowParallelLinear,
)


class VllmLinear(LayerKind):
    """vLLM's replicated, column-parallel and row-parallel linear layers."""

    manages_placement = True

    def matches(self, module: nn.Module) -> bool:
        # vLLM's other subclasses of these shard in ways of their own.
        return next((cls for cls in type(module).__mro__ if cls.__module__ == linear.__name__), None) in _KNOWN

    def shape(self, module: Any) -> tuple[int, ...]:
        return sum(size for size, _ in _members(module)), module.input_size


class VllmLinearTraits(Traits):
    """The traits of a vLLM layer, which may hold one rank's shards of several fused members."""

    def shards(self, module: Any, name: str, declared: dict[str, list[str]]) -> list[Shard]:
        split = module.tp_size > 1 and not isinstance(module, linear.ReplicatedLinear)
        if isinstance(module, linear.RowParallelLinear):
            width = module.input_size_per_partition
            columns = Span(module.tp_rank * width, width) if split else None
            return [Shard(name, self.kind.shape(module), columns=columns)]
        members = _members(module)
        names = [name] if len(members) == 1 else declared.get(name, [])
        if len(names) != len(members):  # undeclared: it still takes an adapter under its own, fused name
            names = [f"{name}[{number}]" for number in range(len(members))]
        shards = []
        for member, (size, copies), span in zip(names, members, spans(module.output_partition_sizes), strict=True):
            rows = Span(module.tp_rank // copies * span.size, span.size) if split else None
            shards.append(Shard(member, (size, module.input_size), span if len(members) > 1 else None, rows))
        return shards

    def takes_dense(self, module: Any) -> bool:
        return True

    def intercept(self, module: Any, hook: OutputHook) -> Callable[[], None]:
        original = module.quant_method
        module.quant_method = copy.copy(original)  # of the same class, which vLLM asks after
        module.quant_method.apply = functools.partial(_apply, original, hook)
        return lambda: setattr(module, "quant_method", original)


traits_of.register(VllmLinear, VllmLinearTraits)


def _apply(
    method: Any, hook: OutputHook, layer: nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    hook.was_called = True
    output = method.apply(layer, x, bias)
    return hook.adapt(x, output) if hook.loras else output


def _members(module: Any) -> list[tuple[int, int]]:
    """Return each member's whole output size, and how many ranks hold each of its shards."""
    if isinstance(module, linear.QKVParallelLinear):
        heads, copies = module.total_num_kv_heads, module.num_kv_head_replicas
        query = module.total_num_heads * module.head_size
        return [(query, 1), (heads * module.head_size, copies), (heads * module.v_head_size, copies)]
    return [(size, 1) for size in getattr(module, "output_sizes", [module.output_size])]
