"""A trainer's model asleep while its adapters and optimiser go on changing."""

import peft
import pytest
import torch

import lora
from sleepwake import Sleeper, SleepError
from sleepwake.sleeper import host_copy_of
from tests.support.adapters import net, pixels, with_peft
from tests.support.devices import allocated, counted

CONFIG = peft.LoraConfig(r=2, target_modules=["first"], init_lora_weights=False)


def trainer():
    model = with_peft(net(64), ["conv", "first"], modules_to_save=["second"])
    torch.manual_seed(0)
    model.add_adapter("old", CONFIG)
    return model


def train(model, device, pause):
    """The optimiser steps, and a frozen adapter follows the trained one, during `pause`."""
    optimiser = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.01)
    old = model.base_model.model.first.lora_B["old"].weight
    for _ in range(3):
        model(pixels(device)).square().mean().backward()
        pause(lambda: (optimiser.step(), optimiser.zero_grad(), old.mul_(0.5)))
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("level", [1, 2])
def test_training_ends_where_it_would_have_without_sleep(device, level, tmp_path):
    expected = train(trainer().to(device), device, lambda work: work())
    model, before = trainer(), allocated()
    sleeper = Sleeper(model, device=device, keep_trainable=True, directory=tmp_path)
    kept = [weight for name, weight in model.named_parameters() if "lora_" in name or "modules_to_save" in name]
    assert sleeper.asleep
    assert sleeper.memory()["device"] == sum(weight.nbytes for weight in kept)
    assert allocated() - before <= sum(weight.nbytes + 512 for weight in kept)
    sleeper.wake()

    def asleep(work):
        sleeper.sleep(level)
        assert model.base_model.model.first.base_layer.weight.is_cpu
        work()
        sleeper.wake()

    torch.testing.assert_close(train(model, device, asleep), expected, rtol=0, atol=0)


def test_later_sleeps_copy_no_weight_and_the_adapter_can_be_read_or_added(sim):
    model = with_peft(net(64), ["first"]).to(sim)
    sleeper, expected = Sleeper(model, keep_trainable=True), lora.Adapter.from_peft(model).digest
    sleeper.sleep()
    assert lora.Adapter.from_peft(model).digest == expected
    model.add_adapter("late", CONFIG)
    sleeper.wake()
    model.set_adapter("late")
    model(pixels(sim)).sum().backward()
    size = sleeper.memory()["host"]
    assert counted(sleeper.sleep).to_host_bytes < size / 4  # checksums


def test_a_weight_that_is_unfrozen_later_stays_too(sim):
    model = with_peft(net(), ["first"]).to(sim)
    sleeper, weight = Sleeper(model, keep_trainable=True), model.base_model.model.second.weight
    sleeper.sleep()
    sleeper.wake()
    with torch.no_grad():
        expected = weight.requires_grad_().add_(1).cpu()
    sleeper.sleep()
    assert not weight.is_cpu
    sleeper.wake()
    assert torch.equal(weight.cpu(), expected)


@pytest.mark.parametrize("closed", [False, True])
def test_a_write_to_sleeping_weights_reaches_no_other_holder_of_the_copy(device, closed):
    ours, theirs = (net(64).requires_grad_(False).to(device) for _ in range(2))
    expected, sleepers = theirs(pixels(device)), [Sleeper(ours), Sleeper(theirs)]
    for sleeper in sleepers:
        sleeper.sleep()
        sleeper.wake()
        sleeper.sleep()
    assert not any(one.private for sleeper in sleepers for one in host_copy_of(sleeper))
    if closed:
        sleepers[0].close()
    ours.first.weight.data += 1
    sleepers[1].wake()
    assert torch.equal(theirs(pixels(device)), expected)


@pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
def test_a_merge_is_refused_until_accepted(sim, merge):
    model = with_peft(net(), ["first"]).to(sim)
    sleeper = Sleeper(model, keep_trainable=True)
    sleeper.sleep()
    sleeper.wake()
    getattr(model, merge)()
    expected = model(pixels(sim)).cpu()
    with pytest.raises(SleepError, match=r"base_model\.model\.first\.base_layer\.weight has changed"):
        sleeper.sleep()
    sleeper.accept_changes()
    sleeper.sleep()
    sleeper.wake()
    assert torch.equal(model(pixels(sim)).cpu(), expected)


def test_mistakes_say_what_to_do(sim):
    model = trainer().to(sim)
    sleeper = Sleeper(model)
    with pytest.raises(SleepError, match="keep_trainable=True"):
        train(model, sim, lambda work: (sleeper.sleep(), sleeper.wake(), work()))
    with pytest.raises(ValueError, match="no backward pass"):
        Sleeper(trainer(), keep_trainable=True, offload="model")
    with pytest.raises(ValueError, match="every parameter"):
        Sleeper(net(), keep_trainable=True)
