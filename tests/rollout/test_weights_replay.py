"""A trainer of weights that are not LoRA: its rollouts, its exact replay, and what it is told when that fails."""

import copy
import json
import re
import types

import pytest
import torch
from safetensors.torch import load_file

import lora
import rollout
import weightsync
from rollout import Rollout
from tests.support import engines, tiny
from tests.support.adapters import trainer_for
from tests.support.trainers import denoisers, distance, gradients, trained
from weightsync.weights import marks

pytestmark = pytest.mark.filterwarnings("error::rollout.ReplayMismatch")


def whole(name="sd35", dtype=torch.float32):
    trainer = denoisers(name, dtype)
    for model in vars(trainer).values():
        model.requires_grad_(True)
    return trainer


def norms_beside_lora():
    trainer_for(trainer := denoisers("sd35"))
    for name, weight in trainer.transformer.named_parameters():
        if ".norm_" in name or "proj_out" in name:
            weight.requires_grad_(True)
    return trainer


def push(engine, trainer, version):
    engine.update_weights(weightsync.pack_weights(trainer, version=version))
    if hasattr(trainer.transformer, "peft_config"):
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=version))


def sample(engine, name="sd35"):
    return engine.generate(engines.request(name, steps=3, window=(0, 2), decode=False))


def pushed(trainer, name="sd35", **options):
    with engines.engine(name, **options) as engine:
        push(engine, trainer, 7)
        return sample(engine, name)


def unseen_fault(model):
    model.proj_out.register_forward_hook(lambda *call: call[2] + 0.1)


@pytest.mark.parametrize(
    ("name", "make", "options"),
    [
        ("sd35", whole, {}),
        ("sd35", whole, {"autocast": "bfloat16", "dtype": {"default": "bfloat16", "transformer": "float32"}}),
        ("sd35", lambda: whole(dtype=torch.bfloat16), {"dtype": "bfloat16", "batch_invariant": True}),
        ("sd35", norms_beside_lora, {}),
        ("wan22", lambda: whole("wan22"), {}),
    ],
    ids=["float32", "masters under autocast", "bf16", "norms beside a LoRA", "two denoisers"],
)
def test_replay_is_exact_after_each_step_and_push(name, make, options):
    trainer, bases = make(), set()
    optimiser = torch.optim.Adam(trained(trainer), lr=1e-2, fused=True)
    with engines.engine(name, **options) as engine:
        for version in range(3):
            push(engine, trainer, version)
            batch = sample(engine, name)
            bases.add(batch.base)
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in options):
                log_probs = rollout.replay(trainer, batch)
            assert torch.equal(log_probs, batch.log_probs)
            log_probs.sum().backward()
            assert all(any(one.grad is not None for one in model.parameters()) for model in vars(trainer).values())
            optimiser.step()
            optimiser.zero_grad()
            assert not torch.equal(rollout.replay(trainer, batch), batch.log_probs)
    assert len(bases) == 3


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_trained_layer_with_a_strided_input_rounds_as_the_engines_frozen_one(checkpointing, invariant):
    with engines.engine("sana", batch_invariant=invariant) as engine:
        batch = sample(engine, "sana")
    trainer = whole("sana")
    if checkpointing:
        trainer.transformer.enable_gradient_checkpointing()
    with torch.no_grad():
        assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)
    log_probs = rollout.replay(trainer, batch)
    assert torch.equal(log_probs, batch.log_probs)
    found = gradients(trainer, log_probs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollout.trainer.scoring.trained_layers", lambda models: [])
        assert distance(found, gradients(trainer, rollout.replay(trainer, batch))) < 1e-4


def test_a_layer_whose_weight_is_there_only_for_its_call_is_not_run_again():
    with engines.engine("sana", batch_invariant=False) as engine:
        batch = engine.generate(engines.request("sana", steps=2, adapter=None))
    model = whole("sana").transformer
    model.enable_layerwise_casting(torch.float16, torch.float32, skip_modules_pattern=())
    with torch.no_grad():
        torch.testing.assert_close(rollout.replay(model, batch), batch.log_probs, atol=1e-2, rtol=0)


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_float32_masters_against_a_bf16_engine_raise_and_say_what_to_do(autocast):
    trainer = whole()
    batch = pushed(trainer, dtype="bfloat16", autocast=autocast)
    advice = "float32 on the trainer and bfloat16 on the engine.* denoiser in float32, and autocast='bfloat16'"
    with pytest.raises(rollout.ReplayMismatch, match=rf"(?s)\(weights version 7\).*{advice}") as caught:
        rollout.replay(trainer, batch)
    assert "never reach" not in str(caught.value)
    (cause,) = rollout.diagnose(trainer, batch).causes
    assert re.search(advice, cause)


def norms_beside_a_frozen_lora():
    trainer = norms_beside_lora()
    for name, weight in trainer.transformer.named_parameters():
        if "lora_" in name:
            weight.requires_grad_(False)
    return trainer


def test_a_step_that_moves_the_weights_and_not_the_adapter_is_a_later_epoch():
    trainer = norms_beside_lora()
    with engines.engine("sd35") as engine:
        push(engine, trainer, 0)
        batch = sample(engine)
    rollout.replay(trainer, batch, samples=[0, 1, 2])
    for name, weight in trainer.transformer.named_parameters():
        if weight.requires_grad and "lora_" not in name:
            weight.data += 0.01
    assert not torch.equal(rollout.replay(trainer, batch, samples=[3]), batch.log_probs[3:])


def test_a_trainer_that_pushes_its_adapter_again_but_not_its_weights_is_told():
    trainer = norms_beside_lora()
    with engines.engine("sd35") as engine:
        push(engine, trainer, 0)
        earlier = sample(engine)
        for weight in trained(trainer):
            weight.data += 0.01
        rollout.replay(trainer, earlier)  # off-policy
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=1))
        with pytest.raises(rollout.ReplayMismatch, match=r"(?s)adapter that made .*changed since weights version 0"):
            rollout.replay(trainer, sample(engine))


