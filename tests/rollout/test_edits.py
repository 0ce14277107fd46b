"""What a pipeline's owner does to it behind the engine shows in the samples and in their labels alike."""

import copy
import json

import diffusers
import peft
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

import lora
import rollout
import weightsync
from rollout.backends.diffusers.edits import EditWatcher
from rollout.backends.start import start_executor
from rollout.config import EngineConfig
from rollout.result import base_weights
from tests.support import devices, engines, tiny
from tests.support.engines import same
from tests.support.watched import Watched

ASK = engines.request("sd", False, prompts=["a cat"], group_size=1, steps=2)


def through_data(module):
    for weight in module.parameters():
        weight.data.mul_(1.05)


def in_one_element(module):
    weight = next(one for one in module.parameters() if one.dim() > 1 and one.numel() > 99 and one.shape[0] < 99)
    weight.view(-1)[1] += 1


def with_new_tensors(module):
    module.load_state_dict({name: value * 1.05 for name, value in module.state_dict().items()}, assign=True)


def fresh(pipeline):
    return rollout.Engine(copy.deepcopy(pipeline), device="cpu").generate(ASK)


def with_lora(pipeline, component, seed):
    torch.manual_seed(seed)
    targets = ["to_v"] if component == "unet" else ["v_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    getattr(pipeline, component).add_adapter(config, "style")
    return pipeline


@pytest.mark.parametrize("component", ["unet", "text_encoder", "vae"])
@pytest.mark.parametrize("edit", [through_data, in_one_element, with_new_tensors])
def test_new_values_are_served_and_told_apart(component, edit):
    engine = rollout.Engine(pipeline := tiny.make("sd"), device="cpu")
    before = engine.generate(ASK)
    edit(getattr(pipeline, component))
    after, wanted = engine.generate(ASK), fresh(pipeline)
    assert same(after, wanted)
    assert after.base == wanted.base
    with pytest.raises(ValueError, match="one base model" if component == "unet" else "one set of encoders"):
        rollout.Rollout.concat([before, after], mixed=True)
    assert len(rollout.Rollout.concat([after, engine.generate(ASK)])) == 2


def test_a_new_embedding_for_one_token_is_served_and_told_apart():
    engine = rollout.Engine(pipeline := tiny.make("sd"), device="cpu")
    before = engine.generate(ASK)
    token = pipeline.tokenizer("a cat").input_ids[1]
    pipeline.text_encoder.get_input_embeddings().weight.data[token] *= -1  # as textual inversion writes it
    after = engine.generate(ASK)
    assert same(after, fresh(pipeline))
    with pytest.raises(ValueError, match="one set of encoders"):
        rollout.Rollout.concat([before, after], mixed=True)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("shape", [(37,), (1, 12), (12, 1), (12, 12), (30, 8), (8, 30), (2, 8, 12), (6, 4, 3, 3)])
def test_a_write_through_data_to_any_one_row_or_column_is_seen(shape, layout):
    model = torch.nn.Module()
    values = (
        torch.zeros(shape) if layout == "contiguous" else torch.zeros(shape[::-1]).permute(*range(len(shape))[::-1])
    )
    model.weight = torch.nn.Parameter(values)
    watcher = EditWatcher(model)
    for axis, size in enumerate(shape):
        for index in range(size):
            assert watcher.look() is None
            model.weight.data.select(axis, index).add_(1)
            assert watcher.look() == {""}, (axis, index)
            watcher.forget()


@pytest.mark.parametrize("shape", [(2048, 1024), (4, 512, 1024)])
def test_a_look_downloads_a_thousandth_of_a_large_matrix_or_a_stack_of_experts(sim, shape):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.zeros(shape).to(sim))
    watcher = EditWatcher(model)
    assert 0 < devices.counted(watcher.look).to_host_bytes < model.weight.nbytes / 1000


class Louder(AttnProcessor2_0):
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return self.gain * super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


def with_value(holder, name, value):
    original = getattr(holder, name)
    setattr(holder, name, value)
    return lambda: setattr(holder, name, original)


def doubled(_, __, output):
    return 2 * output


def attention_of(pipeline):
    return next(module for module in pipeline.unet.modules() if hasattr(module, "processor"))


