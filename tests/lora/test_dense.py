"""Changes that are not two factors on a layer, and 16-bit tensors from files."""

import copy

import peft
import pytest
import torch
from torch import nn

import lora
from tests.support.adapters import LAYERS, call, denoiser_and_inputs, net, pixels, serving, with_peft
from tests.support.foreign import merged, written


@pytest.mark.parametrize("fields", [{"r": 8}, {"r": 1}, {"r": 1, "decompose_both": True, "use_effective_conv2d": True}])
def test_lokr_is_pefts(fields):
    model, config = net(36), peft.LoKrConfig(alpha=3, target_modules=LAYERS, init_weights=False, **fields)
    trainer = peft.get_peft_model(copy.deepcopy(model), config).eval()
    serving(model, lora.Adapter.from_state_dict(peft.get_peft_model_state_dict(trainer), config.to_dict()))
    torch.testing.assert_close(call(model, pixels()), call(trainer, pixels()))
    assert not torch.allclose(call(model, pixels()), call(net(36), pixels()))


def test_a_fused_lokr_is_cut_for_separate_layers():
    model, left, right = nn.ModuleDict({f"to_{part}": nn.Linear(4, 4) for part in "qkv"}), *torch.randn(2, 4, 2)
    changes = dict(zip(model, torch.kron(left, right[:3]).chunk(3), strict=True))
    wanted = merged(model, {f"{name}.weight": change / 2 for name, change in changes.items()})
    serving(model, lora.Adapter.from_state_dict({"to_qkv.lokr_w1": left, "to_qkv.lokr_w2": right[:3]}), 0.5)
    for name, x in zip(model, torch.randn(3, 2, 4), strict=True):
        torch.testing.assert_close(call(model[name], x), call(wanted[name], x))
    with pytest.raises(lora.AdapterError, match=r"Kronecker product of \(4, 2\) and \(4, 2\) is not the \(4, 4\)"):
        serving(model, lora.Adapter.from_state_dict({"to_q.lokr_w1": left, "to_q.lokr_w2": right}))


def test_differences_to_bare_parameters():
    model, inputs = denoiser_and_inputs("wan")
    changes = {name: torch.randn_like(one) for name, one in model.named_parameters() if "scale_shift_table" in name}
    wanted = merged(model, changes)
    serving(model, lora.Adapter.from_state_dict({f"{name}.diff": change for name, change in changes.items()}))
    assert torch.equal(call(model, **inputs), call(wanted, **inputs))


def test_factors_on_an_embedding():
    model, ids = nn.Sequential(nn.Embedding(6, 4)), torch.arange(6)
    tensors, changes = written(model, {"0": "0"}, alpha=2)
    wanted = merged(model, changes)
    serving(model, lora.Adapter.from_state_dict(tensors))
    torch.testing.assert_close(call(model, ids), call(wanted, ids))


@pytest.mark.parametrize("stray", ["third.diff", "second.diff_b", "text_encoder.fc.diff"])
def test_a_layer_that_does_not_bind_is_passed_over_only_while_it_is_zero(stray):
    model = net()
    tensors, changes = written(model, {"first": "first"}, alpha=2)
    wanted = merged(model, changes)
    manager = serving(model, lora.Adapter.from_state_dict(tensors | {stray: torch.zeros(8)}))
    with pytest.raises(lora.AdapterError, match=stray.partition(".")[0]):
        manager.add("policy", lora.Adapter.from_state_dict(tensors | {stray: torch.ones(8)}))
    torch.testing.assert_close(call(model, pixels()), call(wanted, pixels()))


def test_an_adapter_of_which_nothing_binds_is_refused_even_if_zero():
    with pytest.raises(lora.AdapterError, match="third: the model has no such layer"):
        serving(net(), lora.Adapter.from_state_dict({"third.diff": torch.zeros(8)}))


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_16_bit_factors_compute_in_the_layers_dtype_unless_they_are_a_trainers(stored, dtype):
    model, x = net().to(dtype), pixels(dtype=dtype)
    trainer = with_peft(model, LAYERS)
    factors = [weight for name, weight in trainer.named_parameters() if "lora_" in name]
    for weight in factors:
        weight.data = weight.data.to(stored)
    manager = serving(model, live := lora.Adapter.from_peft(trainer))
    assert torch.equal(call(model, x), call(trainer, x))
    file = lora.Adapter.from_state_dict(peft.get_peft_model_state_dict(trainer), trainer.peft_config["default"])
    manager.add("policy", file)
    for weight in factors:
        weight.data = weight.data.to(dtype)
    assert torch.equal(call(model, x), call(trainer, x))
    assert file.digest != live.digest
