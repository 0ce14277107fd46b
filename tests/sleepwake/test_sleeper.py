import gc

import accelerate
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from sleepwake import Sleeper, SleepError, chunk
from sleepwake.sleeper import host_copy_of
from tests.support.devices import allocated, counted, room_for
from tests.support.memory import Awkward, full_disk


def output(model, device):
    return model(torch.linspace(-1, 1, 64).to(device)).cpu()


def cycle(sleeper, level=1):
    sleeper.sleep(level)
    sleeper.wake()


@pytest.mark.parametrize("level", [1, 2])
def test_every_kind_of_tensor_leaves_the_device_and_comes_back(device, level, tmp_path):
    before = allocated()
    model = Awkward(device)
    expected, sleeper = output(model, device), Sleeper(model, directory=tmp_path)
    weights = {name: tensor.cpu() for name, tensor in model.blocks.state_dict().items()}
    for _ in range(2):
        sleeper.sleep(level)
        assert sleeper.asleep
        assert allocated() == before
        assert (sleeper.memory()["device"], sleeper.memory()["host"] > 0) == (0, level == 1)
        torch.testing.assert_close(model.blocks.state_dict(), weights, rtol=0, atol=0)
        sleeper.wake()
        assert torch.equal(output(model, device), expected)
    assert model.tied.weight is model.blocks[0].weight
    assert model.column.data_ptr() == model.blocks[1].weight[:, 3].data_ptr()
    assert model.on_host.is_cpu


@pytest.mark.parametrize("level", [1, 2])
def test_weights_go_to_the_host_once_and_come_back_in_few_copies(sim, level, tmp_path):
    sleeper = Sleeper(Awkward(sim, width=256), directory=tmp_path)
    size = sleeper.memory()["device"]
    assert size <= counted(lambda: cycle(sleeper, level)).to_host_bytes <= size * 1.01
    files = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    again = counted(lambda: cycle(sleeper, level))
    assert again.to_device_copies == 2  # the parameters, and the buffers
    assert again.to_host_bytes < size / 40  # checksums: at most 3 * sqrt(8 * n) of a weight's n bytes
    assert sleeper.memory()["host"] <= size * 1.05
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == files


def test_repeats_do_nothing_and_sleep_can_deepen(sim, tmp_path):
    model = Awkward(sim)
    expected, sleeper = output(model, sim), Sleeper(model, directory=tmp_path)
    assert not any(counted(sleeper.wake))
    assert sleeper.sleep()["device"] > 0
    assert not any(counted(sleeper.sleep))
    assert sleeper.sleep(2)["host"] > 0
    sleeper.sleep(1)
    assert sleeper.level == 2
    sleeper.wake()
    assert torch.equal(output(model, sim), expected)
    with pytest.raises(ValueError, match="1 or 2"):
        sleeper.sleep(3)


@pytest.mark.parametrize("level", [1, 2])
def test_out_of_memory_halfway_through_wake(sim, level, tmp_path, monkeypatch):
    monkeypatch.setattr(chunk, "CHUNK_BYTES", 20_000)
    model = Awkward(sim)
    expected, sleeper = output(model, sim), Sleeper(model, directory=tmp_path)
    size = sleeper.sleep(level)["device"]
    before, memory = allocated(), sleeper.memory()
    with room_for(size // 2), pytest.raises(torch.OutOfMemoryError) as held:
        sleeper.wake()
    assert held.value
    assert (sleeper.level, allocated(), sleeper.memory()) == (level, before, memory)
    sleeper.wake()
    assert torch.equal(output(model, sim), expected)


CHANGES = {
    "in place": lambda layer: layer.weight.add_(1),
    "loaded": lambda layer: layer.load_state_dict({"weight": layer.weight + 1}, strict=False),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1, requires_grad=False)),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight + 1),
    "through data": lambda layer: layer.weight.data.copy_(layer.weight + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_an_error_until_accepted(device, change):
    model = Awkward(device)
    cycle(sleeper := Sleeper(model))
    CHANGES[change](model.blocks[3])
    expected = output(model, device)
    with pytest.raises(SleepError, match=r"blocks\.3\.weight has changed"):
        sleeper.sleep()
    assert not sleeper.asleep
    sleeper.accept_changes()
    cycle(sleeper)
    assert torch.equal(output(model, device), expected)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_changed_asleep_is_an_error_too(sim, change, level, tmp_path):
    model, twin = Awkward(sim), Awkward(sim)
    sleeper = Sleeper(model, directory=tmp_path)
    sleeper.sleep(level)
    for one in (model, twin):
        CHANGES[change](one.blocks[3])
    with pytest.raises(SleepError, match=r"blocks\.3\.weight has changed"):
        sleeper.wake()
    sleeper.accept_changes()
    sleeper.wake()
    assert torch.equal(output(model, sim), output(twin, sim))


def test_changed_buffers_new_layers_and_round_trips_are_kept(device):
    before = allocated()
    model = Awkward(device)
    cycle(sleeper := Sleeper(model))
    model.blocks[4].to("cpu").to(device)
    model.fleeting.add_(1)
    model.plain = model.plain * 2
    model.blocks.append(nn.Linear(64, 64).requires_grad_(False).to(device))
    expected = output(model, device)
    sleeper.sleep()
    assert allocated() == before
    sleeper.wake()
    assert torch.equal(output(model, device), expected)


def test_a_full_disk_leaves_the_model_awake_and_no_files(device, tmp_path):
    model = Awkward(device)
    expected, sleeper = output(model, device), Sleeper(model, directory=tmp_path)
    with full_disk(), pytest.raises(SleepError, match="cannot write"):
        sleeper.sleep(2)
    assert not sleeper.asleep
    assert not list(tmp_path.iterdir())
    assert torch.equal(output(model, device), expected)
    cycle(sleeper, 2)
    assert torch.equal(output(model, device), expected)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]]
)
def test_a_changed_file_is_an_error_that_loses_nothing(damage, tmp_path):
    model = Awkward(width=72)
    expected, sleeper = model(torch.ones(72)), Sleeper(model, directory=tmp_path)
    sleeper.sleep(2)
    path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(damage(original := path.read_bytes()))
    with pytest.raises(SleepError, match="has changed"):
        sleeper.wake()
    assert sleeper.level == 2
    path.write_bytes(original)
    sleeper.wake()
    path.write_bytes(damage(original))
    with pytest.raises(SleepError, match="has changed"):
        sleeper.sleep(2)
    assert not sleeper.asleep
    cycle(sleeper, 2)
    assert torch.equal(model(torch.ones(72)), expected)


