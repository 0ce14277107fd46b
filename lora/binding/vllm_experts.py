"""vLLM's fused mixture-of-experts layer, recognised without importing vLLM.

Its own kernel always runs, and is never given a LoRA context. With an adapter active, the kernel is handed adapted
copies of that one layer's weights, which is PEFT's arithmetic for stacked experts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from lora.hooks import ParameterHook
from lora.packing import Span

# PEFT's names for the stacks, in the order in which transformers' modules hold them, and vLLM's.
STACKS = {"gate_up_proj": "w13_weight", "down_proj": "w2_weight"}
_UNREPACKED = ("TRITON", "BATCHED_TRITON")


class Cut(NamedTuple):
    """Where some LoRA factors land in this rank's weights."""

    parameter: str
    shape: tuple[int, int]  # one expert's whole matrix
    span: Span | None
    rows: Span | None
    columns: Span | None


class ExpertsHook(ParameterHook):
    def intercept(self) -> list[Callable[[], None]]:
        # These run inside vLLM's custom operator, where compiled code cannot skip them as it could a hook.
        entries = ("forward_modular", "forward_monolithic")
        for name in entries:
            self.module.__dict__[name] = functools.partial(self._run, getattr(self.module, name))
        return [functools.partial(delattr, self.module, name) for name in entries]

    def _run(self, entry: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            self.before(self.module, args)
            return entry(*args, **kwargs)
        finally:
            self.after(self.module, args, None)


def experts_in(module: nn.Module | None) -> Any:
    experts = None if module is None else module._modules.get("routed_experts")
    return experts if hasattr(experts, "moe_config") else None


def unreadable(experts: Any) -> str | None:
    method, config = experts.quant_method, experts.moe_config
    backend = getattr(getattr(method, "unquantized_backend", None), "name", None)
    if backend is None:
        return f"its experts are quantised by {type(method).__name__}, whose weights we cannot read"
    if backend not in _UNREPACKED and (backend != "CPU" or method.moe_kernel is not None):
        return f"the {backend} kernel repacks expert weights in a way that we cannot read; use moe_backend='triton'"
    if config.moe_parallel_config.use_ep:
        return "expert parallelism is not supported; shard the experts by tensor parallelism"
    if not config.is_act_and_mul or experts.is_fused_checkpoint_transposed or "OAI" in config.activation.name:
        return "its experts are not laid out as a gate above an up projection"
    return None


def cuts(experts: Any) -> dict[str, Cut]:
    """By the name of a stack, or of one expert's projection."""
    parallel = experts.moe_config.moe_parallel_config
    hidden, own = experts.hidden_size, experts.intermediate_size_per_partition
    whole, shard = own * parallel.tp_size, Span(parallel.tp_rank * own, own)
    down = Cut("w2_weight", (hidden, whole), None, None, shard)
    return {
        "gate_up_proj": Cut("w13_weight", (2 * whole, hidden), None, shard._replace(groups=2), None),
        "down_proj": down,
        experts.ckpt_gate_proj_name: Cut("w13_weight", (whole, hidden), Span(0, own), shard, None),
        experts.ckpt_up_proj_name: Cut("w13_weight", (whole, hidden), Span(own, own), shard, None),
        experts.ckpt_down_proj_name: down,
    }
