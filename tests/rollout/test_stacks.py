"""Several adapters at once, pushed or loaded into the pipeline, against a PEFT trainer that has the same."""

import dataclasses
import pickle
import re

import accelerate
import diffusers
import peft
import pytest
import torch

import lora
import rollout
import weightsync
from rollout.backends.diffusers.executor import DiffusersExecutor
from rollout.backends.diffusers.loading import load_pipeline
from rollout.backends.executor import IdentityMismatch, check_identity
from rollout.config import EngineConfig
from tests.support import engines, tiny
from tests.support.adapters import ATTENTION, trainer_for
from tests.support.engines import same

pytestmark = pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "ignore:Already found a `peft_config`")
SEEDS = {"turbo": 1, "style": 2, "default": 3, "policy": 4}
STACK = {"turbo": 0.7, "policy": 1.0}


def ask(**fields):
    return engines.request("sd3", guided=False, **{"prompts": ["a cat"], "steps": 2} | fields)


def add(model, name, seed=None, targets=ATTENTION, config=None):
    model.add_adapter(config or peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets), name)
    generator = torch.Generator().manual_seed(seed or SEEDS[name])
    for path, weight in model.named_parameters():
        if name in path.split("."):
            weight.data = (0.2 * torch.randn(weight.shape, generator=generator)).to(weight.dtype)


def holding(scales, dtype=None, **options):
    """A pipeline whose denoiser has these PEFT adapters on."""
    pipeline = load_pipeline(engines.factory("sd3"), dtype)
    for name in scales:
        add(pipeline.transformer, name, **options)
    if scales:
        pipeline.transformer.set_adapters(list(scales), list(scales.values()))
    return pipeline


def push(engine, model, name, version=0, own=None):
    adapter = lora.Adapter.from_peft(model, own or name)
    return engine.update_lora(weightsync.pack(adapter, version=version, name=name))


def serving(loaded=(), dtype=None, **options):
    """An engine with a policy on "turbo" and "style", of which the `loaded` are its pipeline's; and a trainer."""
    trainer = holding(dict.fromkeys(["turbo", "style", "default"], 1.0), dtype).transformer
    engine = rollout.Engine(holding(dict(loaded), dtype), **{"device": "cpu"} | options)
    for name in ("turbo", "style"):
        if name not in dict(loaded):
            push(engine, trainer, name, version=7)
    push(engine, trainer, "policy", own="default")
    return engine, trainer


def assert_exact(trainer, batch):
    assert torch.equal(rollout.replay(trainer, batch).cpu(), batch.log_probs)


def test_a_request_keeps_its_own_copy_of_a_stack_and_its_order_counts():
    given = dict(STACK)
    request = ask(adapter=given)
    given["turbo"] = 0
    assert request.adapter == STACK
    assert request == pickle.loads(pickle.dumps(request)) == dataclasses.replace(request)
    assert request != ask(adapter=dict(reversed(STACK.items())))
    assert hash(request.adapter) == hash(ask(adapter=STACK).adapter)
    with pytest.raises(TypeError):
        request.adapter["turbo"] = 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"adapter": ["turbo", "policy"]}, "a dict of names and their scales"),
        ({"adapter": {None: 1}}, "name must be a string"),
        ({"adapter": {"turbo": "1"}}, "'turbo' must be a finite number"),
        ({"adapter": {"turbo": 1e200}, "lora_scale": 1e200}, "'turbo' must be a finite number"),
    ],
)
def test_bad_stacks(fields, message):
    with pytest.raises(ValueError, match=message):
        ask(**fields)


@pytest.mark.parametrize("loaded", [{}, {"turbo": 0.7}, {"turbo": 0.7, "style": -0.3}], ids=len)
@pytest.mark.parametrize(("dtype", "invariant"), [(torch.float32, False), (torch.bfloat16, True)])
def test_a_stack_is_recorded_and_replays_exactly(loaded, dtype, invariant, tmp_path):
    engine, trainer = serving(loaded, dtype, batch_invariant=invariant)
    turbo, style, policy = (lora.Adapter.from_peft(trainer, name).digest for name in ("turbo", "style", "default"))
    trainer.set_adapters(["turbo", "style", "default"], [0.7, -0.3, 0.5])
    engine.sleep(2, release_lora=True)
    engine.wake()
    engine.generate(ask(adapter={"turbo": 1.4, "style": -0.6, "policy": 1}, lora_scale=0.5)).save(tmp_path / "batch")
    batch = rollout.Rollout.load(tmp_path / "batch")
    assert batch.adapters == (
        ("turbo", None if "turbo" in loaded else 7, turbo, 0.7),
        ("style", None if "style" in loaded else 7, style, -0.3),
        ("policy", 0, policy, 0.5),
    )
    assert (batch.version, batch.digest) == (0, policy)
    assert_exact(trainer, batch[[1]] if invariant else batch)
    assert engine.generate(batch.branch(1, seed=1)).adapters == batch.adapters


