"""Averages of adapters, beside averages of a PEFT model's own parameters."""

import pytest
import torch

import lora
from tests.support.adapters import LAYERS, adapter_for, call, net, pixels, serving, with_peft


@pytest.mark.parametrize("config", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_a_moving_average_is_that_of_the_trainers_parameters_and_goes_on_from_a_file(config, tmp_path):
    averaged = with_peft(net(), LAYERS[:2], **config)
    first = ema = lora.Adapter.from_peft(averaged)
    for seed in (1, 2, 3):
        trainer = with_peft(net(), LAYERS[:2], seed=seed, **config)
        ema.save(tmp_path / str(seed))
        ema = lora.Adapter.load(tmp_path / str(seed)).lerp(lora.Adapter.from_peft(trainer, component="unet"), 0.1)
        for average, weight in zip(averaged.parameters(), trainer.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)
    assert ema.digest == lora.Adapter.from_peft(averaged).digest
    assert first.lerp(ema, 0).digest == first.digest != first.lerp(ema, 1).digest == ema.digest
    serving(model := net(), ema)
    assert torch.equal(call(model, pixels()), call(averaged, pixels()))


def test_small_steps_are_kept_though_the_adapters_are_bf16():
    def constant(value, dtype=torch.bfloat16):
        tensors = {f"a.lora_{factor}.weight": torch.full((1, 1), value, dtype=dtype) for factor in "AB"}
        return lora.Adapter.from_state_dict(tensors)

    ema = constant(1.0).lerp(constant(2.0), 2**-10).lerp(constant(2.0), 2**-10)
    serving(model := torch.nn.ModuleDict({"a": torch.nn.Linear(1, 1, bias=False)}), ema)
    change = call(model["a"], torch.ones(1, 1)) - model["a"].weight
    assert change.item() == pytest.approx((2 - (1 - 2**-10) ** 2) ** 2, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"targets": LAYERS[:2]}, "second"),
        ({"rank_pattern": {"first": 2}, "alpha_pattern": {"first": 3}}, "first"),
        ({"alpha_pattern": {"conv": 1}}, "conv"),
    ],
)
def test_adapters_that_differ_in_more_than_values_are_refused_by_layer(options, named):
    one, other = adapter_for(net()), adapter_for(net(), **options)
    for start, end in ((one, other), (other, one)):
        with pytest.raises(lora.AdapterError, match=f"differ in:\n  {named}$"):
            start.lerp(end, 0.5)


def test_the_arguments_are_checked():
    adapter = adapter_for(net())
    for weight in (-0.1, 99, torch.nan, "0.5"):
        with pytest.raises(ValueError, match="weight must be"):
            adapter.lerp(adapter, weight)
    with pytest.raises(TypeError, match="from_peft"):
        adapter.lerp(with_peft(net(), LAYERS), 0.5)
