import pytest
import torch
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from torch._dynamo.testing import CompileCounter

import lora
from tests.support.adapters import LAYERS, adapter_for, call, denoiser_and_inputs, net, pixels, serving, with_peft


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def test_new_values_alpha_scale_and_name_do_not_recompile():
    model, eager, x, counter = net(), net(), pixels(), CompileCounter()
    managers = [serving(one, adapter_for(net())) for one in (model, eager)]
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    seen = [call(compiled, x)]
    for name, options, scale in [("policy", {"seed": 1}, 1), ("policy", {"lora_alpha": 4}, 1), ("ema", {}, 0.3)]:
        for manager in managers:
            manager.add(name, adapter_for(net(), **options))
            manager.activate(name, scale)
        seen.append(call(compiled, x))
        torch.testing.assert_close(seen[-1], call(eager, x))
        assert not torch.allclose(seen[-1], seen[-2])
    assert counter.frame_count == 1


@pytest.mark.parametrize("hooked", [False, True])
def test_an_adapter_added_after_compiling_takes_effect(hooked):
    model, x, reference = net(), pixels(), with_peft(net(), LAYERS)
    model.requires_grad_(False)
    if hooked:
        for layer in model.children():
            layer.forward = layer.forward
    compiled = torch.compile(model, backend="eager")
    base = call(compiled, x)
    manager = serving(compiled, lora.Adapter.from_peft(torch.compile(reference)))
    torch.testing.assert_close(call(compiled, x), call(reference, x))
    manager.deactivate()
    assert torch.equal(call(compiled, x), base)


def test_compiled_blocks_bind_by_the_same_names_and_share_one_graph():
    model, inputs = denoiser_and_inputs("sd3")
    reference, counter = with_peft(model, ["ff.net.2"]), CompileCounter()
    for block in model.transformer_blocks:
        block.ff = torch.compile(block.ff, backend=counter)
    serving(model, lora.Adapter.from_peft(reference))
    torch.testing.assert_close(call(model, **inputs), call(reference, **inputs))
    assert counter.frame_count == 1


def test_a_model_that_is_fused_after_add_compiles_whole():
    model, x = Attention(8, heads=1, dim_head=8), torch.randn(1, 3, 8)
    reference = with_peft(model, ["to_v"])
    serving(model, lora.Adapter.from_peft(reference))
    model.fuse_projections()
    model.set_processor(FusedAttnProcessor2_0())
    compiled = torch.compile(lambda: model(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(call(compiled), call(reference, x))


def test_a_model_may_slice_its_adapted_layers():
    class Sliced(torch.nn.Module):
        def forward(self, x):
            return [layer(x) for layer in self.rest[1:]]

    model, x = Sliced(), torch.ones(2)
    model.rest = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)])
    reference = with_peft(model, ["1"])
    serving(model, lora.Adapter.from_peft(reference))
    assert torch.equal(call(torch.compile(model, backend="eager", fullgraph=True), x), call(reference, x))