@pytest.mark.parametrize("loaded", [{}, {"turbo": 0.7}], ids=len)
def test_a_lower_adapter_replays_exactly_whether_or_not_the_trainer_has_frozen_it(loaded):
    """Some of these layers get strided inputs, for which torch picks a kernel by `requires_grad`."""
    trainer = holding({"turbo": 0.7, "policy": 1.0}, targets="all-linear").transformer
    engine = rollout.Engine(holding(loaded, targets="all-linear"), device="cpu")
    for name in trainer.active_adapters()[len(loaded) :]:
        push(engine, trainer, name)
    batch = engine.generate(ask(adapter="policy" if loaded else {"turbo": 1, "policy": 1}))
    assert_exact(trainer, batch)
    for path, weight in trainer.named_parameters():
        weight.requires_grad_("policy" in path)
    trainer.enable_gradient_checkpointing()
    assert_exact(trainer, batch)
    rollout.replay(trainer, batch).sum().backward()
    assert not any(module._forward_pre_hooks for module in trainer.modules())


@pytest.mark.parametrize("offload", ["none", "model", "layerwise"])
def test_a_stack_on_a_device(sim, offload):
    engine, trainer = serving({"turbo": 0.7}, device=sim, offload=offload, asleep=True)
    trainer.set_adapters(["turbo", "style", "default"], [0.7, 2, 1])
    engine.wake()
    assert_exact(trainer.to(sim), engine.generate(ask(adapter={"style": 2, "policy": 1})))


def test_a_stack_before_its_policy_is_pushed(tmp_path):
    engine, trainer = serving()
    engine.remove_lora("policy")
    engine.generate(ask(adapter=STACK)).save(tmp_path / "early")
    early = rollout.Rollout.load(tmp_path / "early")
    assert same(early, engine.generate(ask(adapter="turbo", lora_scale=0.7)))
    with pytest.raises(rollout.ReplayMismatch, match="no 'policy'"):
        rollout.replay(trainer, early)
    push(engine, trainer, "policy", own="default")
    later = engine.generate(early.branch(1, seed=1))
    assert [one[:2] for one in later.adapters] == [("turbo", 7), ("policy", 0)]
    trainer.set_adapters(["turbo", "default"], [0.7, 1])
    assert rollout.diagnose(trainer, rollout.Rollout.concat([early, later], mixed=True)) == rollout.Diagnosis(0, [], 2)


def test_concat_looks_at_every_entry():
    engine, trainer = serving()
    first = engine.generate(ask(adapter=STACK))
    for other in ({"turbo": 0.5, "policy": 1}, {"style": 0.7, "policy": 1}, "policy"):
        with pytest.raises(ValueError, match="or one stack"):
            rollout.Rollout.concat([first, engine.generate(ask(adapter=other))], mixed=True)
    push(engine, trainer, "turbo", version=8, own="style")
    second = engine.generate(ask(adapter=STACK))
    with pytest.raises(ValueError, match="mixed=True"):
        rollout.Rollout.concat([first, second])
    mixed = rollout.Rollout.concat([first, second], mixed=True)
    with pytest.raises(ValueError, match="mixes versions"):
        _ = mixed.adapters
    assert (mixed.version, mixed[2].adapters) == (0, second.adapters)
    trainer.set_adapters(["style", "default"], [0.7, 1])
    assert rollout.diagnose(trainer, mixed) == rollout.Diagnosis(0, [], 2)
    plain, loaded = (one.generate(ask(adapter=None)) for one in (engine, serving({"turbo": 1})[0]))
    with pytest.raises(ValueError, match=r"turbo.* loaded"):
        rollout.Rollout.concat([plain, loaded], mixed=True)