@pytest.mark.parametrize("make", [whole, norms_beside_a_frozen_lora])
def test_off_policy_replays_neither_raise_nor_use_up_the_check(make):
    trainer = make()
    batch, model = pushed(trainer), trainer.transformer
    unseen_fault(model)
    before = model.proj_out.weight.detach().clone()
    model.proj_out.weight.data[-1, -1] += 1
    rollout.replay(model, batch)
    (cause,) = rollout.diagnose(model, batch).causes
    assert re.search(r"changed since weights version 7.*: transformer\.proj_out\.weight\. ", cause)
    model.proj_out.weight.data = before
    rollout.replay(denoisers("sd35"), batch)  # a frozen reference
    for other in (copy.deepcopy(model), model):  # as on a rank that never pushes, and on the one that does
        with pytest.raises(rollout.ReplayMismatch, match="weights version 7"):
            rollout.replay(other, batch)


def test_a_buffer_that_has_changed_since_its_push_is_named():
    batch = pushed(trainer := whole())
    trainer.transformer.pos_embed.pos_embed.neg_()
    with pytest.raises(
        rollout.ReplayMismatch, match=r"changed since weights version 7.*: transformer\.pos_embed\.pos_"
    ):
        rollout.replay(trainer, batch)


def test_an_unpushed_adapter_is_an_error_and_a_moved_one_is_off_policy_whatever_the_weights():
    trainer = norms_beside_lora()
    with engines.engine("sd35") as engine:
        engine.update_weights(weightsync.pack_weights(trainer, version=0))
        with pytest.raises(rollout.ReplayMismatch, match="an adapter that was not served"):
            rollout.replay(trainer, sample(engine))
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=0))
        batch = sample(engine)
    next(one for name, one in trainer.transformer.named_parameters() if "lora_B" in name).data += 1
    assert not torch.equal(rollout.replay(trainer, batch), batch.log_probs)


