"""FLUX.2 dev and klein, against their stock pipelines."""

import diffusers
import pytest
import torch

import rollout
from tests.support import engines, tiny
from tests.support.engines import request, same
from tests.support.tiny import image
from tests.support.trainers import pair

DEV, KLEIN = "flux2", "flux2_klein"
SQUARE, WIDE = image(1, 64, 64), image(2, 90, 70)


def ask(name, inputs=None, **options):
    return request(name, inputs=inputs, **{"steps": 2, "group_size": 1} | options)


@pytest.mark.parametrize(
    ("name", "made", "inputs"),
    [
        (DEV, {}, {"image": None, "guidance_scale": 1.5, "sigmas": [0.9, 0.4], "text_encoder_out_layers": [2, -1, 1]}),
        (DEV, {}, {"image": WIDE.convert("RGBA"), "height": None, "width": None}),
        (KLEIN, {}, {"image": [[WIDE], [WIDE, SQUARE]], "width": None, "guidance_scale": None}),
        (KLEIN, {}, {"negative_prompt_embeds": torch.linspace(-2, 2, 2 * 5 * 24).view(2, 5, 24)}),
        (KLEIN, {"is_distilled": True}, {"image": SQUARE, "guidance_scale": 4.0}),
        (DEV, {"guidance_embeds": False}, {"image": None, "guidance_scale": 3.0}),
    ],
)
def test_further_inputs_match_the_stock_pipeline(name, made, inputs):
    rollout.check_family(tiny.make(name, **made), ask(name, inputs))


@pytest.mark.parametrize("name", [DEV, KLEIN])
def test_the_encoders_defaults_are_the_stock_pipelines(name):
    pipeline = tiny.make(name, depth=30)
    expected = pipeline.encode_prompt("a cat")[0][0]
    plain = ask(name, {"text_encoder_out_layers": None, "max_sequence_length": None}, prompts="a cat", guided=False)
    batch = rollout.Engine(pipeline, device="cpu").generate(plain)
    assert torch.equal(batch.conditioning[0]["prompt_embeds"], expected)


def test_an_image_of_over_a_megapixel_is_shrunk_as_the_stock_pipeline_does():
    pipeline, large, seen = tiny.make(DEV), image(3, 1800, 700), []

    def keep_a_corner(_, inputs):
        seen.append(inputs[0])
        return inputs[0][..., :64, :64]

    pipeline.vae.encoder.register_forward_pre_hook(keep_a_corner)
    pipeline(**engines.arguments(DEV) | {"image": large}, prompt="a", num_inference_steps=1, output_type="latent")
    rollout.Engine(pipeline, device="cpu").generate(ask(DEV, {"image": large}))
    stock, ours = seen
    assert torch.equal(ours, stock)
    unsized = ask(DEV, {"image": large, "height": None, "width": None})
    settings = rollout.families.family_for(pipeline).settings(pipeline, unsized)
    assert (settings["height"], settings["width"]) == stock.shape[2:] == (624, 1632)


def test_a_scheduler_with_flow_sigmas_chooses_its_own():
    pipeline = tiny.make(KLEIN)
    pipeline.scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipeline(**engines.arguments(KLEIN), prompt="a", num_inference_steps=2, output_type="latent")
    expected = pipeline.scheduler.sigmas
    engine = rollout.Engine(pipeline, device="cpu")
    assert torch.equal(engine.generate(ask(KLEIN)).sigmas[0], expected)
    assert torch.equal(engine.generate(ask(KLEIN, {"sigmas": [0.9, 0.4]})).sigmas[0], expected)