def test_prompts_are_encoded_again_for_each_stack_on_the_encoders():
    engine, trainer = rollout.Engine(holding({}), device="cpu"), holding({})
    for name in ("turbo", "style"):
        add(trainer.text_encoder, name, targets=["v_proj"])
        push(engine, trainer, name)
    stacks = [{"turbo": 1, "style": 1}, {"turbo": 2, "style": 1}, {"style": 1, "turbo": 1}, {"style": 1}]
    for stack in stacks:
        trainer.set_adapters(list(stack), list(stack.values()))
        batch = engine.generate(ask(adapter=stack))
        assert same(batch, rollout.Engine(trainer, device="cpu").generate(ask()))
    with pytest.raises(ValueError, match="parent's encoded prompt"):
        engine.generate(dataclasses.replace(batch.branch(1, seed=0), adapter=stacks[0]))


def test_a_loaded_adapter_stays_and_may_be_named_only_as_it_is():
    engine, trainer = serving({"turbo": 0.7, "style": 1.0})
    assert same(engine.generate(ask(adapter=STACK)), engine.generate(ask()))
    bare = engine.generate(ask(adapter=None))
    assert ([one[0] for one in bare.adapters], bare.version, bare.digest) == (["turbo", "style"], None, None)
    trainer.set_adapters(["turbo", "style"], [0.7, 1])
    assert_exact(trainer, bare)
    for stack, message in [
        ({"turbo": 1, "policy": 1}, "'turbo' is loaded into the pipeline at scale 0.7"),
        ({"turbo": 0, "policy": 1}, "cannot make that 0"),
        ({"policy": 1, "turbo": 0.7}, "name it first"),
        ({"style": 1, "turbo": 0.7}, r"in the order \['turbo', 'style'\]"),
        ({"trubo": 0, "policy": 1}, "no adapter named 'trubo'.*turbo"),
    ]:
        with pytest.raises(lora.AdapterError, match=message):
            engine.generate(ask(adapter=stack))


@pytest.mark.parametrize("name", ["default", "policy"])
def test_a_push_under_a_loaded_name_goes_on_top(name, caplog):
    engine, trainer = rollout.Engine(holding({name: 1}), device="cpu"), holding({name: 1, "style": 1}).transformer
    assert [one[:2] for one in engine.generate(ask(adapter=name)).adapters] == [(name, None)]
    push(engine, trainer, name, own="style")
    assert "goes on top" in caplog.text
    batch = engine.generate(ask(adapter=name))
    assert [one[:2] for one in batch.adapters] == [(name, None), (name, 0)]
    assert_exact(trainer, batch)


def test_the_label_follows_what_is_done_to_the_pipeline_later():
    def loaded(weight):
        pipeline = holding({"turbo": 1})
        add(pipeline.text_encoder, "turbo", targets=["v_proj"])
        pipeline.set_adapters("turbo", weight)
        return pipeline

    engine = rollout.Engine(pipeline := loaded(1), device="cpu")
    digest = lora.Adapter.from_peft(pipeline, "turbo").digest
    assert engine.generate(ask()).adapters == (("turbo", None, digest, 1),)
    pipeline.set_adapters("turbo", 0.3)
    batch = engine.generate(ask(adapter={"turbo": 0.3}))
    assert batch.adapters == (("turbo", None, digest, 0.3),)
    assert same(batch, rollout.Engine(loaded(0.3), device="cpu").generate(ask()))
    pipeline.set_adapters("turbo", {"transformer": 0.3, "text_encoder": 0.5})  # no one scale would be true
    assert engine.generate(ask()).adapters == (("turbo", None, lora.Adapter.from_peft(pipeline, "turbo").digest, 1),)
    pipeline.disable_lora()
    assert engine.generate(ask()).adapters == ()
    pipeline.enable_lora()
    pipeline.fuse_lora()
    with pytest.raises(lora.AdapterError, match="fused or unfused since"):
        engine.generate(ask())
    assert rollout.Engine(pipeline, device="cpu").generate(ask()).adapters == ()


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_pipeline_from_get_peft_model(offloaded):
    pipeline, trainer = tiny.make("sd3"), tiny.make("sd3")
    digest = trainer_for(pipeline).digest
    trainer_for(trainer)
    if offloaded:  # its factors are then on the meta device, where from_peft cannot read them
        accelerate.cpu_offload(pipeline.transformer, torch.device("cpu"))
    batch = rollout.Engine(pipeline, device="cpu").generate(ask())
    ((name, version, found, scale),) = batch.adapters
    assert (name, version, found == digest, scale) == ("default", None, not offloaded, 1)
    assert_exact(trainer, batch)
    trainer.transformer.proj_out.bias.data += 0.1
    (cause,) = rollout.diagnose(trainer, batch).causes
    assert "other base weights" in cause


