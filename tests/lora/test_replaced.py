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
    if how == "table":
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
    assert all(type(module._modules) is dict for module in model.modules())


def test_a_replaced_part_that_is_called_alone():
    model = nn.ModuleDict({"decoder": net()})
    trainer = with_peft(model, LAYERS)
    serving(model, lora.Adapter.from_peft(trainer))
    assert not nn.modules.module._global_module_registration_hooks
    model.decoder = net()
    assert torch.equal(call(model.decoder, pixels()), call(trainer.decoder, pixels()))


def test_a_list_is_still_watched_after_it_has_lost_a_member():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    trainer, fresh = with_peft(model, ["0"]), copy.deepcopy(model[0])
    serving(model, lora.Adapter.from_peft(trainer))
    del model[1]
    call(model, x)
    model[0] = fresh
    assert torch.equal(call(model, x), call(trainer.base_model.model[0], x))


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


CHANGES = {
    "copied": lambda blocks: blocks.__setitem__(1, copy.deepcopy(blocks[1])),
    "wrapped": lambda blocks: blocks.__setitem__(0, nn.Sequential(blocks[0], nn.LayerNorm(4))),
    "reordered": lambda blocks: blocks.insert(0, blocks.pop(2)),
    "skipped": lambda blocks: blocks.__setitem__(1, nn.Identity()),
    "dropped": lambda blocks: blocks.pop(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_blocks_keep_their_adapters_once(change):
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))), torch.randn(2, 4)
    trainer = with_peft(model, r"\d\.0")
    manager = serving(model, adapter := lora.Adapter.from_peft(trainer))
    for blocks in (model, trainer.base_model.model):
        CHANGES[change](blocks)
    assert torch.equal(call(model, x), call(trainer, x))
    manager.add("policy", adapter)
    manager.activate("policy")
    assert torch.equal(call(model, x), call(trainer, x))
    manager.detach()
    with trainer.disable_adapter():
        assert torch.equal(call(model, x), call(trainer, x))