WEIGHTLESS = {  # each makes an edit, and returns what undoes it
    "hook": lambda pipeline: pipeline.text_encoder.get_input_embeddings().register_forward_hook(doubled).remove,
    "model_max_length": lambda pipeline: with_value(pipeline.tokenizer, "model_max_length", 4),
    "config.scaling_factor": lambda pipeline: with_value(pipeline.vae.config, "scaling_factor", 2.0),
    "padding_mode": lambda pipeline: with_value(pipeline.unet.conv_in, "padding_mode", "circular"),
    "processor.gain": lambda pipeline: with_value(attention_of(pipeline).processor, "gain", 9.0),
    "processor": lambda pipeline: with_value(attention_of(pipeline), "processor", AttnProcessor2_0()),
}


@pytest.mark.parametrize("name", WEIGHTLESS)
def test_a_change_that_is_in_no_weight_is_served_and_told_apart_until_it_is_undone(name):
    pipeline, twin = tiny.make("sd"), tiny.make("sd")
    for one in (pipeline, twin):
        attention_of(one).processor = Louder(3.0)
    engine = rollout.Engine(pipeline, device="cpu")
    before = engine.generate(ASK)
    undo, _ = WEIGHTLESS[name](pipeline), WEIGHTLESS[name](twin)
    after = engine.generate(ASK)
    assert same(after, rollout.Engine(twin, device="cpu").generate(ASK))
    assert not same(after, before)
    with pytest.raises(ValueError, match=f"settings and hooks, but these had .*{name}"):
        rollout.Rollout.concat([before, after], mixed=True)
    undo()
    again = engine.generate(ASK)
    assert same(again, before)
    assert len(rollout.Rollout.concat([before, again])) == 2


def test_what_a_model_sets_on_itself_as_it_runs_changes_no_label():
    pipeline = tiny.make("sd")
    pipeline.unet.calls = 0
    pipeline.unet.register_forward_pre_hook(lambda unet, _: setattr(unet, "calls", unet.calls + 1))
    engine = rollout.Engine(pipeline, device="cpu")
    assert len(rollout.Rollout.concat([engine.generate(ASK), engine.generate(ASK)])) == 2
    assert pipeline.unet.calls == 4


def test_freeu_and_the_choice_of_attention_are_in_the_label():
    engine = rollout.Engine(pipeline := tiny.make("sd"), device="cpu")
    before = engine.generate(ASK)
    pipeline.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4)
    pipeline.unet.set_attn_processor(AttnProcessor())
    after = engine.generate(ASK)
    assert same(after, fresh(pipeline))
    with pytest.raises(ValueError, match=r"FreeU at s1=0\.9 s2=0\.2"):
        rollout.Rollout.concat([before, after], mixed=True)
    assert "the engine had AttnProcessor, FreeU at s1=0.9" in str(rollout.diagnose(tiny.make("sd"), after))
    pipeline.disable_freeu()
    pipeline.unet.set_attn_processor(AttnProcessor2_0())
    assert len(rollout.Rollout.concat([before, engine.generate(ASK)])) == 2


@pytest.mark.parametrize("offload", ["none", "model"])
def test_edits_after_the_first_sleep_are_kept_through_later_ones(device, offload, tmp_path):
    pipeline, twin = tiny.make("ddpm"), tiny.make("ddpm")
    engine, ask = (
        rollout.Engine(pipeline, device=device, offload=offload, sleep_dir=tmp_path),
        engines.request("ddpm", steps=1),
    )
    for step in (lambda: engine.sleep(2), engine.wake, lambda: engine.generate(ask), engine.sleep, engine.wake):
        for one in (pipeline, twin):
            through_data(one.unet)
        step()
    after, wanted = engine.generate(ask), rollout.Engine(twin, device=device).generate(ask)
    assert same(after, wanted)
    assert after.base == wanted.base


@pytest.mark.parametrize("offload", ["model", "layerwise"])
def test_looking_for_writes_adds_no_wait_for_the_device_to_an_offloaded_request(sim, offload, tmp_path):
    tiny.make("ddpm").save_pretrained(tmp_path)

    def downloads(offload):
        with rollout.Engine(tmp_path, device=sim, offload=offload) as engine:
            engine.generate(ask := engines.request("ddpm", steps=2, group_size=1))
            return devices.counted(lambda: engine.generate(ask)).to_host_copies

    assert downloads(offload) == downloads("none")


