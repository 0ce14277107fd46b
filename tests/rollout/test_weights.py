"""`update_weights` on an engine, beside a fresh engine that was loaded with the same weights."""

import copy
import dataclasses
import threading

import pytest
import torch
from accelerate import cpu_offload

import lora
import rollout
import weightsync
from sleepwake.regions import Region
from tests.support import devices, engines, tiny
from tests.support.adapters import trainer_for, with_peft
from tests.support.memory import full_disk
from weightsync import UpdateError, pack_weights
from weightsync.weights import buckets

REQUEST = engines.request("sd35", steps=2)
HEAD = "proj_out.weight"


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 4096)


def moved(module, seed, having=""):
    """Change some of its weights, as training would, and return them by name."""
    generator = torch.Generator().manual_seed(seed)
    found = {name: weight for name, weight in module.named_parameters() if having in name}
    for weight in found.values():
        weight.data += (0.02 * torch.randn(weight.shape, generator=generator)).to(weight.dtype)
    return found


def fresh(pipeline, adapter=None, request=REQUEST, **options):
    with rollout.Engine(copy.deepcopy(pipeline), **{"device": "cpu"} | options) as engine:
        if adapter:
            engine.update_lora(weightsync.pack(adapter, version=0))
        return engine.generate(request)


def assert_alike(batch, other):
    assert engines.same(batch, other)
    assert batch.base == other.base


@pytest.fixture
def engine():
    with engines.engine("sd35") as made:
        yield made


@pytest.fixture
def trainer():
    return tiny.make("sd35")


@pytest.mark.parametrize("offload", ["none", "model", "layerwise"])
def test_updates_add_up_awake_and_asleep_under_an_adapter(device, offload, trainer, tmp_path):
    adapter = trainer_for(tiny.make("sd35"), use_dora=True)  # whose arithmetic reads the base weights
    with engines.engine("sd35", device=device, offload=offload, sleep_dir=tmp_path) as engine:
        engine.update_lora(weightsync.pack(adapter, version=7))
        batch = engine.generate(REQUEST)
        assert batch.weights_version is None
        for version, (level, having) in enumerate([(0, "norm"), (1, ""), (2, "to_q"), (0, "")]):
            update = pack_weights(moved(trainer.transformer, version, having), version=version)
            if level:
                engine.sleep(level)
            peak = devices.peak(lambda update=update: engine.update_weights(update))
            assert (peak, engine.status()["level"]) == (0, level)
            assert engine.status()["weights"] == {"version": version, "digest": update.digest}
            engine.wake()
            before, batch = batch, engine.generate(REQUEST)
            assert_alike(batch, fresh(trainer, adapter, device=device))
            assert (batch.weights_version, batch.version) == (version, 7)
            assert batch.base != before.base


def test_float32_masters_are_cast_to_what_each_weight_is_held_in():
    trainer, request = tiny.make("wan"), engines.request("wan", guided=False, steps=1, prompts=["a cat"], group_size=1)
    with engines.engine("wan", dtype="bfloat16") as engine:
        engine.update_weights(pack_weights(moved(trainer.transformer, 0), version=0))
        assert_alike(engine.generate(request), fresh(trainer, request=request, dtype="bfloat16"))


def test_a_pushed_module_brings_its_stored_buffers(engine, trainer):
    table = trainer.transformer.pos_embed.pos_embed
    table += torch.randn(table.shape, generator=torch.Generator().manual_seed(0))
    trainer.transformer.proj_out.requires_grad_(True)
    engine.update_weights(pack_weights(trainer.transformer, version=0))
    assert_alike(batch := engine.generate(REQUEST), fresh(trainer))
    assert rollout.replay(trainer.transformer, batch).equal(batch.log_probs)


