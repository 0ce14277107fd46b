"""An adapter follows its layers' names when the modules behind them are replaced."""

import copy
import types

import pytest
import torch
from torch import nn

import lora
from tests.support.adapters import LAYERS, adapter_for, call, net, pixels, serving, with_peft


@pytest.mark.parametrize("then", ["nothing", "activate", "add", "add another"])
@pytest.mark.parametrize("how", ["setattr", "table"])
def test_a_replaced_layer(how, then):
    model, adapter, fresh = nn.Sequential(net()), adapter_for(nn.Sequential(net())), nn.Linear(8, 16)
    manager, old = serving(model, adapter), model[0].first
    if how == "table" and then != "nothing":
        model[0]._modules["first"] = fresh
    else:
        model[0].first = fresh
    if then == "add another":
        manager.add("other", adapter)
        manager.activate("other")
    elif then == "add":
        manager.add("policy", adapter)
    elif then == "activate":
        manager.activate("policy")
    reference = nn.Sequential(net())
    reference[0].first.load_state_dict(fresh.state_dict())
    assert torch.equal(call(model, pixels()), call(with_peft(reference, LAYERS), pixels()))
    manager.detach()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in [*model.modules(), old])


def test_a_replaced_component():
    pipeline = types.SimpleNamespace(unet=net())
    manager = serving(pipeline, adapter_for(net()))
    pipeline.unet = net()
    manager.activate("policy")
    assert torch.equal(call(pipeline.unet, pixels()), call(with_peft(net(), LAYERS), pixels()))


def test_a_replacement_that_the_adapter_does_not_fit_is_an_error_until_it_is_deactivated():
    model = net()
    manager = serving(model, adapter_for(net()))
    model.second = nn.Linear(16, 3)
    for _ in range(2):
        with pytest.raises(lora.AdapterError, match=r"(?s)changed since 'policy' was added.*second: its shapes"):
            call(model, pixels())
    manager.deactivate()
    reference = net()
    reference.second = copy.deepcopy(model.second)
    assert torch.equal(call(model, pixels()), call(reference, pixels()))
    with pytest.raises(lora.AdapterError, match="second: its shapes"):
        manager.activate("policy")