@pytest.mark.parametrize("then", ["sleep", "push", "offloaded request"])
def test_a_write_that_only_the_sleeper_sees_is_kept_and_labelled(sim, then, tmp_path):
    pipeline, twin, ask = tiny.make("ddpm"), tiny.make("ddpm"), engines.request("ddpm", steps=1)
    offload = "model" if then == "offloaded request" else "none"
    device = "cpu" if then == "push" else sim  # where that moves the weight which was written to
    engine = rollout.Engine(pipeline, device=device, offload=offload, sleep_dir=tmp_path)
    engine.sleep(2)
    engine.wake()
    for one in (pipeline, twin):
        one.unet.conv_out.weight.data.view(-1)[1] += 1
    if then == "sleep":
        engine.sleep(2)
        engine.wake()
    elif then == "push":
        engine.update_weights(weightsync.pack_weights({"conv_out.bias": twin.unet.conv_out.bias}, version=0))
    after, wanted = engine.generate(ask), rollout.Engine(twin, device=device).generate(ask)
    assert same(after, wanted)
    assert after.base == wanted.base


@pytest.mark.parametrize("name", ["text_encoder", "tokenizer"])
def test_a_replaced_encoder_or_tokenizer_is_not_answered_from_the_cache(name):
    engine = rollout.Engine(pipeline := tiny.make("sd"), device="cpu")
    before = engine.generate(ASK)
    other = copy.deepcopy(getattr(pipeline, name))
    through_data(other) if name == "text_encoder" else setattr(other, "padding_side", "left")
    setattr(pipeline, name, other)
    after = engine.generate(ASK)
    assert same(after, fresh(pipeline))
    assert not same(after, before)
    with pytest.raises(ValueError, match="keeps its parent's encoded prompt"):
        engine.generate(before.branch(0, seed=1))


def test_a_replaced_denoiser_is_refused_with_no_adapter_too():
    engine = rollout.Engine(pipeline := tiny.make("sd"), device="cpu")
    pipeline.unet = copy.deepcopy(pipeline.unet)
    with pytest.raises(lora.AdapterError, match="unet has been replaced"):
        engine.generate(ASK)


def test_a_denoiser_that_has_been_cast_is_refused_by_name():
    engine = rollout.Engine(pipeline := tiny.make("sd"), device="cpu")
    pipeline.unet.double()
    with pytest.raises(lora.AdapterError, match="unet has been cast"):
        engine.generate(ASK)
    pipeline.unet.float()
    assert same(engine.generate(ASK), fresh(pipeline))


def test_writing_the_same_values_changes_no_label():
    engine = rollout.Engine(pipeline := tiny.make("sd"), device="cpu")
    before = engine.generate(ASK)
    engine.sleep()
    for module in (pipeline.unet, pipeline.text_encoder):
        module.load_state_dict(copy.deepcopy(module.state_dict()))
    pipeline.tokenizer = copy.deepcopy(pipeline.tokenizer)
    engine.wake()
    assert len(rollout.Rollout.concat([before, engine.generate(ASK), engine.generate(before.branch(0, seed=1))])) == 3


def test_no_checkpoint_names_a_base_that_has_been_edited_since(tmp_path):
    engine = rollout.Engine(pipeline := tiny.make("sd"), device="cpu", checkpoint_dir=tmp_path)
    through_data(pipeline.unet)
    engine.generate(ASK)
    with pytest.raises(weightsync.UpdateError, match="would name the wrong base"):
        engine.update_lora(weightsync.pack(engines.adapter("sd"), version=0))
    assert (engine.status()["adapters"], list(tmp_path.glob("*/*"))) == ({}, [])


def test_a_hotswapped_adapter_has_its_own_label(tmp_path):
    for seed in (1, 2):
        swapped = lora.Adapter.from_peft(with_lora(tiny.make("sd"), "unet", seed), "style")
        swapped.save_diffusers(tmp_path / f"{seed}.safetensors")
    pipeline = tiny.make("sd")
    pipeline.load_lora_weights(tmp_path / "1.safetensors", adapter_name="style")
    engine = rollout.Engine(pipeline, device="cpu")
    before = engine.generate(ASK)
    pipeline.load_lora_weights(tmp_path / "2.safetensors", adapter_name="style", hotswap=True)
    after, wanted = engine.generate(ASK), fresh(pipeline)
    assert same(after, wanted)
    assert before.adapters != after.adapters == wanted.adapters
    assert before.base == after.base


