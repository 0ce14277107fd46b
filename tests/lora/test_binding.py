import copy

import peft
import pytest
import torch
from torch import nn

import lora
from tests.support import tiny
from tests.support.adapters import adapter_for, call, denoiser_and_inputs, net, pixels, serving, with_peft


def factors(**shapes):
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, (outputs, inputs, rank) in shapes.items():
        tensors[f"{name}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator)
        tensors[f"{name}.lora_B.weight"] = torch.randn(outputs, rank, generator=generator)
    return tensors


def product(tensors, name):
    return tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"first": (16, 8, 2), "secnod": (8, 16, 2)}, r"secnod: the model has no such layer \(the nearest is second"),
        ({"first": (16, 8, 2), "second": (8, 15, 2)}, r"second: its shapes are lora_A \(2, 15\)"),
        ({"first": (8, 16, 2)}, "first: its shapes"),
    ],
)
def test_one_miss_refuses_the_whole_and_the_old_adapter_serves(shapes, message):
    model, x = net(), pixels()
    manager, expected = serving(model, adapter_for(net())), call(model, x)
    with pytest.raises(lora.AdapterError, match=message):
        manager.add("policy", lora.Adapter.from_state_dict(factors(**shapes)))
    assert torch.equal(call(model, x), expected)


@pytest.mark.parametrize(("theirs", "listed"), [("to_out.0", False), ("to_out", True)])
def test_to_out_binds_with_or_without_its_index(theirs, listed):
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    expected = call(layer, x) + x @ product(tensors := factors(**{f"attn.{theirs}": (4, 4, 2)}), f"attn.{theirs}").T
    model = nn.ModuleDict({"attn": nn.ModuleDict({"to_out": nn.ModuleList([layer]) if listed else layer})})
    serving(model, lora.Adapter.from_state_dict(tensors))
    torch.testing.assert_close(call(layer, x), expected)


@pytest.mark.parametrize("allowed", [["first", "second"], "first|sec.*"])
def test_target_modules_as_list_or_regex(allowed):
    assert serving(net(), adapter_for(net(), allowed), target_modules=allowed).active == "policy"
    with pytest.raises(lora.AdapterError, match="conv is outside"):
        serving(net(), adapter_for(net()), target_modules=allowed)


def test_two_transformers_ask_for_a_component():
    pipeline, (_, inputs) = tiny.make("wan22"), denoiser_and_inputs("wan")
    reference, first = with_peft(pipeline.transformer_2), call(pipeline.transformer, **inputs)
    with pytest.raises(lora.AdapterError, match=r"transformer and transformer_2.*component="):
        serving(pipeline, lora.Adapter.from_peft(reference))
    serving(pipeline, lora.Adapter.from_peft(reference, component="transformer_2"))
    assert torch.equal(call(pipeline.transformer_2, **inputs), call(reference, **inputs))
    assert torch.equal(call(pipeline.transformer, **inputs), first)


def test_one_adapter_reaches_denoiser_and_text_encoders():
    pipeline, trainer, tokens = tiny.make("flux"), tiny.make("flux"), torch.tensor([[0, 5, 6, 1]])
    for name, targets in {"transformer": ["to_q"], "text_encoder": ["q_proj"], "text_encoder_2": ["v", "wo"]}.items():
        vars(trainer)[name] = with_peft(getattr(trainer, name), targets)
    adapter = lora.Adapter.from_peft(trainer)
    serving(pipeline, adapter)
    for name in ("text_encoder", "text_encoder_2"):
        assert torch.equal(call(getattr(pipeline, name), tokens), call(getattr(trainer, name), tokens))
    with pytest.raises(lora.AdapterError, match="text_encoder"):
        serving(tiny.make("flux").transformer, adapter)


@pytest.mark.parametrize("component", [None, "dit", "transformer"])
def test_a_dit_inside_a_module_or_a_plain_object(component):
    reference, x = with_peft(net(), ["first"]), pixels()
    for holder in (
        nn.ModuleDict({"dit": net()}),
        type("Holder", (), {"__init__": lambda self: setattr(self, "dit", net())})(),
    ):
        serving(holder, lora.Adapter.from_peft(reference, component=component))
        assert torch.equal(call(holder.dit, x), call(reference, x))


