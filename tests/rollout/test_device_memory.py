import pytest
import torch

import rollout
from tests.support import devices, engines, tiny
from tests.support.devices import allocated, counted, peak, room_for
from tests.support.engines import adapter, request, same
from tests.support.needs import soak_unless
from tests.support.trainers import pair
from weightsync import pack

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", soak_unless(["ddpm", "sdxl", "flux", "qwen", "wan22"], engines.FEW.__contains__))
def test_asleep_only_the_adapter_is_on_the_device_and_a_push_lands_there(device, name):
    before = allocated()
    engine = engines.engine(name, 0, device=device)
    engine.generate(request(name))
    size = engine.status()["device_bytes"] - engine.status()["lora_device_bytes"]
    engine.sleep()
    engine.update_lora(update := pack(adapter(name, 1, r=8), version=1))
    status = engine.status()
    assert (status["freed_device_bytes"], status["device_bytes"]) == (size, update.buffer.nbytes)
    assert 0 <= allocated() - before - update.buffer.nbytes <= 1024  # and its scales
    engine.wake()
    fresh = engines.engine(name, device=device)
    fresh.update_lora(update)
    assert same(engine.generate(request(name)), fresh.generate(request(name)))


def test_wake_has_no_more_to_do_after_a_push(sim):
    engine = engines.engine("flux", 0, device=sim)
    engine.sleep()
    plain = counted(engine.wake)
    engine.sleep()
    engine.update_lora(pack(adapter("flux", 1, r=8), version=1))
    assert counted(engine.wake) == plain


@pytest.mark.parametrize("why", ["released", "full", "full and awake"])
def test_a_push_can_wait_on_the_host(sim, why):
    update, before = pack(adapter("flux", 1, r=8), version=1), allocated()
    engine = engines.engine("flux", 0, device=sim)
    if why != "full and awake":
        engine.sleep(release_lora=why == "released")
    with room_for(0 if "full" in why else 1 << 30):
        assert engine.update_lora(update).version == 1
    assert engine.status()["lora_device_bytes"] == 0
    if why != "full and awake":
        assert allocated() == before
        engine.wake()
        assert engine.status()["lora_device_bytes"] == update.buffer.nbytes
    fresh = engines.engine("flux", device=sim)
    fresh.update_lora(update)
    assert same(engine.generate(request("flux")), fresh.generate(request("flux")))


def test_wake_fails_whole_if_only_the_adapter_does_not_fit(sim):
    engine = engines.engine("flux", 0, device=sim)
    expected = engine.generate(request("flux"))
    engine.sleep()
    weights = counted(engine.wake).to_device_bytes
    engine.sleep(release_lora=True)
    before = allocated()
    with room_for(weights + 100), pytest.raises(torch.OutOfMemoryError):
        engine.wake()
    assert (engine.status()["state"], allocated()) == ("asleep", before)
    engine.wake()
    assert same(engine.generate(request("flux")), expected)


@pytest.mark.parametrize("offload", ["model", "layerwise"])
@pytest.mark.parametrize(
    "name", ["sdxl", "qwen_edit", "wan22", *soak_unless(["ddpm", "sd35", "flux"], lambda _: False)]
)
def test_offloading_changes_no_output(device, name, offload, tmp_path):
    expected = engines.engine(name, 0, device=device).generate(request(name, steps=2))
    engine = engines.engine(name, 0, device=device, offload=offload, sleep_dir=tmp_path)
    for _ in range(2):
        assert same(engine.generate(request(name, steps=2)), expected)
        assert engine.status()["device_bytes"] == engine.status()["lora_device_bytes"] > 0
        engine.sleep(2)
        engine.wake()


@pytest.mark.parametrize("offload", ["none", "layerwise"])
def test_an_engine_starts_asleep_and_catches_up_on_a_card_with_no_room_for_a_context(sim, offload, tmp_path):
    with devices.sim().no_context():
        engine = engines.engine("flux", 0, device="sim", asleep=True, offload=offload, sleep_dir=tmp_path)
        engine.sleep(2)
        if offload == "none":
            with pytest.raises(RuntimeError, match="out of memory"):
                engine.wake()
        assert (engine.status()["level"], engine.status()["device"]) == (2, sim)
    assert counted(engine.wake).unpinned_bytes <= adapter("flux").nbytes + 1024
    assert same(engine.generate(request("flux")), engines.engine("flux", 0, device=sim).generate(request("flux")))


def test_an_adapter_that_came_while_awake_holds_no_cached_segment_through_sleep(sim):
    update = pack(adapter("flux", r=8), version=0)
    with devices.sim().caching():
        allocated()
        before = torch.accelerator.memory_reserved()
        engine = engines.engine("flux", device=sim)
        torch.empty(8 << 20, dtype=torch.uint8, device=sim)  # as an activation leaves it
        engine.update_lora(update)
        expected = engine.generate(request("flux"))
        engine.sleep()
        assert engine.status()["lora_device_bytes"] == update.buffer.nbytes
        assert torch.accelerator.memory_reserved() - before <= update.buffer.nbytes + (32 << 10)  # two granules
        engine.wake()
        assert same(engine.generate(request("flux")), expected)
        assert counted(engine.sleep).to_device_copies == 0