def test_a_scale_in_attention_kwargs_is_in_the_label():
    pipeline = diffusers.StableDiffusion3Img2ImgPipeline(**holding({"turbo": 0.5}).components)
    inputs = {"image": tiny.image(0, 8, 16), "strength": 1.0, "joint_attention_kwargs": {"scale": 0.25}}
    assert rollout.Engine(pipeline, device="cpu").generate(ask(inputs=inputs, group_size=1)).adapters[0][3] == 0.125


@pytest.mark.parametrize("config", [peft.LoKrConfig, peft.LoHaConfig])
def test_another_kind_of_loaded_adapter_runs_and_is_told_apart(config):
    pipelines = [
        holding({"turbo": 0.5}, seed=seed, config=config(r=2, alpha=3, target_modules=["to_v"])) for seed in (1, 1, 2)
    ]
    first, again, other = (rollout.Engine(one, device="cpu").generate(ask()) for one in pipelines)
    assert first.adapters == again.adapters != other.adapters
    assert first.adapters[0][3] == 0.5
    assert_exact(pipelines[1], first)


def test_another_loaded_adapter_neither_stands_in_nor_resumes(tmp_path):
    def identity(pipeline):
        return DiffusersExecutor(EngineConfig(model=pipeline, device="cpu")).identity()

    serving({"turbo": 1}, checkpoint_dir=tmp_path)[0].close()
    pinned = identity(holding({"turbo": 1}))
    check_identity(identity(holding({"turbo": 1})), pinned)
    rollout.Engine(holding({"turbo": 1}), device="cpu", dtype="bfloat16", checkpoint_dir=tmp_path).close()
    for other in (holding({}), holding({"turbo": 0.5}), holding({"turbo": 1}, seed=9)):
        with pytest.raises(IdentityMismatch, match="PEFT adapters"):
            check_identity(identity(other), pinned)
        with pytest.raises(weightsync.UpdateError, match="loaded adapter 1"):
            rollout.Engine(other, device="cpu", checkpoint_dir=tmp_path)


def other_values(trainer):
    trainer.transformer_blocks[1].attn.to_v.lora_B["turbo"].weight.data += 0.1
    return {"turbo": 0.7, "default": 1}


@pytest.mark.parametrize("loaded", [{}, {"turbo": 0.7}], ids=len)
@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        ({"default": 1}, "a missing adapter: .* seems to be 'turbo'"),
        ({"turbo": 0.7, "style": 1, "default": 1}, r"an extra active adapter, \['style'\]"),
        ({"default": 1, "turbo": 0.7}, "another order"),
        ({"turbo": 1, "default": 1}, "'turbo' at 0.7, and the trainer has 'turbo' at 1"),
        ({"style": 0.7, "default": 1}, "another lower adapter: the trainer's 'style'"),
        (other_values, "another lower adapter: the trainer's 'turbo'"),
    ],
)
def test_another_stack_is_named_and_is_the_only_cause(loaded, plant, cause):
    engine, trainer = serving(loaded)
    batch = engine.generate(ask(adapter=STACK, group_size=16))  # another order shows only in rounding, and in few
    scales = plant(trainer) if callable(plant) else plant
    trainer.set_adapters(list(scales), list(scales.values()))
    with pytest.raises(rollout.ReplayMismatch, match=cause):
        rollout.replay(trainer, batch)
    (found,) = rollout.diagnose(trainer, batch).causes
    assert re.search(cause, found)


