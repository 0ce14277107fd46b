import dataclasses
import threading

import pytest
import torch

import lora
import rollout
from tests.support import engines, tiny
from tests.support.adapters import adapter_for, net, with_peft
from tests.support.engines import adapter, request, same
from tests.support.memory import full_disk
from weightsync import UpdateError, pack

ASK = request("ddpm")


def push(engine, version, seed=0, name="policy", **options):
    return engine.update_lora(pack(adapter("ddpm", seed), version=version, name=name), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 2.5}, "whole number"),
        ({"group_size": 0}, "group_size"),
        ({"window": (2, 5)}, "not within the 4 steps"),
        ({"window": (3, 2)}, "not within"),
        ({"window": 3}, "start, stop"),
        ({"sampler": "euler"}, "unknown sampler 'euler'"),
        ({"eta": -1}, "negative"),
        ({"lora_scale": float("nan")}, "finite"),
        ({"prompts": []}, "one or more"),
    ],
)
def test_a_bad_request_cannot_be_made(options, message):
    with pytest.raises(ValueError, match=message):
        rollout.Request(**{"steps": 4, "seed": 0} | options)


def test_only_a_group_waits():
    engine = engines.engine("ddpm")
    for method in (engine.generate, engine.submit.generate, engine.stream):
        with pytest.raises(ValueError, match="wait is for a group"):
            method(ASK, wait=1)
        with pytest.raises(ValueError, match="wait must be a number of seconds"):
            method(ASK, wait=-1)


def test_versions_only_rise_and_a_repeat_is_harmless():
    engine = engines.engine("ddpm")
    receipt = push(engine, 5)
    assert dataclasses.astuple(receipt) == ("policy", 5, adapter("ddpm").digest, len(adapter("ddpm").ranks))
    assert push(engine, 5) == receipt
    expected = engine.generate(ASK)
    for version, message in ((0, "stale.*rewind=True"), (5, "already pushed")):
        with pytest.raises(UpdateError, match=message):
            push(engine, version, seed=1)
    assert same(engine.generate(ASK), expected)
    push(engine, 0, seed=1, name="ema")
    push(engine, 2, seed=1, rewind=True)
    assert (engine.generate(ASK).version, engine.generate(ASK).digest) == (2, adapter("ddpm", 1).digest)
    with pytest.warns(UserWarning, match="same digest as version 2"):
        push(engine, 3, seed=1)


def test_refused_updates_leave_the_last_serving_and_acknowledged_ones_are_held():
    engine, update = engines.engine("ddpm"), pack(adapter("ddpm"), version=1)
    engine.update_lora(dataclasses.replace(update, buffer=(buffer := update.buffer.copy())))
    buffer[:] = 0
    with pytest.raises(UpdateError, match="corrupt"):
        engine.update_lora(dataclasses.replace(pack(adapter("ddpm", 1), version=2), buffer=buffer))
    with pytest.raises(lora.AdapterError, match="first: the model has no such layer"):
        engine.update_lora(pack(adapter_for(net()), version=2))
    with pytest.raises(TypeError, match=r"weightsync\.pack"):
        engine.update_lora(adapter("ddpm"))
    assert same(engine.generate(ASK), engines.engine("ddpm", 1).generate(ASK))
    assert push(engine, 2, seed=1).version == 2


def test_which_adapter_serves():
    engine = engines.engine("ddpm")
    base = engine.generate(ASK)
    assert (base.version, base.digest) == (None, None)
    with pytest.raises(rollout.StaleVersion, match="no version"):
        engine.generate(request("ddpm", min_version=0))
    with pytest.raises(lora.AdapterError, match="'old'"):
        engine.generate(request("ddpm", adapter="old"))
    for number in range(6):
        push(engine, number, name=f"other{number}")
    push(engine, 3)
    assert engine.generate(request("ddpm", adapter="other0")).version == 0
    with pytest.raises(rollout.StaleVersion, match=r"needs version 4.*has version 3"):
        engine.generate(request("ddpm", min_version=4))
    for ask in ({"adapter": None}, {"lora_scale": 0}):
        assert same(batch := engine.generate(request("ddpm", **ask)), base)
        assert batch.version is None
    engine.remove_lora("policy")
    assert same(engine.generate(ASK), base)
    with pytest.raises(UpdateError, match="stale"):
        push(engine, 2)


def test_generating_asleep_and_after_close():
    with engines.engine("ddpm") as engine:
        engine.sleep()
        with pytest.raises(rollout.EngineAsleep):
            engine.generate(ASK)
        assert (engine.status()["state"], engine.status()["freed_device_bytes"]) == ("asleep", 0)
    with pytest.raises(RuntimeError, match="closed"):
        engine.wake()