def test_each_prompt_has_its_own_images_and_a_saved_batch_replays(tmp_path):
    engine, trainer = pair(KLEIN, batch_invariant=True)
    prompts = ["a", "b", "c"]
    images = [[SQUARE, WIDE], [image(3, 64, 64), WIDE], [WIDE, SQUARE]]
    batch = engine.generate(ask(KLEIN, {"image": images}, prompts=prompts))
    assert [len(part) for part in batch.batches()] == [2, 1]  # the last has as many tokens, in other places
    for group, own in enumerate(images):
        alone = engine.generate(ask(KLEIN, {"image": own}, prompts=prompts))
        assert [same(batch[row], alone[row]) for row in range(3)] == [row == group for row in range(3)]
    batch.save(tmp_path / "rollout")
    replayed = [rollout.replay(trainer, part) for part in rollout.Rollout.load(tmp_path / "rollout").batches()]
    assert torch.equal(torch.cat(replayed), batch.log_probs)


@pytest.mark.parametrize("name", [DEV, KLEIN])
def test_precomputed_embeddings_need_no_text_encoder(name):
    whole = engines.engine(name).generate(ask(name))
    names = [key for key in whole.conditioning[0] if "embeds" in key]
    embeddings = {key: torch.stack([one[key] for one in whole.conditioning]) for key in names}
    pipeline = tiny.make(name)
    pipeline.register_modules(text_encoder=None)
    engine = rollout.Engine(pipeline, device="cpu")
    unused = {"text_encoder_out_layers": None, "max_sequence_length": None}
    assert same(engine.generate(ask(name, embeddings | unused, prompts=None)), whole)
    assert same(engine.generate(ask(name, embeddings)), whole)
    with pytest.raises(ValueError, match="no text encoder"):
        engine.generate(ask(name))


@pytest.mark.parametrize(
    ("name", "offload"),
    [
        (DEV, "layerwise"),
        pytest.param(DEV, "model", marks=pytest.mark.soak),
        pytest.param(KLEIN, "layerwise", marks=pytest.mark.soak),
    ],
)
def test_on_a_device_with_offload_and_after_sleep(sim, name, offload, tmp_path):
    given = ask(name, prompts="a cat")
    engine, trainer = pair(name, device=sim, offload=offload, sleep_dir=tmp_path, prompt_cache_bytes=0)
    with engine:
        batch = engine.generate(given)
        engine.sleep(2)
        engine.wake()
        assert same(engine.generate(given), batch)
    assert torch.equal(rollout.replay(trainer, batch).cpu(), batch.log_probs)
    assert (batch.media.int() - engines.engine(name, 0).generate(given).media).abs().max() <= 1


@pytest.mark.parametrize(
    ("name", "made", "inputs", "message"),
    [
        (DEV, {}, {"negative_prompt": "blurry"}, "no classifier-free guidance"),
        (DEV, {}, {"caption_upsample_temperature": 0.15}, "caption_upsample_temperature is not supported"),
        (DEV, {}, {"height": 8}, "height must be a multiple of 16"),
        (DEV, {}, {"image": [SQUARE, image(0, 32, 64)]}, "too small"),
        (DEV, {}, {"image": [[SQUARE]] * 3}, "3 entries for 2 prompts"),
        (DEV, {}, {"image": [[SQUARE], []]}, "needs PIL images"),
        (DEV, {}, {"image": [[SQUARE], [WIDE]], "width": None}, "needs a height and a width"),
        (DEV, {}, {"max_sequence_length": 0}, "max_sequence_length must be at least 1"),
        (DEV, {}, {"text_encoder_out_layers": 1}, "must be a list or tuple"),
        (DEV, {}, {"text_encoder_out_layers": (1, 2)}, "must be 3 numbers below 3"),
        (KLEIN, {}, {"text_encoder_out_layers": (1, 2, 3)}, "must be 3 numbers below 3"),
        (KLEIN, {}, {"negative_prompt": "blurry"}, "takes only negative_prompt_embeds"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(name, made, inputs, message):
    pipeline, calls = tiny.make(name, **made), []
    for module in (pipeline.text_encoder, pipeline.vae.encoder, pipeline.transformer):
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(ValueError, match=message):
        rollout.Engine(pipeline, device="cpu").generate(ask(name, inputs))
    assert not calls