def test_a_stack_that_computes_alike_is_not_blamed():
    """Its text encoder's adapter is not the trainer's business, and its turbo has the digest of other names."""
    pipeline, trainer = holding({}), holding({"turbo": 1, "default": 1}).transformer
    add(pipeline.text_encoder, "style", targets=["v_proj"])
    engine = rollout.Engine(pipeline, device="cpu")
    tensors = {}
    for path, layer in trainer.named_modules():
        if hasattr(layer, "lora_A"):
            name = f"lora_transformer_{path.replace('.', '_')}"
            tensors[f"{name}.lora_down.weight"] = layer.lora_A["turbo"].weight
            tensors[f"{name}.lora_up.weight"] = layer.lora_B["turbo"].weight
            tensors[f"{name}.alpha"] = torch.tensor(5.0)
    engine.update_lora(weightsync.pack(lora.Adapter.from_state_dict(tensors), version=0, name="turbo"))
    push(engine, trainer, "policy", own="default")
    batch = engine.generate(ask(adapter={"turbo": 0.7, "policy": 0.5}))
    trainer.set_adapters(["turbo", "default"], [0.7, 0.5])
    assert rollout.diagnose(trainer, batch).gap == 0
    trainer.proj_out.bias.data += 0.1
    with pytest.raises(rollout.ReplayMismatch) as caught:
        rollout.replay(trainer, batch)
    assert not re.search("missing|lora_scale", str(caught.value))
    (cause,) = rollout.diagnose(trainer, batch).causes
    assert "other base weights" in cause


def test_a_policy_that_has_been_trained_since_is_no_surprise_wherever_it_is_in_the_stack():
    engine, trainer = serving()
    batch = engine.generate(ask(adapter={"policy": 1, "turbo": 1}))
    assert batch.version == 7
    trainer.set_adapters(["default", "turbo"])
    trainer.transformer_blocks[1].attn.to_v.lora_B["default"].weight.data += 0.1
    assert not torch.equal(rollout.replay(trainer, batch), batch.log_probs)


@pytest.mark.parametrize("fused", [False, True])
def test_an_adapter_may_be_unloaded_unless_it_was_fused(fused):
    pipeline = holding({"turbo": 1.0})
    with rollout.Engine(pipeline, device="cpu") as engine:
        if fused:
            pipeline.transformer.fuse_lora()
        pipeline.transformer.unload_lora()
        for _ in range(2):
            if fused:
                with pytest.raises(lora.AdapterError, match="fused or unfused"):
                    engine.generate(ask())
            else:
                assert engine.generate(ask()).adapters == ()


def test_a_replaced_denoiser_is_refused_and_a_wrapped_one_is_not():
    pipeline, trainer = holding({}), holding({"default": 1.0}).transformer
    with rollout.Engine(pipeline, device="cpu") as engine:
        push(engine, trainer, "policy", own="default")
        pipeline.transformer = torch.compile(pipeline.transformer, backend="eager")
        batch = engine.generate(ask())
        assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)
        pipeline.transformer = holding({}).transformer
        with pytest.raises(lora.AdapterError, match="transformer has been replaced"):
            engine.generate(ask())


@pytest.mark.parametrize("offload", ["none", "layerwise"])
def test_a_16_bit_file_with_lokr_and_dense_changes_on_the_device_after_a_sleep(sim, offload):
    dense, generator = holding({}), torch.Generator().manual_seed(0)
    left, right, shift = (torch.randn(size, generator=generator).half() / 4 for size in [(2, 2), (8, 8), (16,)])
    layer = dense.transformer.transformer_blocks[0].attn.to_v
    layer.weight.data += torch.kron(left.float(), right.float())
    layer.bias.data += shift
    tensors = {"lokr_w1": left, "lokr_w2": right, "diff_b": shift}
    file = lora.Adapter.from_state_dict({f"transformer_blocks.0.attn.to_v.{key}": one for key, one in tensors.items()})
    with rollout.Engine(holding({}), device=sim, offload=offload, batch_invariant=True) as engine:
        engine.sleep(release_lora=True)
        engine.update_lora(weightsync.pack(file, version=0))
        engine.wake()
        got, base = engine.generate(ask(group_size=3)), engine.generate(ask(group_size=3, adapter=None))
        assert torch.equal(engine.generate(ask(group_size=3), samples=[1]).latents, got.latents[1:2])
    with rollout.Engine(dense, device="cpu") as engine:
        torch.testing.assert_close(got.latents, engine.generate(ask(group_size=3)).latents, rtol=0, atol=1e-4)
    assert not torch.allclose(got.latents, base.latents, atol=1e-3)
