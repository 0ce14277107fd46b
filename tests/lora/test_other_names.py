"""Models with several names for one layer, and namesakes of vLLM-Omni's models. Those themselves are in tests/omni."""

import types

import pytest
import torch
from torch import nn

import lora
from tests.support.adapters import call, serving, with_peft


class HunyuanImage3Model(nn.Module):
    """A trainer's class has the engine's name, but its rows are already in the checkpoint's order."""

    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(num_key_value_heads=2)
        self.model = nn.ModuleDict({"qkv_proj": nn.Linear(4, 16)})

    def forward(self, x):
        return self.model.qkv_proj(x)


def test_a_trainers_class_is_not_taken_for_the_engines_of_the_same_name():
    model, x = HunyuanImage3Model(), torch.randn(3, 4)
    reference = with_peft(nn.ModuleDict({"model": model.model}), ["qkv_proj"])
    serving(model, lora.Adapter.from_peft(reference))
    assert torch.equal(call(model, x), call(reference.base_model.model.model.qkv_proj, x))


def test_one_layer_under_two_names_is_not_adapted_twice():
    block = nn.ModuleDict({"proj": nn.Linear(4, 4)})
    model = nn.ModuleDict({"first": block, "second": block})
    tensors = {f"{name}.proj.lora_{factor}.weight": torch.ones(4, 4) for name in model for factor in "AB"}
    with pytest.raises(lora.AdapterError, match=r"it adapts second\.proj, and so does first\.proj"):
        serving(model, lora.Adapter.from_state_dict(tensors))
