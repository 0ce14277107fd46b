import copy

import pytest
import torch
import transformers
from torch import nn

import lora
from tests.support.adapters import ATTENTION, LAYERS, call, denoiser_and_inputs, net, pixels, serving, with_peft

PRECISIONS = [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)]
VARIANTS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"first": 2, "^conv": 7}, "alpha_pattern": {"sec.nd": 11}},
    "dora": {"use_dora": True},
    "bias": {"lora_bias": True},
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(("dtype", "upcast"), PRECISIONS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_peft_bit_for_bit(variant, dtype, upcast):
    model, x = net().to(dtype), pixels(dtype=dtype)
    base = call(model, x)
    reference = with_peft(model, LAYERS, upcast=upcast, **VARIANTS[variant])
    serving(model, lora.Adapter.from_peft(reference))
    assert torch.equal(call(model, x), call(reference, x))
    assert not torch.equal(call(model, x), base)


@pytest.mark.parametrize(("dtype", "upcast"), PRECISIONS[:3])
def test_equals_peft_on_the_device(device, dtype, upcast):
    model, x = net().to(dtype), pixels(device, dtype)
    reference = with_peft(model, LAYERS, upcast=upcast).to(device)
    serving(model.to(device), lora.Adapter.from_peft(reference))
    assert torch.equal(call(model, x), call(reference, x))


@pytest.mark.parametrize(("dtype", "upcast"), PRECISIONS[:3])
@pytest.mark.parametrize("name", ["flux", "sd3", "qwen", "wan", "sd"])
def test_every_layer_of_real_classes_equals_peft(name, dtype, upcast):
    model, inputs = denoiser_and_inputs(name, dtype)
    layers = [path for path, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d)]
    reference = with_peft(model, "|".join(layers), upcast=upcast)
    adapter = lora.Adapter.from_peft(reference)
    serving(model, adapter)
    assert len(adapter.ranks) == len(layers)
    assert torch.equal(call(model, **inputs), call(reference, **inputs))


def test_non_contiguous_input_gets_pefts_kernel():
    """At this width `linear` rounds differently by whether a weight, the base's or a factor, requires grad."""
    model, x = net(256), pixels()
    base = call(model, x)
    reference = with_peft(model, ["first"])
    manager = serving(model, lora.Adapter.from_peft(reference))
    assert torch.equal(call(model, x), call(reference, x))
    manager.deactivate()
    assert torch.equal(call(model, x), base)
    assert all(weight.requires_grad for weight in model.parameters())


def test_scale_matches_dense_arithmetic():
    model, x = net(), pixels()
    reference = with_peft(model, ["second"])
    dense = copy.deepcopy(model)
    layer = reference.base_model.model.second
    dense.second.weight.data += -0.3 * 6 / 4 * layer.lora_B.default.weight @ layer.lora_A.default.weight
    serving(model, lora.Adapter.from_peft(reference), scale=-0.3)
    torch.testing.assert_close(call(model, x), call(dense, x))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2), (2, 4, 9)),
        (nn.Conv2d(4, 6, 3, dilation=2, padding=2, padding_mode="reflect"), (2, 4, 7, 7)),
        (nn.Conv2d(4, 6, 3, groups=2), (2, 4, 7, 7)),
        (nn.Conv3d(4, 6, (1, 2, 2), stride=(1, 2, 2)), (2, 4, 3, 4, 4)),
        (transformers.Conv1D(6, 4), (2, 5, 4)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*groups")
def test_other_layers_equal_peft(layer, shape):
    model, x = nn.Sequential(layer), torch.randn(shape)
    reference = with_peft(model, ["0"])
    serving(model, lora.Adapter.from_peft(reference))
    assert torch.equal(call(model, x), call(reference, x))


def test_fused_mode_agrees_to_rounding_with_fewer_kernels(sim):
    from tests.support.devices import counted

    reference, x = with_peft(net(), LAYERS), pixels(sim)
    exact, fused = net().to(sim), net().to(sim)
    serving(exact, lora.Adapter.from_peft(reference))
    serving(fused, lora.Adapter.from_peft(reference), fused=True)
    torch.testing.assert_close(call(fused, x).cpu(), call(reference, x.cpu()))
    assert counted(lambda: call(fused, x)).kernels < counted(lambda: call(exact, x)).kernels


@pytest.mark.parametrize("dora", [False, True])
def test_fp8_storage_computes_in_the_compute_dtype(dora):
    model, inputs = denoiser_and_inputs("flux", torch.bfloat16)
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    rounded, _ = denoiser_and_inputs("flux", torch.bfloat16)
    rounded.load_state_dict(model.state_dict())
    reference = with_peft(rounded, upcast=False, use_dora=dora)
    serving(model, lora.Adapter.from_peft(reference))
    assert model.transformer_blocks[0].attn.to_q.weight.dtype == torch.float8_e4m3fn
    assert torch.equal(call(model, **inputs), call(reference, **inputs))


@pytest.mark.parametrize("dora", [False, True])
def test_torchao_layers_take_adapters(dora):
    quantization = pytest.importorskip("torchao.quantization")
    model, inputs = denoiser_and_inputs("qwen")
    rounded = copy.deepcopy(model)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            rounded.get_submodule(path).weight.data = layer.weight.dequantize()
    reference = with_peft(rounded, ATTENTION, use_dora=dora)
    base = call(model, **inputs)
    serving(model, lora.Adapter.from_peft(reference))
    torch.testing.assert_close(call(model, **inputs), call(reference, **inputs))
    assert not torch.allclose(call(model, **inputs), base, atol=1e-4)


def test_first_difference_names_the_layer():
    model, inputs = denoiser_and_inputs("flux")
    trainer = with_peft(model)
    serving(model, lora.Adapter.from_peft(trainer))
    assert lora.first_difference(trainer, model, **inputs) is None
    trainer.transformer_blocks[1].attn.to_v.lora_B.default.weight.data += 0.01
    found = lora.first_difference(trainer, model, **inputs)
    assert found.layer == "transformer_blocks.1.attn.to_v"
    assert lora.first_difference(trainer, model, atol=1.0, **inputs) is None
