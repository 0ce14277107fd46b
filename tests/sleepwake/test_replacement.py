"""New values for a sleeper's weights, beside a twin that is simply written to."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sleepwake import Sleeper, SleepError, chunk, regions
from sleepwake.shared_memory import Room
from sleepwake.sleeper import commit_replacement, host_copy_of, prepare_replacement
from tests.support import devices
from tests.support.memory import Awkward, full_disk
from weightsync.weights.buckets import bytes_of

pytestmark = pytest.mark.slow

NAMES = [name for name, _ in Awkward().named_parameters()]
X = torch.linspace(-1, 1, 64)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_BYTES", 40_000)


def new_values(model, names, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = {name: model.get_parameter(name) for name in names}
    return {name: (torch.randn(one.shape, generator=generator) / 8).to(one.dtype) for name, one in weights.items()}


def prepared(sleeper, model, values):
    targets = [model.get_parameter(name) for name in values]
    by_id = dict(zip(map(id, targets), values.values(), strict=True))
    return prepare_replacement(sleeper, targets, lambda tensor: [bytes_of(by_id[id(tensor)])], 2)


def write(model, values):
    for name, value in values.items():
        model.get_parameter(name).data.copy_(value)


def output(model, device="cpu"):
    return model(X.to(device)).cpu()


def files(folder=Path("/dev/shm")):
    """Those that this process holds."""
    paths = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return {os.stat(path).st_ino for path in paths if path.startswith(f"{folder}/lorasync") and os.path.exists(path)}


STEP = st.sampled_from([0, 1, 2]) | st.tuples(st.sets(st.sampled_from(NAMES), min_size=1), st.booleans())


@pytest.mark.parametrize("offload", ["none", "model", "layerwise"])
def test_any_sequence_of_updates_and_sleeps_gives_the_twins_results(device, offload, tmp_path):
    @settings(max_examples=25)
    @given(st.sampled_from(["cpu", device]), st.lists(STEP, min_size=1, max_size=8))
    def check(home, steps):
        model, twin = Awkward(home), Awkward(home)
        sleeper = Sleeper(model, offload=offload, directory=tmp_path)
        for seed, step in enumerate([*steps, 0, 2, 0]):
            if isinstance(step, int):
                sleeper.sleep(step) if step else sleeper.wake()
            else:
                names, kept = step
                values, level = new_values(model, sorted(names), seed), sleeper.level
                replacement = prepared(sleeper, model, values)
                if kept:
                    commit_replacement(sleeper, replacement)
                    write(twin, values)
                else:
                    replacement.discard()
                assert sleeper.level == level
            if not sleeper.asleep and offload == "none":
                assert output(model, home).equal(output(twin, home))
            for name, tensor in twin.state_dict().items():
                assert model.state_dict()[name].cpu().float().equal(tensor.cpu().float()), name
        assert model.tied.weight is model.blocks[0].weight
        assert model.column.data_ptr() == model.blocks[1].weight[:, 3].data_ptr()
        sleeper.close()
        assert not list(tmp_path.iterdir())

    check()


def test_a_strided_weight_keeps_its_layout():
    model = nn.Conv2d(3, 5, 3).requires_grad_(False).to(memory_format=torch.channels_last)
    sleeper, values = Sleeper(model), new_values(model, ["weight"], 0)
    commit_replacement(sleeper, prepared(sleeper, model, values))
    assert model.weight.equal(values["weight"])
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("level", [1, 2])
def test_replicas_share_the_new_copy_and_none_sees_it_before_its_own_commit(device, level, tmp_path):
    models = [Awkward(device) for _ in range(3)]
    sleepers = [Sleeper(model, directory=tmp_path) for model in models]
    old, folder = output(models[0], device), tmp_path if level == 2 else Path("/dev/shm")
    for sleeper in sleepers:
        sleeper.sleep()
        sleeper.wake()  # which maps the host copy shared, to pin it
        sleeper.sleep(level)
    before, values = files(folder), new_values(models[0], NAMES, 0)
    replacements = [prepared(sleeper, model, values) for sleeper, model in zip(sleepers, models, strict=True)]
    assert len(files(folder) - before) == len(replacements[0].chunks) > 1
    for number in (0, 1):
        commit_replacement(sleepers[number], replacements[number])
    assert sleepers[0].memory()["host" if level == 2 else "disk"] == 0
    for sleeper in sleepers:
        sleeper.wake()
    assert output(models[2], device).equal(old)
    assert output(models[0], device).equal(output(models[1], device))
    assert not output(models[0], device).equal(old)
    sleepers[2].close()
    replacements[2].discard()
    assert len(files(folder)) <= len(before)  # the old copy has gone with its last holder
    for sleeper in sleepers:
        sleeper.close()


@pytest.mark.parametrize("level", [1, 2])
def test_asleep_it_leaves_the_device_alone_and_wake_costs_what_it_did(sim, level, tmp_path):
    model = Awkward(sim)
    sleeper = Sleeper(model, directory=tmp_path)
    for _ in range(2):
        sleeper.sleep(level)
        usual, held = devices.counted(sleeper.wake), devices.allocated()
    sleeper.sleep(level)
    values = new_values(model, NAMES, 0)
    with devices.room_for(0):
        during = devices.counted(lambda: commit_replacement(sleeper, prepared(sleeper, model, values)))
    assert (during.to_device_bytes, during.to_host_bytes) == (0, 0)
    assert all(one.is_pinned for one in host_copy_of(sleeper) if level == 1 and one.home.type != "cpu")
    assert devices.counted(sleeper.wake) == usual
    assert devices.allocated() == held


def test_awake_it_is_written_in_place_with_no_room_to_spare(sim):
    model, twin = Awkward(sim), Awkward(sim)
    sleeper, values, address = Sleeper(model), new_values(model, NAMES, 0), model.blocks[2].weight.data_ptr()
    with devices.room_for(0):
        commit_replacement(sleeper, prepared(sleeper, model, values))
    write(twin, values)
    assert model.blocks[2].weight.data_ptr() == address
    assert output(model, sim).equal(output(twin, sim))


def test_if_the_device_fails_halfway_the_new_weights_are_whole_on_the_host(sim, monkeypatch):
    model, twin = Awkward(sim), Awkward(sim)
    sleeper, values, real = Sleeper(model), new_values(model, NAMES, 0), regions.Region.write_from
    writes = iter([real, real])

    def failing(region, memory):
        if not (write := next(writes, None)):
            raise RuntimeError("the device is lost")
        write(region, memory)

    monkeypatch.setattr(regions.Region, "write_from", failing)
    commit_replacement(sleeper, prepared(sleeper, model, values))
    assert sleeper.level == 1
    sleeper.wake()
    write(twin, values)
    assert output(model, sim).equal(output(twin, sim))


def test_small_updates_copy_little_and_leave_little(monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_BYTES", 1 << 20)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(60))).requires_grad_(False)
    sleeper = Sleeper(model)
    sleeper.sleep()
    size, count = sleeper.memory()["host"], len(host_copy_of(sleeper))
    for number in range(60):
        replacement = prepared(sleeper, model, new_values(model, [f"{number}.bias"], number))
        assert sum(one.nbytes for one in replacement.chunks) < size / 100
        commit_replacement(sleeper, replacement)
        assert len(host_copy_of(sleeper)) == count + 1
    for number in torch.randperm(60).tolist():
        commit_replacement(sleeper, prepared(sleeper, model, new_values(model, [f"{number}.weight"], number)))
        assert sleeper.memory()["host"] <= size * 16 / 15
        assert len(host_copy_of(sleeper)) <= 4 * count
    sleeper.close()


def test_a_full_disk_or_a_changed_file_refuses_it_and_changes_nothing(tmp_path):
    model = Awkward()
    sleeper, old = Sleeper(model, directory=tmp_path), output(model)
    sleeper.sleep(2)
    before, values = set(tmp_path.iterdir()), new_values(model, ["blocks.2.weight"], 0)
    with full_disk(), pytest.raises(SleepError, match=r"cannot write .* bytes of weights to the disk"):
        prepared(sleeper, model, values)
    contents = {path: path.read_bytes() for path in before}
    for path, content in contents.items():
        with path.open("r+b") as file:
            file.write(bytes([content[0] ^ 1]))
    with pytest.raises(SleepError, match="has changed since"):
        prepared(sleeper, model, values)
    for path, content in contents.items():
        with path.open("r+b") as file:
            file.write(content)
    assert set(tmp_path.iterdir()) == before
    sleeper.wake()
    assert output(model).equal(old)
    sleeper.close()


def test_with_no_room_in_shared_memory_the_copy_is_private(monkeypatch, caplog):
    model, twin = Awkward(), Awkward()
    sleeper, values = Sleeper(model), new_values(model, NAMES, 77)
    sleeper.sleep()
    monkeypatch.setattr(chunk, "room_in", lambda folder: Room(0, 0, 0))
    commit_replacement(sleeper, prepared(sleeper, model, values))
    write(twin, values)
    assert output(model).equal(output(twin))
    assert "keeps a copy of its own" in caplog.text
    sleeper.close()


@pytest.mark.parametrize("level", [0, 1, 2])
def test_an_edit_of_another_weight_is_not_lost_in_silence(device, level, tmp_path):
    model = Awkward(device)
    sleeper = Sleeper(model, directory=tmp_path)
    sleeper.sleep(level or 1)
    if not level:
        sleeper.wake()
    expected = model.blocks[3].bias.data.add_(1).to("cpu", copy=True)

    def push_and_sleep():
        commit_replacement(sleeper, prepared(sleeper, model, new_values(model, ["blocks.3.weight"], 0)))
        sleeper.sleep()

    with pytest.raises(SleepError, match=r"blocks.3.bias has changed"):
        push_and_sleep()
    assert model.blocks[3].bias.cpu().equal(expected)
    sleeper.close()
