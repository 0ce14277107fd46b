import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import lora
import weightsync
from tests.support import omni
from tests.support.adapters import ATTENTION, call, denoiser_and_inputs, serving, with_peft


def factors(shapes, bias=False):
    tensors, dense = {}, {}
    for rank, (name, (outputs, inputs)) in enumerate(shapes.items(), 2):
        down, up = torch.randn(rank, inputs) / 4, torch.randn(outputs, rank) / 4
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up, f"{name}.alpha": torch.tensor(3.0)}
        tensors |= {f"{name}.lora_B.bias": torch.ones(outputs)} if bias else {}
        dense[name] = 3 / rank * up @ down, 3 / rank
    return lora.Adapter.from_state_dict(tensors), dense


def collectives(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def linears(rank, ranks, config):
    from vllm.model_executor.layers import linear

    model = nn.ModuleDict(
        {
            "same": linear.ReplicatedLinear(8, 6),
            "column": linear.ColumnParallelLinear(8, 6, gather_output=True),
            "row": linear.RowParallelLinear(8, 6, input_is_parallel=False),
            "merged": linear.MergedColumnParallelLinear(8, [4, 12]),
            "qkv": linear.QKVParallelLinear(8, 2, 4, 1),  # one KV head, on every rank
            "whole": linear.QKVParallelLinear(8, 2, 4, 2),
        }
    )
    model.packed_modules_mapping = {"merged": ["gate", "up"], "qkv": ["q", "k", "v"]}
    for weight in model.parameters():
        weight.data.normal_()
    omni.ready(model)
    x = torch.randn(3, 8)
    base, before = (
        {name: layer(x)[0] for name, layer in model.items()},
        collectives(lambda: [layer(x) for layer in model.values()]),
    )
    sizes = {"same": 6, "column": 6, "row": 6, "gate": 4, "up": 12, "q": 8, "v": 2, "whole": 16}
    adapter, dense = factors({name: (size, 8) for name, size in sizes.items()}, bias=True)
    manager = serving(model, adapter)
    change = {name: x @ matrix.T + bias for name, (matrix, bias) in dense.items()}

    def own(*parts):
        return [part.chunk(ranks, dim=1)[rank] for part in parts]

    change["merged"] = torch.cat(own(change["gate"], change["up"]), dim=1)
    change["qkv"] = torch.cat([*own(change["q"]), torch.zeros(3, 2), change["v"]], dim=1)
    change["whole"] = torch.cat(own(*change["whole"].split([8, 4, 4], dim=1)), dim=1)
    for name, layer in model.items():
        torch.testing.assert_close(layer(x)[0], base[name] + change[name])
    assert collectives(lambda: [layer(x) for layer in model.values()]) == before == (2 if ranks > 1 else 0)
    manager.detach()
    assert all(torch.equal(layer(x)[0], base[name]) for name, layer in model.items())


def qwen_image(rank, ranks, config):
    model, inputs = denoiser_and_inputs("qwen")
    theirs = omni.qwen_like(model, config)
    targets = [*ATTENTION, "add_k_proj", "to_add_out", "net.0.proj", "net.2", "img_mod.1", "img_in", "proj_out"]
    reference = with_peft(model, targets, r=64, rank_pattern={"to_k": 16}, alpha_pattern={"to_v": 40})
    adapter = lora.Adapter.from_peft(reference)
    manager = serving(theirs, adapter)
    assert manager.plan(adapter).keys() == adapter.ranks.keys()
    expected = call(reference, **inputs)
    torch.testing.assert_close(call(theirs, **inputs, txt_seq_lens=[3, 3]), expected)
    assert not torch.allclose(call(model, **inputs), expected, atol=1e-3)

    sharded = lora.Adapter.from_peft(with_peft(model, r=64))
    manager.add("policy", sharded)
    assert manager.memory()["device"] == sharded.nbytes * (1 + 1 / ranks) / 2  # of each layer, one factor is cut


def one_rank_refuses(rank, ranks, config):
    from rollout.omni.extension import Extension

    model, inputs = denoiser_and_inputs("qwen")
    first, second = (with_peft(model, seed=seed) for seed in range(2))
    worker, theirs = Extension(), omni.qwen_like(model, config)
    worker.device = torch.device("cpu")
    worker.model_runner = types.SimpleNamespace(
        pipeline=theirs, offload_backend=None, clear_prompt_embed_cache=lambda: None
    )
    good, other = (weightsync.pack(lora.Adapter.from_peft(one), version=at) for at, one in enumerate((first, second)))
    assert len(worker.update_lora(good.manifest, bytes(good.buffer))["results"]) == ranks
    refusal = worker.update_lora(other.manifest, bytes(~other.buffer if rank == ranks - 1 else other.buffer))
    assert refusal["error"] == "UpdateError"
    assert [one["adapters"]["policy"]["version"] for one in worker.lorasync("status")["results"]] == [0] * ranks
    worker._lorasync_admit()
    torch.testing.assert_close(call(theirs, **inputs, txt_seq_lens=[3, 3]), call(first, **inputs))


def dense_experts(x, w1, w2, weights, chosen):
    gate, up = torch.einsum("th,tkih->tki", x, w1[chosen.long()]).chunk(2, dim=-1)
    return torch.einsum("tki,tkhi,tk->th", functional.silu(gate) * up, w2[chosen.long()], weights)


def experts(rank, ranks, config):
    """The real layer, with PyTorch arithmetic in place of its compiled kernel, which this build lacks for CPUs."""
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

    class Stacks(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up_proj, self.down_proj = (
                nn.Parameter(torch.randn(3, 128, 32) / 8),
                nn.Parameter(torch.randn(3, 32, 64) / 8),
            )

        def forward(self, *routing):
            return dense_experts(x, self.gate_up_proj, self.down_proj, *routing)

    plain, x = nn.ModuleDict({"experts": Stacks()}), torch.randn(5, 32)
    routing = torch.rand(5, 2), torch.randint(3, (5, 2))
    model = nn.ModuleDict(
        {"experts": FusedMoEFactory(3, 2, 32, 64, params_dtype=torch.float32, prefix="experts", dp_size=1, pcp_size=1)}
    )
    layer, seen = model.experts.routed_experts, []
    for number in range(3):
        gate, up = plain.experts.gate_up_proj[number].chunk(2)
        for shard, weight, matrix in (
            ("w1", layer.w13_weight, gate),
            ("w3", layer.w13_weight, up),
            ("w2", layer.w2_weight, plain.experts.down_proj[number]),
        ):
            weight.weight_loader(weight, matrix, "weight", shard, number)

    def kernel(hidden_states, w1, w2, topk_weights, topk_ids, **_):
        seen.append((w1, w2))
        return dense_experts(hidden_states, w1, w2, topk_weights, topk_ids)

    def run():
        output = layer.forward_modular(x, *routing)
        torch.distributed.all_reduce(output)
        return output

    layer.quant_method.moe_kernel = types.SimpleNamespace(
        apply=kernel, is_monolithic=False, fused_experts=types.SimpleNamespace(consumes_expert_mask=False)
    )
    reference = with_peft(
        plain, [], target_parameters=["experts.gate_up_proj", "experts.down_proj"], rank_pattern={"down_proj": 2}
    )
    for backend in ("CPU", "AITER", "FLASHINFER_TRTLLM", "FLASHINFER_CUTLASS"):
        layer.quant_method.unquantized_backend = UnquantizedMoeBackend[backend]
        with pytest.raises(lora.AdapterError, match=f"the {backend} kernel repacks"):
            serving(model, lora.Adapter.from_peft(reference))
    layer.quant_method.unquantized_backend = UnquantizedMoeBackend.TRITON
    base = run()
    torch.testing.assert_close(base, plain.experts(*routing))
    manager = serving(model, lora.Adapter.from_peft(reference))
    torch.testing.assert_close(run(), reference.base_model.model.experts(*routing))

    apart, dense = factors(
        {"experts.0.gate_proj": (64, 32), "experts.2.up_proj": (64, 32), "experts.2.down_proj": (32, 64)}
    )
    manager.add("policy", apart)
    plain.experts.gate_up_proj[0, :64] += dense["experts.0.gate_proj"][0]
    plain.experts.gate_up_proj[2, 64:] += dense["experts.2.up_proj"][0]
    plain.experts.down_proj[2] += dense["experts.2.down_proj"][0]
    torch.testing.assert_close(run(), plain.experts(*routing))
    manager.deactivate()
    assert torch.equal(run(), base)
    assert seen[-1][0] is layer.w13_weight
    assert seen[-1][1] is layer.w2_weight


@pytest.mark.parametrize("ranks", [1, 2])
def test_on_real_ranks(ranks):
    omni.on_ranks(ranks, linears, qwen_image, one_rank_refuses, experts)
