import copy

import pytest
import torch
from torch import nn

import lora
from tests.support.adapters import (
    LAYERS,
    adapter_for,
    call,
    denoiser_and_inputs,
    moved,
    net,
    pixels,
    serving,
    with_peft,
)
from tests.support.devices import allocated, counted, room_for


def test_least_recently_used_goes_but_never_pinned_or_active():
    model = net()
    manager, adapter = lora.Manager(model, max_cached_adapters=3), adapter_for(model)
    for name in "abc":
        manager.add(name, adapter)
    manager.activate("a")
    manager.deactivate()
    manager.add("d", adapter)
    assert manager.names() == ["c", "a", "d"]
    manager.pin("c")
    manager.activate("a")
    manager.add("e", adapter)
    assert set(manager.names()) == {"a", "c", "e"}
    manager.pin("e")
    with pytest.raises(lora.AdapterError, match="pinned or active"):
        manager.add("f", adapter)
    manager.add("e", adapter)  # replacing needs no room
    manager.unpin("c")
    manager.add("f", adapter)
    assert set(manager.names()) == {"a", "e", "f"}


def test_a_refused_adapter_evicts_nothing():
    manager = lora.Manager(net(), max_cached_adapters=1)
    manager.add("a", adapter_for(net()))
    with pytest.raises(lora.AdapterError):
        manager.add("b", adapter_for(net(4)))
    assert manager.names() == ["a"]


@pytest.mark.parametrize("verb", ["activate", "remove", "pin"])
def test_unknown_names_are_errors(verb):
    with pytest.raises(lora.AdapterError, match="'ghost'"):
        getattr(lora.Manager(net()), verb)("ghost")


@pytest.mark.parametrize("change", [{"seed": 5}, {"r": 16}, {"r": 1}, {"lora_alpha": 1}, {"targets": ["second"]}])
def test_adding_under_the_active_name_leaves_no_trace_of_the_old(change):
    model, x = net(), pixels()
    manager = serving(model, adapter_for(net()))
    reference = with_peft(net(), **{"targets": LAYERS} | change)
    manager.add("policy", lora.Adapter.from_peft(reference))
    assert manager.active == "policy"
    assert torch.equal(call(model, x), call(reference, x))


def test_replacing_keeps_the_active_scale_and_spares_other_names():
    model, expected, x = net(), net(), pixels()
    first, second = adapter_for(net()), adapter_for(net(), r=8, seed=1)
    manager = serving(model, first, scale=0.5)
    manager.add("old", first)
    manager.add("policy", second)
    other = serving(expected, second, scale=0.5)
    assert torch.equal(call(model, x), call(expected, x))
    manager.activate("old")
    other.add("policy", first)
    other.activate("policy")
    assert torch.equal(call(model, x), call(expected, x))


def test_scale_zero_deactivates_and_a_non_finite_one_is_refused():
    model, x = net(), pixels()
    base = call(model, x)
    manager = serving(model, adapter_for(model))
    with pytest.raises(lora.AdapterError, match="finite"):
        manager.activate("policy", float("nan"))
    manager.activate("policy", 0)
    assert manager.active is None
    assert torch.equal(call(model, x), base)


def test_the_model_keeps_its_names_and_detach_restores_it():
    model, x = net(), pixels()
    original, base = copy.deepcopy(model), call(model, x)
    manager = serving(model, adapter_for(model))
    call(model, x)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert [name for name, _ in model.named_modules()] == [name for name, _ in original.named_modules()]
    assert manager.detach() is model
    assert torch.equal(call(model, x), base)
    assert vars(model.first).keys() == vars(original.first).keys()
    assert not model.first._forward_hooks


def test_an_adapter_is_a_snapshot():
    trainer, model, x = with_peft(net(), LAYERS), net(), pixels()
    adapter, expected = lora.Adapter.from_peft(trainer), call(trainer, x)
    for weight in trainer.parameters():
        weight.data.zero_()
    serving(model, adapter)
    assert torch.equal(call(model, x), expected)


def test_switching_copies_nothing_and_repeating_does_nothing(sim):
    model = net().to(sim)
    manager = serving(model, adapter_for(net()))
    manager.add("ema", adapter_for(net(), seed=1))
    switching = counted(lambda: [manager.activate("ema", 0.5), manager.activate("policy")])
    assert (switching.to_device_copies, switching.to_host_copies) == (0, 0)
    manager.activate("ema", 0.5)
    assert not any(counted(lambda: manager.activate("ema", 0.5)))


def test_new_values_reach_the_device_in_one_copy(sim):
    manager, update = serving(net().to(sim), adapter_for(net())), adapter_for(net(), seed=1)
    with room_for(0):
        copies = counted(lambda: manager.add("policy", update))
    assert (copies.to_device_copies, copies.to_device_bytes) == (1, update.nbytes)


def test_a_full_device_refuses_growth_and_the_old_adapter_serves(sim):
    model, x = net().to(sim), pixels(sim)
    manager, expected = serving(model, adapter_for(net())), call(model, x)
    with room_for(100), pytest.raises(torch.OutOfMemoryError):
        manager.add("policy", adapter_for(net(), r=32))
    assert torch.equal(call(model, x), expected)


def test_removing_frees_the_device(device):
    manager = lora.Manager(net().to(device))
    before = allocated()
    manager.add("policy", adapter_for(net()))
    assert allocated() > before
    manager.remove("policy")
    assert allocated() == before


@pytest.mark.parametrize("name", ["flux", "sd3", "wan", "sd"])
def test_idle_runs_exactly_the_base_kernels(sim, name):
    model, inputs = denoiser_and_inputs(name)
    adapter = lora.Adapter.from_peft(with_peft(model))
    model.to(sim)
    inputs = moved(inputs, sim)

    def kernels():
        return counted(lambda: call(model, **inputs)).kernels

    base = kernels()
    manager = lora.Manager(model)
    assert kernels() == base
    manager.add("policy", adapter)
    assert kernels() == base
    manager.activate("policy")
    assert kernels() > base
    manager.deactivate()
    assert kernels() == base


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.eye(4))

    def forward(self, x):
        return x @ self.matrix.T


class ScaledKind(lora.LayerKind):
    def matches(self, module):
        return isinstance(module, Scaled)

    def shape(self, module):
        return tuple(module.matrix.shape)


def test_a_third_party_kind_keeps_its_buffers_with_its_weight(device):
    down, up, x = torch.randn(2, 4), torch.randn(4, 2), torch.randn(3, 4)
    adapter = lora.Adapter.from_state_dict({"0.lora_A.weight": down, "0.lora_B.weight": up})
    model = nn.Sequential(Scaled())
    with pytest.raises(lora.AdapterError, match=r"Scaled.*register_kind"):
        serving(model, adapter)
    lora.register_kind(ScaledKind())
    before = allocated()
    serving(model, adapter, device=device)
    assert allocated() == before
    torch.testing.assert_close(call(model, x), x + x @ down.T @ up.T)
    torch.testing.assert_close(call(model.to(device), x.to(device)).cpu(), x + x @ down.T @ up.T)