@pytest.mark.parametrize("verb", ["push", "sleep"])
def test_what_arrives_mid_trajectory_waits_for_its_end(verb):
    pipeline, steps = tiny.make("ddpm"), []
    engine = rollout.Engine(pipeline, device="cpu")
    push(engine, 1)
    expected = engine.generate(ASK)
    adapter("ddpm", 1)
    other = threading.Thread(target=engine.sleep if verb == "sleep" else lambda: push(engine, 2, seed=1))

    def interrupt(*_):
        steps.append(1)
        if len(steps) == 2:
            other.start()
            other.join(0.3)

    pipeline.unet.register_forward_pre_hook(interrupt)
    batch = engine.generate(ASK)
    other.join()
    assert same(batch, expected)
    assert batch.version == 1
    assert engine.status()["state"] == "asleep" or engine.status()["adapters"]["policy"]["version"] == 2


def test_a_folder_a_fixed_adapter_and_a_dtype_for_each_component(tmp_path):
    tiny.make("flux").save_pretrained(tmp_path / "model")
    engines.adapter("flux").save(tmp_path / "adapter")
    dtype = {"transformer": "bfloat16"}
    engine = rollout.Engine(tmp_path / "model", device="cpu", dtype=dtype, lora_path=tmp_path / "adapter")
    batch = engine.generate(request("flux"))
    assert (batch.version, batch.digest) == (None, adapter("flux").digest)
    assert same(batch, engines.engine("flux", 0, dtype=dtype).generate(request("flux")))
    assert not same(batch, engines.engine("flux", 0).generate(request("flux")))
    assert engine.update_lora(pack(adapter("flux", 1), version=0)).version == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "int8"),
        ({"dtype": {"vea": "bf16"}}, "vea"),
        ({"offload": "disk"}, "disk"),
        ({"max_batch_size": 0}, "max_batch"),
        ({"backend": "x"}, "backend"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        engines.engine("ddpm", **options)


def test_an_engine_resumes_and_refuses_what_it_cannot_store(tmp_path):
    first = engines.engine("ddpm", 4, checkpoint_dir=tmp_path)
    push(first, 9, name="gone")
    first.remove_lora("gone")
    with full_disk(), pytest.raises(UpdateError, match="could not be stored"):
        push(first, 5, seed=1)
    second = engines.engine("ddpm", checkpoint_dir=tmp_path)
    assert second.status()["adapters"] == first.status()["adapters"]
    assert same(second.generate(request("ddpm", min_version=4)), first.generate(ASK))
    with pytest.raises(UpdateError, match="stale"):
        push(second, 3)


def test_prompts_are_encoded_once_within_a_bound_and_not_past_an_encoder_adapter():
    pipeline, calls = tiny.make("sd"), []
    pipeline.text_encoder.register_forward_pre_hook(lambda *_: calls.append(1))
    engine, ask = (
        rollout.Engine(pipeline, device="cpu", prompt_cache_bytes=3 * 24 * 16 * 4),
        request("sd", prompts=["a", "b", "a"]),
    )
    engine.generate(ask)
    engine.update_lora(pack(adapter("sd"), version=0))
    engine.generate(ask)
    assert len(calls) == 3  # two prompts and the negative
    for seed, scale in ((1, 1.0), (2, 1.0), (2, 0.5)):
        encoder = with_peft(tiny.make("sd").text_encoder, ["v_proj"], seed=seed)
        update, fresh = (
            pack(lora.Adapter.from_peft(encoder, component="text_encoder"), version=seed),
            engines.engine("sd"),
        )
        for one in (engine, fresh):
            one.update_lora(update)
        scaled = dataclasses.replace(ask, lora_scale=scale)
        assert same(engine.generate(scaled), fresh.generate(scaled))
        assert engine.status()["prompt_cache_bytes"] == 3 * 24 * 16 * 4


@pytest.mark.parametrize("option", [pytest.param("compile", marks=pytest.mark.soak), "fused_lora"])
def test_faster_modes_agree_to_rounding_and_say_so(option):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    fast, exact = engines.engine("ddpm", **{option: True}), engines.engine("ddpm")
    graphs = []
    for version in range(2):
        for engine in (fast, exact):
            push(engine, version, seed=version)
        batch, expected = fast.generate(ASK), exact.generate(ASK)
        torch.testing.assert_close(batch.latents, expected.latents, rtol=1e-3, atol=1e-3)
        assert (batch.exact, expected.exact) == (False, True)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        fast.sleep()
        fast.wake()
    assert graphs[0] == graphs[1] == (option == "compile")
