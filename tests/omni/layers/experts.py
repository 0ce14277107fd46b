"""vLLM's fused experts, through the real layer's whole forward pass, against plain stacks of weights."""

import tempfile
from typing import get_args
from unittest import mock

import pytest
import torch
from torch import nn

import lora
import sleepwake
from lora.manager import plan_for
from tests.omni.layers.factors import factors
from tests.support import omni
from tests.support.adapters import serving, with_peft

COUNT, HIDDEN, INNER = 5, 32, 64  # two ranks hold three experts and two
EXPERT_PARALLEL = {"enable_expert_parallel": True}
# vLLM's options, and the experts that each of two ranks then has.
PLACEMENTS = [
    ({}, [range(COUNT)] * 2),
    (EXPERT_PARALLEL | {"expert_placement_strategy": "linear"}, [[0, 1, 2], [3, 4]]),
    (EXPERT_PARALLEL | {"expert_placement_strategy": "round_robin"}, [[0, 2, 4], [1, 3]]),
]


class Stacks(nn.Module):
    """The trainer's experts, as transformers holds them."""

    def __init__(self, gated):
        super().__init__()
        self.first = "gate_up_proj" if gated else "up_proj"
        self.register_parameter(self.first, nn.Parameter(torch.randn(COUNT, INNER * (1 + gated), HIDDEN) / 8))
        self.down_proj = nn.Parameter(torch.randn(COUNT, HIDDEN, INNER) / 8)

    def forward(self, x, router_logits):
        return omni.dense_experts(x, getattr(self, self.first), self.down_proj, *omni.top_experts(router_logits, 2))


class Pair:
    """The same experts for a trainer and in vLLM's layer, with tokens that reach them all."""

    def __init__(self, gated=True, **options):
        from vllm.model_executor.layers.fused_moe import FusedMoEFactory

        self.plain = nn.ModuleDict({"experts": Stacks(gated)})
        self.inputs = torch.randn(2 * COUNT, HIDDEN), torch.randn(2 * COUNT, COUNT) + 5 * torch.eye(COUNT).repeat(2, 1)
        options |= {"params_dtype": torch.float32, "prefix": "experts", "dp_size": 1, "pcp_size": 1}
        # vLLM places experts round-robin only where they have groups.
        layer = FusedMoEFactory(COUNT, 2, HIDDEN, INNER, num_expert_group=COUNT, **options)
        self.model, self.weights = nn.ModuleDict({"experts": layer}), layer.routed_experts
        for number, (first, down) in enumerate(zip(*self.plain.parameters(), strict=True)):
            for shard, matrix in [*zip(("w1", "w3"), first.split(INNER), strict=False), ("w2", down)]:
                weight = self.weights.w2_weight if shard == "w2" else self.weights.w13_weight
                weight.weight_loader(weight, matrix, "weight", shard, number)
        omni.ready(self.model)

    def run(self):
        with omni.forward_pass():
            return self.model.experts(*self.inputs)

    def trained(self, **options):
        names = [name for name, _ in self.plain.named_parameters()]
        return with_peft(self.plain, [], target_parameters=names, **options)

    def assert_equals(self, trainer):
        torch.testing.assert_close(self.run(), trainer.experts(*self.inputs))

    def assert_serves(self, places):
        """`places` has each adapted matrix by the adapter's name for it, as a view of the trainer's weights."""
        adapter, dense = factors({f"experts.{name}": matrix.shape for name, matrix in places.items()})
        manager, before = serving(self.model, adapter), self.plain.experts(*self.inputs)
        for name, matrix in places.items():
            matrix += dense[f"experts.{name}"][0]
        self.assert_equals(self.plain)
        assert not torch.allclose(self.run(), before, atol=1e-3)
        return manager, adapter


def placements(rank, ranks):
    """Under each way to split the layer, a pair and the experts of which this rank has all or part."""
    from vllm.config.parallel import ExpertPlacementStrategy

    tested = {options["expert_placement_strategy"] for options, _ in PLACEMENTS[1:]}
    assert tested == set(get_args(ExpertPlacementStrategy))
    for options, held in PLACEMENTS if ranks > 1 else PLACEMENTS[:1]:
        with omni.parallel(**options):
            yield Pair(), list(held[rank])


def stacked_factors(rank, ranks, config):
    for pair, held in placements(rank, ranks):
        pair.assert_equals(pair.plain)
        trainer = pair.trained(r=64, rank_pattern={"down_proj": 128}, lora_alpha=20)
        adapter = lora.Adapter.from_peft(trainer)
        manager = serving(pair.model, adapter)
        pair.assert_equals(trainer)
        if len(held) < COUNT:
            assert manager.memory()["device"] * COUNT == adapter.nbytes * len(held)
        trainer = pair.trained(r=64, rank_pattern={"down_proj": 128}, lora_alpha=20, seed=1)
        manager.add("policy", lora.Adapter.from_peft(trainer))  # written over the first
        pair.assert_equals(trainer)


def factors_for_each_expert(rank, ranks, config):
    for pair, held in placements(rank, ranks):
        first, down = pair.plain.parameters()
        places = {"0.gate_proj": first[0, :INNER], "2.up_proj": first[2, INNER:], "3.gate_up_proj": first[3]}
        places |= {f"{number}.down_proj": down[number] for number in range(1, COUNT)}
        manager, adapter = pair.assert_serves(places)
        bound = {name for name, modules in manager.plan(adapter).items() if modules}
        assert bound == {f"experts.{name}" for name in places if int(name[0]) in held}
        twice, _ = factors({"experts.3.gate_up_proj": (2 * INNER, HIDDEN), "experts.3.up_proj": (INNER, HIDDEN)})
        with pytest.raises(lora.AdapterError, match=r"adapts experts\.3\.up_proj, and so does"):
            manager.add("twice", twice)


