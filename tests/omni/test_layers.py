from unittest import mock

import pytest
import torch
from torch import nn

import lora
import weightsync
from rollout.omni.worker import OmniWorker
from tests.omni.layers import experts, hunyuan, weights
from tests.omni.layers.factors import factors
from tests.omni.test_offload import each_strategy
from tests.support import omni
from tests.support.adapters import ATTENTION, call, denoiser_and_inputs, serving, with_peft
from tests.support.devices import require_compiler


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

    left, right = torch.arange(4.0).view(2, 2) - 1, torch.arange(12.0).view(3, 4).sin()
    tensors = {f"{name}.lokr_w{at}": one for name in ("column", "row") for at, one in ((1, left), (2, right))}
    manager.add("lokr", lora.Adapter.from_state_dict(tensors))
    manager.activate({"lokr": 0.5, "policy": 2})
    for name in ("column", "row"):
        expected = base[name] + 2 * change[name] + 0.5 * x @ torch.kron(left, right).T
        torch.testing.assert_close(model[name](x)[0], expected)
        torch.testing.assert_close(model[name].forward(x)[0], expected)  # as some models call it
    manager.detach()
    assert all(torch.equal(layer(x)[0], base[name]) for name, layer in model.items())


def gathered_outputs(rank, ranks, config):
    """Of a plain layer, as Wan's last is under sequence parallelism."""
    from vllm_omni.diffusion.hooks.base import HookRegistry, ModelHook

    class Gather(ModelHook):
        def post_forward(self, module, output):
            return output.repeat(2, 1)

    model, x = nn.ModuleDict({"last": nn.Linear(8, 6)}), torch.randn(3, 8)
    HookRegistry.get_or_create(model.last).register_hook("gather", Gather())
    base, (adapter, dense) = model.last(x), factors({"last": (6, 8)})
    manager = serving(model, adapter)
    torch.testing.assert_close(model.last(x), base + (x @ dense["last"][0].T).repeat(2, 1))
    manager.detach()
    assert model.last(x).equal(base)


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
    model, inputs = denoiser_and_inputs("qwen")
    first, second = (with_peft(model, seed=seed) for seed in range(2))
    theirs = omni.qwen_like(model, config)
    worker = OmniWorker(mock.Mock(pipeline=theirs, offload_backend=None), torch.device("cpu"))
    workers = weights.workers_on(worker)
    good, other = (weightsync.pack(lora.Adapter.from_peft(one), version=at) for at, one in enumerate((first, second)))
    workers.update_lora(good)
    with pytest.raises(weightsync.UpdateError, match="corrupt"):
        workers.update_lora(weightsync.Update(other.manifest, ~other.buffer if rank == ranks - 1 else other.buffer))
    assert [one["adapters"]["policy"]["version"] for one in workers.status()["ranks"]] == [0] * ranks
    worker.before_request()
    torch.testing.assert_close(call(theirs, **inputs, txt_seq_lens=[3, 3]), call(first, **inputs))


@pytest.mark.parametrize("ranks", [1, 2])
def test_on_real_ranks(ranks):
    others = *experts.CHECKS, *hunyuan.CHECKS, *weights.CHECKS
    if ranks == 1:
        require_compiler()
        others = *others, each_strategy
    omni.on_ranks(ranks, linears, gathered_outputs, qwen_image, one_rank_refuses, *others)
