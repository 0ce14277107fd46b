"""A trainer never learns in silence from samples that were made without what it trains."""

import re

import peft
import pytest
import torch

import lora
import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.adapters import ATTENTION, randomise, trainer_for
from tests.support.engines import request

pytestmark = pytest.mark.filterwarnings("error::rollout.ReplayMismatch")
ASK = request("ddpm", steps=3)
INEXACT = {"fused_lora": True}


@pytest.mark.parametrize("options", [{}, INEXACT], ids=["exact", "inexact"])
@pytest.mark.parametrize(("name", "said"), [("default", r"\['default'\] had been pushed"), (None, "no adapter had")])
def test_the_base_model_served_by_mistake_is_an_error_that_names_what_was_pushed(name, said, options):
    engine, adapter = engines.engine("ddpm", **options), trainer_for(trainer := tiny.make("ddpm"))
    if name:
        engine.update_lora(weightsync.pack(adapter, version=0, name=name))
    for more in ({}, {"rebatch": True}):
        with pytest.raises(rollout.ReplayMismatch, match=f"no 'policy' .{said}"):
            rollout.replay(trainer, engine.generate(ASK), **more)
    for deliberate in ({"adapter": None}, {"lora_scale": 0}):
        rollout.replay(trainer, engine.generate(request("ddpm", steps=3, **deliberate)))
    with trainer.unet.disable_adapter():
        rollout.replay(trainer, engine.generate(ASK))


def test_it_is_so_for_a_saved_rollout_and_for_a_stack(tmp_path):
    engine = engines.engine("ddpm")
    trainer_for(trainer := tiny.make("ddpm"))
    engine.generate(ASK).save(tmp_path / "batch")
    with pytest.raises(rollout.ReplayMismatch, match="no 'policy'"):
        rollout.replay(trainer, rollout.Rollout.load(tmp_path / "batch"))
    engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=0, name="style"))
    trainer.unet.add_adapter("own", peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    trainer.unet.base_model.set_adapter(["default", "own"])
    with pytest.raises(rollout.ReplayMismatch, match=r"\['style'\] had been pushed"):
        rollout.replay(trainer, engine.generate(request("ddpm", steps=3, adapter={"style": 1, "policy": 1})))


@pytest.mark.parametrize(("trains", "options"), [("adapter", {}), ("adapter", INEXACT), ("weights", {})])
def test_an_untrained_model_may_learn_from_the_base_for_epochs_but_not_for_another_iteration(trains, options):
    engine, model = engines.engine("ddpm", **options), tiny.make("ddpm").unet.requires_grad_(trains == "weights")
    if trains == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=ATTENTION))
    optimiser = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    for batch in 2 * [engine.generate(request("ddpm", steps=3, seed=seed)) for seed in (0, 1)]:
        rollout.replay(model, batch).sum().backward()
        optimiser.step()
    with pytest.raises(rollout.ReplayMismatch, match="Push what you train"):
        rollout.replay(model, engine.generate(ASK))


def test_a_guessed_scale_is_an_error_even_where_replay_is_not_exact():
    engine = engines.engine("ddpm", **INEXACT)
    trainer_for(trainer := tiny.make("ddpm"))
    bare = lora.Adapter.from_state_dict(peft.get_peft_model_state_dict(trainer.unet))
    engine.update_lora(weightsync.pack(bare, version=0))
    with pytest.raises(rollout.ReplayMismatch, match="a guessed scale"):
        rollout.replay(trainer, engine.generate(ASK))


def pushed_state(engine, model, version, leaving="nothing", dtype=torch.float32, **config):
    state = {key: one.to(dtype) for key, one in peft.get_peft_model_state_dict(model).items() if leaving not in key}
    adapter = lora.Adapter.from_state_dict(state, model.peft_config["default"].to_dict() | config)
    engine.update_lora(weightsync.pack(adapter, version=version))
    return engine.generate(ASK)


@pytest.mark.parametrize("options", [{}, INEXACT], ids=["exact", "inexact"])
def test_a_state_dict_that_is_partial_or_has_another_config_is_an_error(options):
    engine = engines.engine("ddpm", **options)
    trainer_for(trainer := tiny.make("ddpm"))
    faults = [
        ({"leaving": "to_v"}, "a partial adapter: .*to_v"),
        ({"lora_alpha": 12}, "another scale: .* at 3, and the trainer at 1.5"),
        ({"alpha_pattern": {"to_k": 2}}, "another scale: .*to_k at 0.5"),
        *([] if options else [({"dtype": torch.bfloat16}, "another dtype")]),
    ]
    for version, (fault, said) in enumerate(faults):
        batch = pushed_state(engine, trainer.unet, version, **fault)
        with pytest.raises(rollout.ReplayMismatch, match=said):
            rollout.replay(trainer, batch)
        assert any(re.search(said, cause) for cause in rollout.diagnose(trainer, batch).causes)
    whole = pushed_state(engine, trainer.unet, len(faults))
    rollout.replay(trainer, whole)
    randomise(trainer.unet, seed=1)  # now they are only another policy's samples
    for stale in (batch, whole):
        rollout.replay(trainer, stale, samples=[0])


def test_a_16_bit_state_dict_that_lost_nothing_is_not_blamed_for_a_gap():
    engine = engines.engine("ddpm")
    trainer_for(trainer := tiny.make("ddpm"))
    for name, weight in trainer.unet.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.bfloat16().float()
    batch = pushed_state(engine, trainer.unet, 0, dtype=torch.bfloat16)
    trainer.unet.conv_out.bias.data += 1
    assert not [cause for cause in rollout.diagnose(trainer, batch).causes if "another dtype" in cause]


@pytest.mark.parametrize("holder", [dict, torch.nn.ModuleDict])
def test_two_experts_may_be_held_in_a_mapping(holder):
    engine, pipeline = engines.engine("wan22"), tiny.make("wan22")
    wanted = trainer_for(pipeline)
    trainer = holder({name: getattr(pipeline, name) for name in ("transformer", "transformer_2")})
    adapter = lora.Adapter.from_peft(trainer)
    assert adapter.digest == wanted.digest
    engine.update_lora(weightsync.pack(adapter, version=0))
    batch = engine.generate(request("wan22"))
    assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)
    assert rollout.diagnose(trainer, batch).gap == 0
    for sigma in (0.1, 0.99):
        predictions = [rollout.predict(one, batch, batch.final_latents, sigma) for one in (trainer, pipeline)]
        assert torch.equal(*predictions)


@pytest.mark.parametrize("adapted", ["before", "after"])
def test_the_trainers_own_pipeline_is_refused_its_adapter_a_second_time(adapted):
    pipeline, config = tiny.make("sd35"), peft.LoraConfig(target_modules=ATTENTION, init_lora_weights=False)
    if adapted == "before":
        pipeline.transformer.add_adapter(config)
    with rollout.Engine(pipeline, device="cpu") as engine:
        if adapted == "after":
            pipeline.transformer.add_adapter(config)
        with pytest.raises(lora.AdapterError, match=r"own pipeline.*count twice"):
            engine.update_lora(weightsync.pack(lora.Adapter.from_peft(pipeline.transformer), version=0))
        assert engine.status()["adapters"] == {}