def on_device(module):
    return any(not weight.is_cpu for weight in module.parameters())


def test_model_offload_has_one_component_on_the_device_and_copies_none_back(sim):
    pipeline, seen = tiny.make("wan22"), []
    parts = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    for layer in (
        pipeline.text_encoder.encoder,
        pipeline.transformer.blocks[0],
        pipeline.transformer_2.blocks[0],
        pipeline.vae.decoder,
    ):
        layer.register_forward_hook(lambda *_: seen.append([name for name, part in parts.items() if on_device(part)]))
    engine = rollout.Engine(pipeline, device=sim, offload="model", max_batch_size=1)
    copies = counted(lambda: engine.generate(request("wan22")))
    assert {tuple(names) for names in seen} == {(name,) for name in parts}
    plain = engines.engine("wan22", device=sim)
    checksums = copies.to_host_bytes - counted(lambda: plain.generate(request("wan22"))).to_host_bytes
    assert checksums < copies.to_device_bytes / 4


def test_layerwise_offload_has_the_running_block_and_the_next(device):
    pipeline, seen = tiny.make("qwen", num_layers=4), []
    blocks = pipeline.transformer.transformer_blocks
    for block in blocks:
        block.attn.register_forward_hook(
            lambda *_: seen.append([at for at, one in enumerate(blocks) if on_device(one)])
        )
    rollout.Engine(pipeline, device=device, offload="layerwise").generate(request("qwen", False, steps=2))
    assert seen == [[0, 1], [1, 2], [2, 3], [3]] * 2


@pytest.mark.parametrize("offload", ["none", "model"])
def test_eight_videos_need_no_more_device_memory_than_one(device, offload):
    engine = engines.engine("wan", 0, device=device, offload=offload, max_batch_size=1)
    one, eight = (peak(lambda n=n: engine.generate(request("wan", prompts=["a"], group_size=n))) for n in (1, 8))
    assert eight <= 1.05 * one


@pytest.mark.parametrize("name", ["ddpm", "sdxl", "sd35", "flux", "qwen", "qwen_edit_plus", "wan22"])
def test_the_step_loop_never_reads_from_the_device(sim, name):
    engine = engines.engine(name, 0, device=sim)
    engine.generate(request(name, steps=2))
    short, long = (counted(lambda n=n: engine.generate(request(name, steps=n))).to_host_copies for n in (2, 5))
    assert short == long


@pytest.mark.parametrize("offload", ["none", "model", "layerwise"])
def test_out_of_memory_anywhere_in_generate_leaks_nothing(sim, offload):
    engine = engines.engine("wan", 0, device=sim, offload=offload, prompt_cache_bytes=0)
    ask = request("wan", steps=2, prompts=["a cat"], group_size=1)  # one sample, or the batch would be split
    expected = engine.generate(ask)
    with engines.without_spare_memory():  # to which a request falls back
        needed = peak(lambda: engine.generate(ask))
    before = allocated()
    for share in (0, 0.02, 0.1, 0.3, 0.6, 0.99):
        with room_for(int(needed * share)), pytest.raises(torch.OutOfMemoryError) as held:
            engine.generate(ask)
        assert held.value
        assert allocated() == before
    assert same(engine.generate(ask), expected)


@pytest.mark.parametrize("fields", [{"group_size": 12}, {"prompts": list("abcdefghijkl"), "shared_noise": True}])
def test_a_batch_that_does_not_fit_is_split_with_the_same_bits(sim, fields, caplog):
    options = {"guided": False, "steps": 3, "window": (1, 2), "height": 32, "width": 32, "decode": False}
    ask = request("sd35", **options | fields)
    engine, trainer = pair("sd35", device=sim)
    expected = engine.generate(ask)
    needed = peak(lambda: engine.generate(ask))
    with room_for(needed // 5), caplog.at_level("INFO", "rollout"):
        pending = [engine.submit.generate(ask) for _ in range(2)]
        batches = [one.result() for one in pending]
    assert "did not fit" in caplog.text
    for batch in batches:
        assert batch.latents.equal(expected.latents)
        assert batch.final_latents.equal(expected.final_latents)
    assert rollout.replay(trainer, batches[1], samples=[23, 2]).cpu().equal(expected.log_probs[[23, 2]])


def test_without_invariance_it_is_not_split_and_the_error_names_the_option(sim):
    engine, ask = engines.engine("sd35", device=sim, batch_invariant=False), request("sd35", group_size=12, steps=1)
    engine.generate(ask)
    with (
        room_for(peak(lambda: engine.generate(ask)) // 3),
        pytest.raises(torch.OutOfMemoryError, match="max_batch_size"),
    ):
        engine.generate(ask)


def test_a_pipeline_with_diffusers_own_offloading(device):
    pipeline = tiny.make("flux")
    pipeline.enable_sequential_cpu_offload(device=device)
    engine = rollout.Engine(pipeline, device=device)
    engine.sleep()
    engine.update_lora(pack(adapter("flux"), version=0))
    engine.wake()
    assert same(engine.generate(request("flux")), engines.engine("flux", 0, device=device).generate(request("flux")))
