"""vLLM's fused mixture-of-experts layer, recognised without importing vLLM.

Its own kernel always runs, and is never given a LoRA context. With an adapter active, the kernel is handed adapted
copies of that one layer's weights, which is PEFT's arithmetic for stacked experts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from lora.hooks.parameter import ParameterHook
from lora.packing import Span

_UNREPACKED = ("TRITON", "BATCHED_TRITON")


class Cut(NamedTuple):
    """Where some LoRA factors land in this rank's weights."""

    parameter: str
    shape: tuple[int, int]  # one expert's whole matrix
    span: Span | None
    rows: Span | None
    columns: Span | None


class ExpertsHook(ParameterHook):
    """A hook that hands vLLM's fused kernel adapted copies of the experts' weights."""

    def intercept(self) -> list[Callable[[], None]]:
        # These run inside vLLM's custom operator, where compiled code cannot skip them as it could a hook.
        entries = ("forward_modular", "forward_monolithic")
        for name in entries:
            self.module.__dict__[name] = functools.partial(self._run, getattr(self.module, name))
        return [functools.partial(delattr, self.module, name) for name in entries]

    def _run(self, entry: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.loras:
            return entry(*args, **kwargs)
        try:
            self.before(self.module, (*args, *kwargs.values()))
            return entry(*args, **kwargs)
        finally:
            self.after(self.module, args, None)


class Experts:
    """One layer as this rank holds it: a slice of every expert, or under expert parallelism some whole experts."""

    def __init__(self, layer: Any) -> None:
        self.module = layer.routed_experts  # it has the weights
        self.count: int = self.module.global_num_experts
        self._router = layer.router
        self._config = self.module.moe_config

    @functools.cached_property
    def held(self) -> tuple[int, ...]:
        """The numbers of this rank's experts, in the order of its weights, from the map that loaded them."""
        expert_map = self.module.expert_map_manager.expert_map
        if expert_map is None:
            return tuple(range(self.count))
        places = expert_map.tolist()
        own = [number for number in range(self.count) if places[number] >= 0]
        return tuple(sorted(own, key=places.__getitem__))

    @functools.cached_property
    def projections(self) -> dict[str, Cut]:
        """Each expert's matrices, by their usual names."""
        parallel = self._config.moe_parallel_config
        hidden = self._config.hidden_dim_unpadded
        local_size = self._config.intermediate_size_per_partition_unpadded
        full_size = local_size * parallel.tp_size
        shard = Span(parallel.tp_rank * local_size, local_size)
        first = Cut("w13_weight", (full_size, hidden), None, shard, None)
        down = Cut("w2_weight", (hidden, full_size), None, None, shard)
        if not self._config.is_act_and_mul:
            return {"up_proj": first, "down_proj": down}
        gate, up = first._replace(span=Span(0, local_size)), first._replace(span=Span(local_size, local_size))
        return {"gate_proj": gate, "up_proj": up, "down_proj": down}

    @functools.cached_property
    def stacks(self) -> dict[str, Cut]:
        """The matrices of all the experts together, named and ordered as in transformers' modules."""
        if not self._config.is_act_and_mul:
            return self.projections
        gate = self.projections["gate_proj"]
        assert gate.rows is not None
        outputs, inputs = gate.shape
        both = Cut("w13_weight", (2 * outputs, inputs), None, gate.rows._replace(groups=2), None)
        return {"gate_up_proj": both, "down_proj": self.projections["down_proj"]}

    @functools.cached_property
    def other_names(self) -> dict[str, list[str]]:
        """What else an adapter may call an expert's projections: the checkpoint's names, and two of them fused."""
        module = self.module
        if self._config.is_act_and_mul:
            names = {module.ckpt_gate_proj_name: ["gate_proj"], module.ckpt_up_proj_name: ["up_proj"]}
            names["gate_up_proj"] = ["gate_proj", "up_proj"]
        else:
            names = {module.ckpt_gate_proj_name: ["up_proj"]}
        names[module.ckpt_down_proj_name] = ["down_proj"]
        return {name: members for name, members in names.items() if name not in self.projections}

    def refusal(self, stacked: bool) -> str | None:
        """Return the reason why no adapter can be applied to the layer, or None."""
        config = self._config
        if reason := self._kernel_refusal():
            return reason
        if config.moe_parallel_config.enable_eplb or self._router.eplb_state is not None:
            return "EPLB moves experts between ranks as the model runs, which we cannot follow; leave enable_eplb off"
        if len(self.held) != self.module.local_num_experts:
            return "its shared experts are fused into the routed experts' weights, which is not supported"
        sizes = self.module.hidden_size, self.module.intermediate_size_per_partition
        if sizes != (config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded):
            return f"its weights are padded to {sizes}, which is not supported; choose another all2all_backend"
        if "OAI" in config.activation.name or (stacked and self.module.is_fused_checkpoint_transposed):
            return "its experts are not laid out as a gate above an up projection"
        return None

    def _kernel_refusal(self) -> str | None:
        method = self.module.quant_method
        backend = getattr(getattr(method, "unquantized_backend", None), "name", None)
        if backend is None:
            return f"its experts are quantised by {type(method).__name__}, whose weights we cannot read"
        if backend in _UNREPACKED or (backend == "CPU" and method.moe_kernel is None):
            return None
        advice = "use moe_backend='triton'"
        if self._config.is_lora_enabled:
            advice += ", and switch off vLLM's own LoRA, which overrides that"
        return f"the {backend} kernel repacks expert weights in a way that we cannot read; {advice}"


def experts_in(module: nn.Module) -> Experts | None:
    """Return the module's experts if it is vLLM's fused mixture-of-experts layer, and otherwise None."""
    return Experts(module) if hasattr(module._modules.get("routed_experts"), "moe_config") else None