def test_after_an_optimiser_step_the_check_reads_only_the_smallest_weight(monkeypatch):
    trainer, read = whole(), []
    batch = pushed(trainer)
    for weight in trained(trainer):
        weight.data += 0.01
    monkeypatch.setattr(marks, "digest_of", lambda tensor: read.append(tensor.numel()))
    rollout.replay(trainer, batch)
    assert read == [min(weight.numel() for weight in trained(trainer))]


def test_a_denoiser_that_was_left_out_of_the_push_is_named(tmp_path):
    trainer = whole("wan22")
    for model in vars(trainer).values():
        model.proj_out.bias.data += 0.1
    pushed(types.SimpleNamespace(transformer=trainer.transformer), "wan22").save(tmp_path / "batch")
    batch = Rollout.load(tmp_path / "batch")
    with pytest.raises(rollout.ReplayMismatch, match=r"unless they are pushed: transformer_2\..*update_weights"):
        rollout.replay(trainer, batch)
    (cause,) = rollout.diagnose(trainer, batch).causes
    assert "unless they are pushed: transformer_2.proj_out.bias. " in cause


@pytest.fixture(scope="module")
def history():
    """Rollouts of one adapter: before any push, after two, and after one that changed only an encoder."""
    pipeline, batches = tiny.make("sd3"), []
    with engines.engine("sd3", version=0) as engine:
        batches.append(sample(engine, "sd3"))
        for version, component in enumerate(["transformer", "transformer", "text_encoder"]):
            name, weight = list(getattr(pipeline, component).named_parameters())[-1]
            engine.update_weights(
                weightsync.pack_weights({name: weight.add_(0.1)}, version=version, component=component)
            )
            batches.append(sample(engine, "sd3"))
    trainer_for(pipeline)
    return pipeline, batches


def test_weights_versions_join_only_when_mixed_and_come_apart_again(history, tmp_path):
    _, batches = history
    assert batches[2].base == batches[3].base != batches[1].base
    for two in (batches[:2], batches[1:3], batches[2:]):
        with pytest.raises(ValueError, match=r"one weights version.*mixed=True"):
            Rollout.concat(two)
    Rollout.concat(batches, mixed=True).save(tmp_path / "mixed")
    joined = Rollout.load(tmp_path / "mixed")
    assert (joined.base, joined.weights_version, joined.version) == (None, None, 0)
    assert joined.adapters == (("policy", 0, engines.adapter("sd3").digest, 1.0),)
    assert repr(joined).endswith("version 0, mixed weights versions)")
    for version, batch in zip([None, 0, 1, 2], batches, strict=True):
        part = joined[[one.weights_version == version for one in joined]]
        assert (len(part), part.base, part.weights_version) == (4, batch.base, version)
    assert repr(part).endswith("version 0, weights version 2)")
    rows = json.loads(load_file(tmp_path / "mixed")["description"].numpy().tobytes())["policies"]
    assert [row.get("weights_version", "absent") for row in rows] == ["absent", 0, 1, 2]


def test_of_mixed_weights_versions_those_with_the_newest_denoiser_are_compared(history):
    pipeline, batches = history
    assert rollout.diagnose(pipeline, Rollout.concat(batches, mixed=True)) == rollout.Diagnosis(0.0, [], skipped=8)


@pytest.mark.parametrize(("version", "edited"), [(0, False), (5, True)], ids=["same version", "other model"])
def test_bases_may_differ_only_as_their_weights_versions_do(history, version, edited):
    pipeline = tiny.make("sd3")
    if edited:
        pipeline.transformer.proj_out.weight += 1
    with rollout.Engine(pipeline, device="cpu") as engine:
        engine.update_weights(
            weightsync.pack_weights({"proj_out.bias": pipeline.transformer.proj_out.bias}, version=version)
        )
        other = sample(engine, "sd3")
    with pytest.raises(ValueError, match="one base model"):
        Rollout.concat([history[1][1], other], mixed=True)
