import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading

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
from tests.support.devices import allocated, counted


@pytest.mark.parametrize("explicit", [False, True])
def test_an_adapter_added_and_grown_while_the_base_is_on_the_host(device, explicit):
    model = net() if explicit else net().to(device)
    manager = lora.Manager(model, device=device if explicit else None)
    model.to("cpu")
    grown = with_peft(net(), LAYERS, r=16, seed=1)
    adapter, before = lora.Adapter.from_peft(grown), allocated()
    manager.add("policy", adapter_for(net(), r=8))
    manager.activate("policy")
    manager.add("policy", adapter)
    assert allocated() - before >= adapter.nbytes
    for weight in model.parameters():
        weight.data = weight.data.to(device)
    x = pixels(device)
    if device.startswith("sim"):
        assert counted(lambda: call(model, x)).to_device_copies == 0
    output = call(model, x)
    assert output.device == x.device
    assert torch.equal(output, call(grown.to(device), x))


OFFLOADS = {
    "model": lambda model, device: accelerate.cpu_offload_with_hook(model, device),
    "sequential": lambda model, device: accelerate.cpu_offload(model, device),
    "blocks": lambda model, device: apply_group_offloading(model, device, num_blocks_per_group=1),
    "leaves": lambda model, device: apply_group_offloading(model, device, offload_type="leaf_level"),
}


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("offload_first", [False, True])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_other_libraries_offloading_in_either_order(device, offload, offload_first, dora):
    model, inputs = denoiser_and_inputs("sd3")
    references = [with_peft(model, r=rank, seed=rank, use_dora=dora) for rank in (4, 8)]
    inputs = moved(inputs, device)
    if offload_first:
        OFFLOADS[offload](model, torch.device(device))
    manager = serving(model, lora.Adapter.from_peft(references[0]))
    if not offload_first:
        OFFLOADS[offload](model, torch.device(device))
    assert torch.equal(call(model, **inputs), call(references[0].to(device), **inputs))
    if offload == "model":
        model.to("cpu")
    adapter, before = lora.Adapter.from_peft(references[1]), allocated()
    manager.add("policy", adapter)
    assert allocated() > before
    assert torch.equal(call(model, **inputs), call(references[1].to(device), **inputs))


def test_removing_offload_hooks_does_not_remove_the_adapter(device):
    model, reference = net(), with_peft(net(), LAYERS)
    accelerate.cpu_offload(model, torch.device(device))
    serving(model, lora.Adapter.from_peft(reference))
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(call(model.to(device), pixels(device)), call(reference.to(device), pixels(device)))


def test_running_elsewhere_than_the_stated_device_is_an_error(device):
    model = net()
    serving(model, adapter_for(model), device=device)
    with pytest.raises(RuntimeError, match="ran on cpu"):
        call(model, pixels())


def test_release_and_restore(device):
    model, x = net().to(device), pixels(device)
    before = allocated()
    manager = serving(model, adapter_for(net()), scale=0.5)
    expected = call(model, x).cpu()
    manager.release()
    assert allocated() == before
    assert manager.memory()["device"] == 0 < manager.memory()["host"]
    manager.restore()
    assert manager.memory()["host"] == 0 < manager.memory()["device"]
    manager.activate("policy", 0.5)
    assert torch.equal(call(model, x).cpu(), expected)