def test_a_branch_is_refused_once_an_encoders_loaded_adapter_has_another_weight():
    engine = rollout.Engine(pipeline := with_lora(tiny.make("sd"), "text_encoder", 1), device="cpu")
    branch = engine.generate(ASK).branch(0, seed=1)
    pipeline.set_adapters("style", 0.5)
    with pytest.raises(ValueError, match="keeps its parent's encoded prompt"):
        engine.generate(branch)
    pipeline.set_adapters("style", 1.0)
    assert len(engine.generate(branch))


def pushed(pipeline, component, factor, version):
    values = {name: weight * factor for name, weight in getattr(pipeline, component).named_parameters()}
    return weightsync.pack_weights(values, version=version, component=component)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_an_edit_of_weights_that_were_just_pushed_is_refused_until_they_are_pushed_again(sim, level, tmp_path):
    engine = rollout.Engine(pipeline := tiny.make("sd"), device=sim, sleep_dir=tmp_path)
    if level:
        engine.sleep(level)
    engine.update_weights(pushed(tiny.make("sd"), "unet", 1.1, 0))
    engine.wake()
    through_data(pipeline.unet)
    with pytest.raises(lora.AdapterError, match="written over since update_weights set it"):
        engine.generate(ASK)
    engine.update_weights(pushed(tiny.make("sd"), "unet", 1.2, 1))
    assert engine.generate(ASK).base == base_weights.describe({"unet": pipeline.unet}, pipeline.unet.device).digest


@pytest.mark.parametrize("offload", ["none", "layerwise"])
def test_the_engines_own_changes_cost_no_pass_over_the_weights(device, offload, monkeypatch, tmp_path):
    engine = rollout.Engine(tiny.make("sd"), device=device, offload=offload, sleep_dir=tmp_path)
    monkeypatch.setattr(base_weights, "describe", lambda *_: pytest.fail("the weights were hashed"))
    for version, level in enumerate((0, 1, 2)):
        if level:
            engine.sleep(level)
        engine.update_lora(weightsync.pack(engines.adapter("sd", version), version=version))
        engine.update_weights(pushed(tiny.make("sd"), ("vae", "unet")[version % 2], 1 + version / 10, version))
        engine.wake()
        assert engine.generate(ASK).weights_version == version


def test_requests_that_wait_together_share_a_look_for_edits(monkeypatch):
    watched, looks, look = Watched(), [], EditWatcher.look
    ask = engines.request("ddpm", steps=1, group_size=1)
    watched.pause_in(1, lambda: watched.engine.submit.generate(ask))
    monkeypatch.setattr(EditWatcher, "look", lambda watcher: looks.append(1) or look(watcher))
    pending = [watched.engine.submit.generate(ask) for _ in range(8)]
    watched.resume()
    assert [len(one.result()) for one in pending] == [1] * 8
    assert len(looks) == 2  # before the first is prepared, and before their batch


def test_two_encoders_under_one_rewound_version_do_not_join(tmp_path):
    engine, made = engines.engine("sd"), []
    for factor in (1.1, 1.2, 1.1):
        engine.update_weights(pushed(tiny.make("sd"), "text_encoder", factor, 1), rewind=True)
        engine.generate(ASK).save(tmp_path / "rollout")
        made.append(rollout.Rollout.load(tmp_path / "rollout"))
    assert len(rollout.Rollout.concat(made[::2])) == 2
    with pytest.raises(ValueError, match="one set of encoders"):
        rollout.Rollout.concat(made[:2], mixed=True)


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("unet/config.json", {"act_fn": "relu"}, "the unet's config"),
        ("text_encoder/config.json", {"layer_norm_eps": 0.1}, "the text_encoder's config"),
        ("scheduler/scheduler_config.json", {"beta_end": 0.01}, "the scheduler's config"),
        ("tokenizer/tokenizer_config.json", {"model_max_length": 5}, "the tokenizer"),
    ],
)
def test_a_replicas_identity_has_its_configs_and_tokenizers_but_not_their_folder(file, change, named, tmp_path):
    for folder in "ab":
        tiny.make("sd").save_pretrained(tmp_path / folder)
    path = tmp_path / "b" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    first, second = (start_executor(EngineConfig(tmp_path / folder, device="cpu")).identity() for folder in "ab")
    assert [name for name in first if first[name] != second[name]] == [named]


def test_a_tokenizer_that_has_been_used_keeps_its_identity(tmp_path):
    tiny.make("sd").save_pretrained(tmp_path)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    before = base_weights.settings_identity(pipeline)
    rollout.Engine(pipeline, device="cpu").generate(ASK)
    assert base_weights.settings_identity(pipeline) == before