def test_keys_that_begin_with_their_components_name_mean_its_own_part_of_that_name():
    pipeline = tiny.make("ddpm")
    pipeline.unet.unet = torch.nn.ModuleDict({"conv_out": copy.deepcopy(pipeline.unet.conv_out)})
    trained = copy.deepcopy(pipeline.unet)
    with rollout.Engine(pipeline, device="cpu") as engine:
        for version, having in enumerate(["unet.conv_out", ""]):
            engine.update_weights(pack_weights(moved(trained, version, having), version=version, component="unet"))
            torch.testing.assert_close(pipeline.unet.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_receipt_and_each_way_to_name_a_weight(engine, trainer):
    spellings = [
        lambda weight: ({HEAD: weight}, None),
        lambda weight: ({f"transformer.{HEAD}": weight}, None),
        lambda weight: ({f"module._orig_mod.{HEAD}": weight}, "transformer"),
        lambda weight: ({HEAD: weight}, "unet"),
        lambda weight: ({f"transformer.{HEAD}": weight}, "transformer"),
    ]
    for version, spelling in enumerate(spellings):
        source, component = spelling(moved(trainer.transformer, version, HEAD)[HEAD])
        update = pack_weights(source, version=version, component=component)
        receipt = engine.submit.update_weights(update).result()
        assert isinstance(receipt, weightsync.Receipt)
        assert dataclasses.astuple(receipt) == ("weights", version, update.digest, 1)
        assert_alike(engine.generate(REQUEST), fresh(trainer))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("proj_out.wieght", torch.ones(3), "transformer has no such weight"),
        ("proj_out.bias", torch.ones(3), r"shape \[3\], and the engine's has \[16\]"),
        ("proj_out.bias", torch.ones(1, 16), r"shape \[1, 16\]"),
        ("proj_out.bias", torch.ones(16, dtype=torch.int64), "it is int64, and the engine's is float32"),
        ("vae.nothing", torch.ones(3), "vae has no such weight"),
        (f"transformer.{HEAD}", torch.ones(16, 16), f"one tensor with {HEAD}"),
    ],
)
def test_one_tensor_that_does_not_bind_refuses_all_by_name(engine, trainer, name, tensor, cause):
    before = engine.generate(REQUEST)
    with pytest.raises(UpdateError, match=f"(?s)refused, as 1 of its .*\n  {name}: .*{cause}"):
        engine.update_weights(pack_weights(moved(trainer.transformer, 0, "weight") | {name: tensor}, version=0))
    assert_alike(engine.generate(REQUEST), before)
    assert "weights" not in engine.status()


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_corrupt_stale_or_partial_update_leaves_the_last_serving(trainer, level, tmp_path):
    with engines.engine("sd35", sleep_dir=tmp_path) as engine:
        first = pack_weights(moved(trainer.transformer, 0), version=5)
        engine.update_weights(first)
        before = engine.generate(REQUEST)
        if level:
            engine.sleep(level)
        weights, files = moved(trainer.transformer, 1), set(tmp_path.iterdir())
        whole, corrupt = (pack_weights(weights, version=6) for _ in range(2))
        corrupt.buckets[-1][-1][0] ^= 1
        for update, cause in [
            (corrupt, "corrupt"),
            (dataclasses.replace(whole, buckets=whole.buckets[:-1]), "has not all come"),
            (pack_weights(weights, version=4), "stale"),
            (pack_weights(weights, version=5), "already pushed"),
        ]:
            with pytest.raises(UpdateError, match=cause):
                engine.update_weights(update)
            assert set(tmp_path.iterdir()) == files
        engine.wake()
        assert_alike(engine.generate(REQUEST), before)
        engine.update_weights(first)  # the same again is no error
        engine.update_weights(pack_weights(weights, version=4), rewind=True)
        batch = engine.generate(REQUEST)
        assert_alike(batch, fresh(trainer))
        assert batch.weights_version == 4
        with pytest.warns(UserWarning, match="the weights did not change"):
            engine.update_weights(pack_weights(weights, version=5))


def test_weights_that_the_device_refuses_stand_and_go_there_at_the_next_request(sim, trainer, monkeypatch):
    def lost(*_):
        raise RuntimeError("the copy failed")

    monkeypatch.setattr(Region, "write_from", lost)
    with engines.engine("sd35", device=sim) as engine:
        engine.update_weights(pack_weights(moved(trainer.transformer, 0), version=0))
        assert engine.status()["state"] == "awake"
        assert_alike(engine.generate(REQUEST), fresh(trainer, device=sim))


def test_a_full_disk_at_level_two_is_a_refusal(trainer, tmp_path):
    update = pack_weights(moved(trainer.transformer, 0), version=0)
    with engines.engine("sd35", sleep_dir=tmp_path) as engine:
        engine.sleep(2)
        with full_disk(), pytest.raises(UpdateError, match="refused: cannot write"):
            engine.update_weights(update)
        engine.wake()
        assert_alike(engine.generate(REQUEST), fresh(tiny.make("sd35")))


def test_weights_and_adapters_have_their_own_verbs_and_versions(engine, trainer):
    adapter, weights = engines.adapter("sd35"), pack_weights(moved(trainer.transformer, 0), version=1)
    engine.update_lora(weightsync.pack(adapter, version=9, name="weights"))
    engine.update_weights(weights)
    engine.remove_lora("weights")
    assert engine.generate(REQUEST).weights_version == 1
    with pytest.raises(TypeError, match="update_weights"):
        engine.update_lora(weights)
    with pytest.raises(TypeError, match="update_lora"):
        engine.update_weights(weightsync.pack(adapter, version=10))


def test_it_waits_for_the_requests_before_it_and_a_timeout_changes_nothing(trainer):
    pipeline, gate = tiny.make("sd35"), threading.Event()
    pipeline.transformer.register_forward_pre_hook(lambda *_: gate.wait() and None)
    old, update = fresh(trainer), pack_weights(moved(trainer.transformer, 0), version=0)
    with rollout.Engine(pipeline, device="cpu") as engine:
        earlier = engine.submit.generate(REQUEST)
        with pytest.raises(UpdateError, match="timed out"):
            engine.update_weights(pack_weights({HEAD: torch.ones(16, 16)}, version=3), timeout=0.05)
        pushed, later = engine.submit.update_weights(update), engine.submit.generate(REQUEST)
        gate.set()
        assert_alike(earlier.result(), old)
        assert_alike(later.result(), fresh(trainer))
        assert (earlier.result().weights_version, pushed.result().version) == (None, 0)


