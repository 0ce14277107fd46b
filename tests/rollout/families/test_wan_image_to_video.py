"""Wan image to video, beyond what every family is tested for."""

import diffusers
import pytest
import torch

import rollout
from tests.support import engines, tiny
from tests.support.engines import request
from tests.support.tiny import image
from tests.support.trainers import pair

IMAGES = [image(1), image(2, 64, 48)]
LAST_FRAME, TWO_STAGE = {"last_frame": True}, {"two_stage": True}
SHORT = torch.ones(1, 12, 32)


def ask(name="wan_i2v", **options):
    return request(name, **{"steps": 2, "group_size": 1} | options)


@pytest.mark.parametrize(
    ("name", "made", "inputs"),
    [
        ("wan_i2v", LAST_FRAME, {"last_image": IMAGES[::-1]}),
        ("wan_i2v", TWO_STAGE, {"last_image": image(3), "guidance_scale_2": 1.5, "max_sequence_length": 12}),
        ("wan22_5b_i2v", {}, {"last_image": image(3)}),
    ],
)
def test_each_prompt_with_its_own_images_matches_the_stock_pipeline(name, made, inputs):
    rollout.check_family(tiny.make(name, **made), ask(name, inputs=inputs | {"image": IMAGES}))


def test_the_5b_model_takes_an_image_in_the_layout_that_it_is_published_in():
    def published():
        parts = tiny.make("wan22_5b_i2v").components
        del parts["image_encoder"], parts["image_processor"]
        return diffusers.WanPipeline(**parts, expand_timesteps=True)

    asked = ask("wan22_5b_i2v", inputs={"image": IMAGES})
    batch = rollout.Engine(published(), device="cpu").generate(asked)
    assert engines.same(batch, engines.engine("wan22_5b_i2v").generate(asked))
    with torch.no_grad():
        assert torch.equal(rollout.replay(published(), batch), batch.log_probs)


def test_a_prompt_gets_the_image_at_its_own_place():
    engine = engines.engine("wan22_5b_i2v", batch_invariant=True)
    both = engine.generate(ask("wan22_5b_i2v", inputs={"image": IMAGES}))
    second = engine.generate(ask("wan22_5b_i2v", inputs={"image": IMAGES[1].convert("RGBA")}))
    assert [engines.same(both[row], second[row]) for row in (0, 1)] == [False, True]


@pytest.mark.parametrize(("made", "more"), [({}, {}), (LAST_FRAME, {"last_image": image(3)})])
def test_precomputed_embeddings_need_neither_encoder(made, more):
    pipeline, images = tiny.make("wan_i2v", **made), {"image": IMAGES} | more
    whole = rollout.Engine(tiny.make("wan_i2v", **made), device="cpu").generate(ask(inputs=images))
    texts = [pipeline.encode_prompt(prompt, "blurry", max_sequence_length=512) for prompt in engines.PROMPTS]
    embeddings = {
        "prompt_embeds": torch.cat([positive for positive, _ in texts]),
        "negative_prompt_embeds": texts[0][1],
        "negative_prompt": None,
    }
    clip = torch.cat([pipeline.encode_image([first, *more.values()]) for first in IMAGES])
    pipeline.register_modules(text_encoder=None, image_encoder=None)
    engine = rollout.Engine(pipeline, device="cpu")
    assert engines.same(engine.generate(ask(prompts=None, inputs=images | embeddings | {"image_embeds": clip})), whole)
    with pytest.raises(ValueError, match="no image encoder"):
        engine.generate(ask(prompts=None, inputs=images | embeddings))


def test_the_5b_models_first_frame_is_decoded_from_the_image_and_is_no_part_of_the_policy():
    engine, trainer = pair("wan22_5b_i2v")
    noisy, plain = (engine.generate(ask("wan22_5b_i2v", eta=eta)) for eta in (0.7, 0))
    assert torch.equal(noisy.final_latents[:, :, 0], plain.final_latents[:, :, 0])
    assert torch.equal(noisy.media[:, 0], plain.media[:, 0])
    assert torch.equal(noisy.final_latents[:, :, 1:], noisy.latents[:, -1, :, 1:])
    assert torch.equal(engine.decode(noisy, noisy.latents[:, -1]), noisy.media)

    own, base = (rollout.replay(one, noisy, moments=True).means for one in (trainer, tiny.make("wan22_5b_i2v")))
    assert [torch.equal(own[:, :, :, frame], base[:, :, :, frame]) for frame in (0, 1)] == [True, False]


@pytest.mark.parametrize(("name", "offload"), [("wan_i2v", "model"), ("wan22_5b_i2v", "layerwise")])
def test_offloaded_and_woken_on_a_device_it_gives_a_file_that_replays_exactly(sim, name, offload, tmp_path):
    engine, trainer = pair(name, device=sim, offload=offload, sleep_dir=tmp_path)
    engine.sleep(2)
    engine.wake()
    asked = ask(name, guided=False, prompts=["a cat"], window=(0, 1))
    batch = engine.generate(asked)
    torch.testing.assert_close(batch.final_latents, pair(name)[0].generate(asked).final_latents)
    batch.save(tmp_path / "batch.safetensors")
    loaded = rollout.Rollout.load(tmp_path / "batch.safetensors")
    assert torch.equal(rollout.replay(trainer, loaded).cpu(), batch.log_probs)


@pytest.mark.parametrize(
    ("name", "made", "inputs", "message"),
    [
        ("wan_i2v", {}, {"image": None}, "needs PIL images"),
        ("wan_i2v", {}, {"image": IMAGES * 2}, "4 entries for 2 prompts"),
        ("wan_i2v", {}, {"sigmas": [1, 0.5]}, "sigmas would be ignored"),
        ("wan_i2v", {}, {"last_image": image(1)}, "last_image needs"),
        ("wan_i2v", {}, {"max_sequence_length": 12}, "max_sequence_length must give 512"),
        ("wan_i2v", {}, {"negative_prompt": None, "negative_prompt_embeds": SHORT}, "embeds must give 512"),
        ("wan_i2v", {}, {"image_embeds": torch.ones(3, 5, 8)}, "image_embeds must be"),
        ("wan_i2v", LAST_FRAME, {}, "needs last_image"),
        ("wan_i2v", LAST_FRAME, {"last_image": image(1), "image_embeds": torch.ones(1, 5, 8)}, "with 2 entries"),
        ("wan_i2v", TWO_STAGE, {"image_embeds": torch.ones(1, 5, 8)}, "image_embeds would be ignored"),
        ("wan_i2v", TWO_STAGE, {"last_image": image(1), "num_frames": 1}, "num_frames must be above 1"),
        ("wan22_5b_i2v", {}, {"num_frames": 1}, "num_frames must be above 1"),
        ("wan22_5b_i2v", {}, {"height": 16}, "height must be a multiple of 32"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(name, made, inputs, message):
    pipeline = tiny.make(name, **made)
    pipeline.text_encoder.register_forward_pre_hook(lambda *_: pytest.fail("the first model ran"))
    with pytest.raises(ValueError, match=message):
        rollout.Engine(pipeline, device="cpu").generate(ask(name, inputs=inputs))