@pytest.mark.parametrize("closed", [False, True])
def test_files_go_with_their_last_holder(tmp_path, closed, monkeypatch):
    monkeypatch.setattr(chunk, "SHARED_MEMORY", tmp_path)
    models = [Awkward(), Awkward()]
    expected = output(models[0], "cpu")
    sleepers = [Sleeper(model, directory=tmp_path / "disk") for model in models]
    for sleeper in sleepers:
        cycle(sleeper, 2)
    del sleeper
    while sleepers:
        assert len(list(tmp_path.rglob("lorasync*"))) == 4
        sleepers.pop().close() if closed else sleepers.pop()
        gc.collect()
    assert not list(tmp_path.rglob("lorasync*"))
    assert torch.equal(output(models[0], "cpu"), expected)


def test_compiled_graphs_survive(tmp_path):
    torch.compiler.reset()
    model, counter = Awkward(), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    expected, sleeper = output(compiled, "cpu"), Sleeper(compiled, directory=tmp_path)
    for level in (1, 2):
        cycle(sleeper, level)
        assert torch.equal(output(compiled, "cpu"), expected)
    assert counter.frame_count == 1


@pytest.mark.parametrize("level", [1, 2])
def test_torchao_weights(device, level, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    before, model = allocated(), nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).requires_grad_(False).to(device)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    expected, sleeper = output(model, device), Sleeper(model, directory=tmp_path)
    sleeper.sleep(level)
    assert allocated() == before
    sleeper.wake()
    assert torch.equal(output(model, device), expected)


def test_fp8_layerwise_casting_is_no_change_and_holds_no_extra_memory(sim):
    from diffusers.hooks import apply_layerwise_casting

    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)).requires_grad_(False).to(sim)
    apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
    expected, before = output(model, sim), allocated()
    cycle(sleeper := Sleeper(model))
    assert torch.equal(output(model, sim), expected)
    assert allocated() == before
    assert counted(lambda: cycle(sleeper)).to_host_bytes < model[0].weight.nbytes
    model[0].weight.data = model[2].weight.data.clone()
    with pytest.raises(SleepError, match=r"0\.weight has changed"):
        sleeper.sleep()


def test_tables_on_a_plain_helper_object_sleep_too(device):
    from diffusers.models.transformers.transformer_z_image import RopeEmbedder

    before, model = allocated(), nn.Linear(4, 4).requires_grad_(False).to(device)
    model.rope_embedder = RopeEmbedder()

    def rotations():
        return model.rope_embedder(torch.tensor([[1, 2, 3]]).to(device)).cpu()

    expected, sleeper = rotations(), Sleeper(model)
    assert sleeper.memory()["device"] > sum(table.nbytes for table in model.rope_embedder.freqs_cis)
    sleeper.sleep()
    assert allocated() == before
    sleeper.wake()
    assert not any(table.is_cpu for table in model.rope_embedder.freqs_cis)
    assert torch.equal(rotations(), expected)


def test_a_model_made_in_inference_mode(device):
    with torch.inference_mode():
        model = Awkward(device)
        expected = output(model, device)
    cycle(Sleeper(model))
    assert torch.equal(output(model, device), expected)


def test_a_model_that_accelerate_offloads(device):
    model, before = nn.Sequential(nn.Linear(64, 64)).requires_grad_(False), allocated()
    accelerate.cpu_offload_with_hook(model, torch.device(device))
    expected, sleeper = output(model, device), Sleeper(model)
    with pytest.raises(SleepError, match="level 2"):
        sleeper.sleep(2)
    sleeper.sleep()
    assert allocated() == before
    sleeper.wake()
    assert torch.equal(output(model, device), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_pins_the_copy_and_gives_memory_back_to_the_driver():
    model = nn.Sequential(*(nn.Linear(4000, 4000) for _ in range(8))).requires_grad_(False).cuda()
    x, sleeper = torch.ones(4000, device="cuda"), Sleeper(model)
    expected, size, free = model(x), sleeper.memory()["device"], torch.cuda.mem_get_info()[0]
    sleeper.sleep()
    assert torch.cuda.mem_get_info()[0] - free >= 0.99 * size
    assert sleeper.memory()["host"] <= 1.05 * size
    sleeper.wake()
    assert torch.equal(model(x), expected)
    assert all(one.pinned().is_pinned() for one in host_copy_of(sleeper))