@pytest.mark.filterwarnings("ignore:.*fuse")
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("name", ["flux", "sd3", "wan", "sd"])
def test_fuse_qkv_projections_before_or_after(name, fuse_first, dora):
    model, inputs = denoiser_and_inputs(name)
    targets = ["to_q", "to_v", "add_k_proj"]
    reference = with_peft(model, targets, rank_pattern={"to_v": 2}, use_dora=dora)
    if fuse_first:
        model.fuse_qkv_projections()
    serving(model, lora.Adapter.from_peft(reference))
    if not fuse_first:
        model.fuse_qkv_projections()
    torch.testing.assert_close(call(model, **inputs), call(reference, **inputs))
    model.unfuse_qkv_projections()
    torch.testing.assert_close(call(model, **inputs), call(reference, **inputs))


@pytest.mark.parametrize("name", ["flux", "wan"])
def test_a_fused_adapter_on_split_layers(name):
    model, inputs = denoiser_and_inputs(name)
    fused = copy.deepcopy(model)
    fused.fuse_qkv_projections()
    reference = with_peft(fused, ["to_qkv", "to_kv", "to_added_qkv"])
    serving(model, lora.Adapter.from_peft(reference))
    torch.testing.assert_close(call(model, **inputs), call(reference, **inputs))
    with pytest.raises(lora.AdapterError, match="and so does"):
        serving(fused, lora.Adapter.from_peft(with_peft(fused, ["to_qkv", "to_q"])))


def interleaved(blocks, groups):
    return torch.cat([block.unflatten(0, (groups, -1)) for block in blocks], dim=1).flatten(0, 1)


@pytest.mark.parametrize("groups", [1, 2])
def test_declared_packing_with_unequal_slices_and_a_missing_member(groups):
    model, x = nn.ModuleDict({"qkv": nn.Linear(6, 16)}), torch.randn(3, 6)
    tensors = factors(q=(8, 6, 2), v=(4, 6, 3))
    adapter, base = lora.Adapter.from_state_dict(tensors), call(model.qkv, x)
    with pytest.raises(lora.AdapterError, match="no such layer"):
        serving(model, adapter)
    model.lora_packing = [lora.Packing("qkv", ("q", "k", "v"), (8, 4, 4), groups)]
    serving(model, adapter)
    delta = interleaved([product(tensors, "q"), torch.zeros(4, 6), product(tensors, "v")], groups)
    torch.testing.assert_close(call(model.qkv, x), base + x @ delta.T)
    untouched = ~delta.any(1)
    assert torch.equal(call(model.qkv, x)[:, untouched], base[:, untouched])


@pytest.mark.parametrize("groups", [1, 2])
def test_a_declared_fused_adapter_on_split_layers(groups):
    model, x = nn.ModuleDict({"gate": nn.Linear(6, 4), "up": nn.Linear(6, 8)}), torch.randn(3, 6)
    tensors = factors(gate_up=(12, 6, 2))

    def run():
        return interleaved([call(layer, x).T for layer in model.values()], groups).T

    expected = run() + x @ product(tensors, "gate_up").T
    serving(
        model, lora.Adapter.from_state_dict(tensors), packing=[lora.Packing("gate_up", ("gate", "up"), groups=groups)]
    )
    torch.testing.assert_close(run(), expected)


def test_a_packing_that_does_not_add_up_is_refused():
    with pytest.raises(lora.AdapterError, match="has 12 outputs, but the layer has 16"):
        serving(net(), adapter_for(net()), packing=[lora.Packing("first", ("a", "b"), (4, 8))])


@pytest.mark.parametrize("prefix", ["controlnet.", "controlnet.base_model.model.", "base_model.model.controlnet."])
def test_keys_may_begin_with_their_components_name(prefix):
    trainer, parts = with_peft(net(), ["first"]), {"unet": net(), "controlnet": net()}
    state = peft.get_peft_model_state_dict(trainer)
    tensors = {key.replace("base_model.model.", prefix): value for key, value in state.items()}
    serving(parts, lora.Adapter.from_state_dict(tensors, trainer.peft_config["default"], component="controlnet"))
    assert torch.equal(call(parts["controlnet"], pixels()), call(trainer, pixels()))
    assert torch.equal(call(parts["unet"], pixels()), call(net(), pixels()))


@pytest.mark.parametrize("name", ["transformer", "model"])
def test_a_component_may_have_a_part_of_its_own_name(name):
    parts = {name: torch.nn.ModuleDict({name: net()})}
    trainer = with_peft(parts[name], ["first"])
    tensors = peft.get_peft_model_state_dict(trainer)
    tensors = {key.removeprefix("base_model.model."): value for key, value in tensors.items()}
    serving(parts, lora.Adapter.from_state_dict(tensors, trainer.peft_config["default"], component=name))
    assert torch.equal(call(parts[name][name], pixels()), call(trainer.base_model.model[name], pixels()))
