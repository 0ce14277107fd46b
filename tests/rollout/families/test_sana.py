"""What is particular to Sana. The reference is the stock pipeline."""

import diffusers
import pytest
import torch

import rollout
from tests.support import engines, tiny
from tests.support.engines import PROMPTS, arguments, request, same
from tests.support.trainers import gradients, pair

NO_TEXT = dict.fromkeys(("negative_prompt", "max_sequence_length", "complex_human_instruction"))


def ask(inputs=None, **options):
    return request("sana", inputs=inputs, **{"group_size": 1, "steps": 2} | options)


def embedded(tokens=12, side=""):
    return {f"{side}prompt_embeds": torch.ones(1, tokens, 16), f"{side}prompt_attention_mask": torch.ones(1, tokens)}


def test_dpm2_is_the_published_scheduler():
    engine, stock = engines.engine("sana"), tiny.make("sana")
    batch, first_order = (engine.generate(ask(steps=5, eta=0, sampler=sampler)) for sampler in ("dpm2", "flow"))
    call = {"num_inference_steps": 5, "latents": batch.latents[:, 0], "output_type": "latent"}
    expected = stock(PROMPTS, **call, **arguments("sana")).images
    torch.testing.assert_close(batch.final_latents, expected, rtol=1e-4, atol=1e-4)
    assert (first_order.final_latents - expected).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("made", "inputs"),
    [
        ({}, NO_TEXT),
        ({}, {"complex_human_instruction": [], "negative_prompt": ["dull", "grey"]}),
        ({"timestep_scale": 0.001, "qk_norm": "rms_norm_across_heads", "interpolation_scale": 1}, {}),
        ({"out_channels": 8}, {}),
    ],
)
def test_variants_and_further_inputs(made, inputs):
    rollout.check_family(tiny.make("sana", **made), ask(inputs))


def test_none_turns_the_instruction_off_as_in_the_stock_pipeline():
    engine = engines.engine("sana")
    none, empty = (engine.generate(ask({"complex_human_instruction": off})) for off in (None, []))
    assert engines.same(none, empty)


@pytest.mark.parametrize("inputs", [{"sigmas": [0.9, 0.2]}, {"timesteps": [900, 200]}])
def test_sigmas_or_timesteps_with_a_scheduler_that_takes_them(inputs):
    pipeline = tiny.make("sana")
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    rollout.check_family(pipeline, ask(inputs))


def test_by_default_it_samples_at_a_bin_and_resizes():
    stock, inputs = tiny.make("sana"), {"use_resolution_binning": None, "height": 50, "width": 90}
    batch = engines.engine("sana").generate(ask(inputs, prompts=["a cat"], sampler="dpm2"))
    assert (batch.latents.shape[-2:], batch.media.shape) == ((12, 21), (1, 50, 90, 3))
    given = arguments("sana") | inputs | {"use_resolution_binning": True}
    expected = stock("a cat", num_inference_steps=2, latents=batch.latents[:, 0], output_type="np", **given).images
    assert (batch.media - (torch.from_numpy(expected) * 255).round()).abs().max() <= 1


def test_clean_caption_reaches_both_sides():
    pipeline, cleaned = tiny.make("sana"), []
    engine = rollout.Engine(pipeline, device="cpu")
    pipeline._text_preprocessing = lambda texts, clean_caption: cleaned.append((*texts, clean_caption)) or texts
    engine.generate(ask({"clean_caption": True}, prompts=["a cat"]))
    assert cleaned == [("a cat", True), ("blurry", True)]


def test_precomputed_embeddings_need_no_text_encoder():
    whole, pipeline = engines.engine("sana").generate(ask()), tiny.make("sana")
    text = {name: arguments("sana")[name] for name in NO_TEXT}
    given = dict(zip(embedded() | embedded(side="negative_"), pipeline.encode_prompt(PROMPTS, **text), strict=True))
    pipeline.register_modules(text_encoder=None)
    engine = rollout.Engine(pipeline, device="cpu")
    torch.testing.assert_close(engine.generate(ask(given | NO_TEXT, prompts=None)).latents, whole.latents)
    with pytest.raises(ValueError, match="no text encoder"):
        engine.generate(ask())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"height": 48}, "height must be a multiple of 32"),
        ({"use_resolution_binning": "no"}, "must be True or False"),
        ({"use_resolution_binning": True, "height": 48, "width": 104}, "cannot resize the bin"),
        ({"sigmas": [0.9, 0.2]}, "DPMSolverMultistepScheduler does not take sigmas"),
        ({"timesteps": [200, 900]}, "timesteps must be 2 falling numbers"),
        ({"timesteps": [900, 200]}, "timesteps"),
        ({"max_sequence_length": 0}, "at least 1"),
        ({"complex_human_instruction": "Draw"}, "must be a list of strings"),
        (NO_TEXT | embedded() | {"prompt_attention_mask": None}, "needs prompt_attention_mask"),
        (NO_TEXT | embedded(), "same number of tokens"),
        (NO_TEXT | embedded() | embedded(5, "negative_"), "same number of tokens"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(inputs, message):
    pipeline = tiny.make("sana")
    for model in (pipeline.text_encoder, pipeline.transformer):
        model.register_forward_pre_hook(lambda *_: pytest.fail("a model ran"))
    with pytest.raises(ValueError, match=message):
        rollout.Engine(pipeline, device="cpu").generate(ask(inputs, prompts=None if "prompt_embeds" in inputs else "a"))


def test_a_model_without_bins_says_so():
    with pytest.raises(ValueError, match="has no bins"):
        rollout.Engine(tiny.make("sana", sample_size=8), device="cpu").generate(ask({"use_resolution_binning": None}))


@pytest.mark.parametrize("offload", ["none", "model", "layerwise"])
def test_on_the_device_through_sleep_and_a_file(device, offload, tmp_path):
    engine, trainer = pair("sana", device=device, offload=offload, targets="all-linear", prompt_cache_bytes=0)
    batch = engine.generate(ask())
    engine.sleep()
    engine.wake()
    assert same(engine.generate(ask()), batch)
    batch.save(tmp_path / "rollout")
    log_probs = rollout.replay(trainer, rollout.Rollout.load(tmp_path / "rollout"))
    assert torch.equal(log_probs.cpu(), batch.log_probs)
    assert gradients(trainer, log_probs).any()
