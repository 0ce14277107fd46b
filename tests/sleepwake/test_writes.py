"""A write that leaves no trace but its bytes is kept or refused, wherever the tensor is."""

import contextlib
import functools

import pytest
import torch
from torch import nn

from sleepwake import Sleeper, SleepError, chunk, shared_memory
from sleepwake.regions import checksums
from sleepwake.sleeper import computing
from tests.support.devices import counted, room_for
from tests.support.memory import Awkward

X = torch.linspace(-1, 1, 64)


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    weight.grad = None


ROUTES = {
    "data": lambda weight: weight.data.mul_(2),
    "numpy": lambda weight: weight.numpy().put(-1, 3),
    "fused optimiser": fused_step,
    "transposed": lambda weight: setattr(weight, "data", weight.data.T),
}


def refused_until_accepted(sleeper, step):
    with pytest.raises(SleepError, match=r"blocks\.5\.weight has changed"):
        step()
    sleeper.accept_changes()
    step()


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("asleep", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_write_on_the_cpu(route, asleep, level, tmp_path):
    with torch.inference_mode():  # so that no route is counted as an edit
        model, twin = Awkward(), Awkward()
    with contextlib.closing(Sleeper(model, directory=tmp_path)) as sleeper:
        sleeper.sleep(level)
        if not asleep:
            sleeper.wake()
        with torch.inference_mode():
            for one in (model, twin):
                ROUTES[route](one.blocks[5].weight)
        refused_until_accepted(sleeper, sleeper.wake if asleep else lambda: sleeper.sleep(level))
        sleeper.sleep(2)
        sleeper.wake()
    assert model(X).equal(twin(X))


@pytest.mark.parametrize("sandboxed", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("level", [1, 2])
def test_a_buffer_that_is_written_awake_or_asleep_is_kept(device, level, shared, sandboxed, tmp_path, monkeypatch):
    if not shared:
        monkeypatch.setattr(chunk, "SHARED_MEMORY", tmp_path / "none")
    if sandboxed:
        monkeypatch.setattr(shared_memory, "_PAGE_MAP", tmp_path / "none")
    model, twin = Awkward(device), Awkward(device)
    sleeper = Sleeper(model, directory=tmp_path)
    for step in (lambda: sleeper.sleep(level), sleeper.wake) * 2:
        for one in (model, twin):
            one.fleeting.data.add_(1)
        step()
    assert model(X.to(device)).cpu().equal(twin(X.to(device)).cpu())


@pytest.mark.parametrize("offload", ["model", "layerwise"])
@pytest.mark.parametrize("evicted", [False, True])
def test_a_write_under_offload(device, offload, evicted):
    model, twin = Awkward(device), Awkward(device)
    sleeper = Sleeper(model, offload=offload)
    model(X)
    if evicted:
        sleeper.evict()
    assert model.blocks[5].weight.is_cpu == evicted
    for one in (model, twin):
        one.blocks[5].weight.data.mul_(2)
    refused_until_accepted(sleeper, (lambda: model(X)) if evicted else sleeper.evict)
    assert model(X).cpu().equal(twin(X.to(device)).cpu())
    for one in (model, twin):
        one.blocks[5].weight.data.mul_(2)
    sleeper.close()
    assert model.blocks[5].weight.equal(twin.blocks[5].weight.cpu())


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.data += 1
        return super().forward(x)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Counting() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("around", [contextlib.nullcontext, computing])
@pytest.mark.parametrize("offload", ["model", "layerwise"])
def test_buffers_that_a_forward_pass_updates_survive_offload(device, offload, around):
    parts = {name: Blocks().requires_grad_(False) for name in ("first", "second")}
    with contextlib.closing(Sleeper(parts, device=device, offload=offload)) as sleeper, around(sleeper):
        for part in [*parts.values()] * 2:
            part(X)
    assert [block.calls.item() for part in parts.values() for block in part.blocks] == [2] * 6


@pytest.mark.parametrize("around", [contextlib.nullcontext, computing])
@pytest.mark.parametrize("offload", ["model", "layerwise"])
def test_a_hooks_write_during_a_forward_pass_is_refused_and_not_lost(sim, offload, around):
    parts = {name: Blocks().requires_grad_(False) for name in ("first", "second")}
    block = parts["first"].blocks[1]
    wanted = block.weight * 2

    def double(module, _):
        module.weight.data.mul_(2)

    with contextlib.closing(Sleeper(parts, device=sim, offload=offload)) as sleeper:
        block.register_forward_pre_hook(double)
        with pytest.raises(SleepError, match=r"first\.blocks\.1\.weight has changed"), around(sleeper):
            parts["second"](parts["first"](X))
    assert block.weight.cpu().equal(wanted)


def test_offload_waits_for_the_device_only_where_the_caller_could_have_written(sim, monkeypatch):
    model = nn.Module()
    model.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(5)).requires_grad_(False)
    model.forward = lambda x: functools.reduce(lambda x, block: block(x), model.blocks, x)
    sleeper, looks, real = Sleeper(model, device=sim, offload="layerwise"), [], shared_memory.WrittenPages
    monkeypatch.setattr(shared_memory, "WrittenPages", lambda *span: looks.append(span) or real(*span))

    def steps():
        for _ in range(3):
            model(X)

    def run():
        with computing(sleeper):
            steps()

    assert (counted(run).to_host_copies, len(looks)) == (0, 5)  # each block once, on the host
    assert counted(steps).to_host_copies == 2  # the last block, which the caller had between the steps
    model.blocks[4].weight.data.mul_(2)
    with pytest.raises(SleepError, match=r"blocks\.4\.weight has changed"):
        model.blocks[1](X.to(sim))
    sleeper.accept_changes()
    model.blocks[2].weight.data.mul_(2)
    with pytest.raises(SleepError, match=r"blocks\.2\.weight has changed"):
        run()


def test_a_full_device_can_sleep_and_a_write_on_it_is_found(sim):
    model = Awkward(sim)
    sleeper = Sleeper(model)
    sleeper.sleep()
    sleeper.wake()
    model.blocks[5].weight.data.mul_(2)
    with room_for(0):
        refused_until_accepted(sleeper, sleeper.sleep)


def test_weights_that_lie_untouched_on_the_host_are_not_read(tmp_path, monkeypatch):
    model = Awkward()
    sleeper = Sleeper(model, directory=tmp_path)
    monkeypatch.setattr(chunk, "checksums", lambda _: pytest.fail("the weights were read"))
    for level in (1, 2, 1):
        sleeper.sleep(level)
        sleeper.wake()
        model(X)


def test_checksums_tell_any_byte_and_any_order_and_agree_on_every_device_and_offset(device):
    weight = torch.randn(24, 43, generator=torch.Generator().manual_seed(0))
    own = weight.view(-1).view(torch.uint8)[:-1]
    others = [weight.flip(0), weight.flip(1), weight.roll(1, 0), -weight, weight.T.contiguous()]
    variants = [other.reshape(-1).view(torch.uint8)[:-1] for other in others]
    variants += (own ^ 128 * torch.eye(len(own), dtype=torch.uint8)[::7]).unbind()
    assert len(set(checksums([own, *variants]))) == 1 + len(variants)
    shifted = torch.cat([own[:3], own])
    assert checksums([own.to(device), shifted[3:], shifted.to(device)[3:]]) == checksums([own]) * 3