def test_cached_prompts_outlive_a_new_denoiser_but_not_a_new_encoder(engine, trainer):
    parent = engine.generate(REQUEST)
    engine.update_weights(pack_weights(moved(trainer.transformer, 0), version=0))
    assert engine.status()["prompt_cache_bytes"] > 0
    engine.generate(parent.branch(0, seed=1))
    before = engine.generate(REQUEST)
    engine.update_weights(pack_weights(moved(trainer.text_encoder, 1), version=1, component="text_encoder"))
    batch = engine.generate(REQUEST)
    assert_alike(batch, fresh(trainer))
    assert not engines.same(batch, before)
    assert (batch.base, batch.weights_version) == (before.base, 1)
    with pytest.raises(ValueError, match="other weights or another adapter on the encoders"):
        engine.generate(parent.branch(0, seed=1))
    engine.generate(batch.branch(0, seed=1))


def test_tied_weights_take_either_name_and_stay_tied():
    pipeline = tiny.make("wan")
    shared, embedding = pipeline.text_encoder.shared, pipeline.text_encoder.encoder.embed_tokens
    embedding.weight = shared.weight
    names = ["text_encoder.shared.weight", "text_encoder.encoder.embed_tokens.weight"]
    with rollout.Engine(pipeline, device="cpu", asleep=True) as engine:
        for version, given in enumerate([names[:1], names[1:], names]):
            values = torch.randn(shared.weight.shape)
            engine.update_weights(pack_weights(dict.fromkeys(given, values), version=version))
            assert embedding.weight is shared.weight
            assert shared.weight.equal(values)


def test_each_of_two_denoisers_takes_its_own():
    trainer, request = tiny.make("wan22"), engines.request("wan22", group_size=1)
    for seed, denoiser in enumerate((trainer.transformer, trainer.transformer_2)):
        moved(denoiser.requires_grad_(True), seed)
    with engines.engine("wan22") as engine:
        with pytest.raises(UpdateError, match="would fit transformer and transformer_2 alike"):
            engine.update_weights(pack_weights(trainer.transformer_2, version=0))
        engine.update_weights(pack_weights(trainer, version=0))
        assert_alike(engine.generate(request), fresh(trainer, request=request))
        experts = {"transformer": trainer.transformer, "transformer_2": trainer.transformer_2}
        held = torch.nn.ModuleDict(experts)
        for version, source in enumerate([experts, held, held.state_dict()], 1):
            for seed, denoiser in enumerate(experts.values()):
                moved(denoiser, 10 * version + seed)
            engine.update_weights(pack_weights(source, version=version))
            assert_alike(engine.generate(request), fresh(trainer, request=request))


def test_they_go_under_a_loaded_adapter_and_into_compiled_code(trainer):
    pipeline, weights = tiny.make("sd35"), moved(trainer.transformer, 0, "to_q")
    for one in (pipeline, trainer):
        one.transformer = with_peft(one.transformer, ["to_q"]).get_base_model()
    pipeline.transformer.transformer_blocks[0].compile(backend="eager")
    with rollout.Engine(pipeline, device="cpu") as engine:
        engine.generate(REQUEST)
        engine.update_weights(pack_weights(weights, version=0))
        batch, wanted = engine.generate(REQUEST), fresh(trainer)
    assert batch.base == wanted.base
    torch.testing.assert_close(batch.final_latents, wanted.final_latents)


def quantised(pipeline):
    layer = pipeline.transformer.transformer_blocks[0].attn.to_q
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    layer.register_buffer("weight_scale", torch.ones(()))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (quantised, "it is quantised"),
        (lambda pipeline: pipeline.transformer.fuse_qkv_projections(), "computes with a copy, .*to_qkv.weight"),
        (lambda pipeline: cpu_offload(pipeline.transformer, torch.device("cpu")), "accelerate or diffusers offloads"),
    ],
)
def test_a_weight_whose_change_would_be_lost_is_refused_by_name(trainer, change, cause):
    name, pipeline = "transformer_blocks.0.attn.to_q.weight", tiny.make("sd35")
    change(pipeline)
    with rollout.Engine(pipeline, device="cpu") as engine, pytest.raises(UpdateError, match=f"{name}: .*{cause}"):
        engine.update_weights(pack_weights(moved(trainer.transformer, 0, name), version=0))


def test_a_replaced_component_is_refused(trainer):
    pipeline = tiny.make("sd35")
    with rollout.Engine(pipeline, device="cpu") as engine:
        pipeline.vae = copy.deepcopy(pipeline.vae)
        with pytest.raises(lora.AdapterError, match="vae has been replaced"):
            engine.update_weights(pack_weights(moved(trainer.vae, 0), version=0, component="vae"))