def an_adapter_for_another_ranks_expert(rank, ranks, config):
    for pair, held in placements(rank, ranks):
        manager, adapter = pair.assert_serves({"0.down_proj": pair.plain.experts.down_proj[0]})
        assert (manager.memory()["device"] > 0) == ("forward_modular" in vars(pair.weights)) == (0 in held)
        assert plan_for(manager, adapter).components == {""}  # by which ranks decide together to drop cached prompts
        manager.add("policy", adapter)
        manager.release()
        manager.add("waiting", adapter, on_host=True)
        manager.restore()
        manager.activate("waiting")
        pair.assert_equals(pair.plain)
        with pytest.raises(lora.AdapterError, match=r"experts\.0\.down_proj needs"):
            manager.add("misshapen", factors({"experts.0.down_proj": (HIDDEN, INNER // 2)})[0])
        with pytest.raises(lora.AdapterError, match="no such layer"):
            manager.add("beyond", factors({f"experts.{COUNT}.down_proj": (HIDDEN, INNER)})[0])


def a_push_during_sleep(rank, ranks, config):
    for pair, _ in placements(rank, ranks):
        trainer = pair.trained()
        with tempfile.TemporaryDirectory() as folder:
            sleeper = sleepwake.Sleeper(pair.model, directory=folder)
            sleeper.sleep(level=2)
            serving(pair.model, lora.Adapter.from_peft(trainer))
            sleeper.wake()
            pair.assert_equals(trainer)
            sleeper.close()


def without_gates():
    """vLLM makes such a layer only for a GPU's kernel."""
    from vllm.model_executor.layers.fused_moe import config, unquantized_fused_moe_method

    triton = unquantized_fused_moe_method.UnquantizedMoeBackend.TRITON, None
    with (
        mock.patch.object(config, "current_platform"),
        mock.patch.object(unquantized_fused_moe_method, "select_unquantized_moe_backend", return_value=triton),
    ):
        return Pair(gated=False, activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None))


def other_layouts(rank, ranks, config):
    for options, _ in PLACEMENTS[: 2 if ranks > 1 else 1]:
        with omni.parallel(**options):
            pair = Pair(ckpt_names=("w1", "w2", "w3"), is_fused_checkpoint_transposed=True)
            first, down = pair.plain.parameters()
            places = {"0.w1": first[0, :INNER], "4.w3": first[4, INNER:], "3.w2": down[3], "1.down_proj": down[1]}
            pair.assert_serves(places)
        with omni.parallel(**options):
            pair = without_gates()
            trainer = pair.trained()
            manager = serving(pair.model, lora.Adapter.from_peft(trainer))
            pair.assert_equals(trainer)
            manager.detach()
            first, down = pair.plain.parameters()
            pair.assert_serves({"0.up_proj": first[0], "4.up_proj": first[4], "3.down_proj": down[3]})


def operations(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return sorted(event.name for event in profile.events() if event.name.startswith(("aten::", "c10d::")))


def an_idle_layer_does_no_work_for_lora(rank, ranks, config):
    for pair, _ in placements(rank, ranks):
        pair.model["other"] = nn.Linear(2, 2)
        base, plain_work = pair.run(), operations(pair.run)
        manager = serving(pair.model, lora.Adapter.from_peft(pair.trained()))
        assert len(operations(pair.run)) > len(plain_work)
        manager.add("elsewhere", factors({"other": (2, 2)})[0])
        for name, scale in (("policy", 0), ("elsewhere", 1)):
            manager.activate(name, scale)
            assert operations(pair.run) == plain_work
            assert torch.equal(pair.run(), base)
            given = pair.weights.quant_method.moe_kernel.apply.call_args.kwargs
            assert given["w1"] is pair.weights.w13_weight
            assert given["w2"] is pair.weights.w2_weight


def refusals(rank, ranks, config):
    def assert_refused(pair, why):
        one_expert, _ = factors({"experts.0.down_proj": (HIDDEN, INNER)})
        for adapter in (one_expert, lora.Adapter.from_peft(pair.trained())):
            with pytest.raises(lora.AdapterError, match=why):
                serving(pair.model, adapter)

    with omni.parallel(enable_eplb=True, **EXPERT_PARALLEL):
        assert_refused(Pair(enable_eplb=True, num_redundant_experts=1), "EPLB moves experts")
    with omni.parallel(**EXPERT_PARALLEL):
        pair = Pair()
    with mock.patch.object(pair.weights, "hidden_size", 2 * HIDDEN):
        assert_refused(pair, "padded")
    with mock.patch.object(pair.weights, "local_num_experts", pair.weights.local_num_experts + 1):
        assert_refused(pair, "shared experts are fused")
    method = pair.weights.quant_method
    for backend in ("CPU", "AITER", "FLASHINFER_CUTLASS", "FLASHINFER_TRTLLM"):
        method.unquantized_backend = type(method.unquantized_backend)[backend]
        assert_refused(pair, f"the {backend} kernel repacks")
    pair.weights.moe_config.is_lora_enabled = True
    assert_refused(pair, "vLLM's own LoRA")


CHECKS = [
    stacked_factors,
    factors_for_each_expert,
    an_adapter_for_another_ranks_expert,
    a_push_during_sleep,
    other_layouts,
    an_idle_layer_does_no_work_for_lora,
    refusals,
]
