"""HunyuanVideo 1.5, beyond what every family is tested for."""

import diffusers
import pytest
import torch

import rollout
from tests.support import engines, tiny
from tests.support.engines import request
from tests.support.tiny import image
from tests.support.trainers import pair

PROMPTS = ["a cat", 'a sign, "OPEN"']
IMAGES = [image(1, 44, 20), image(2, 64, 30)]
EMBEDDINGS = ("prompt_embeds", "prompt_embeds_mask", "prompt_embeds_2", "prompt_embeds_mask_2")
UNGUIDED = {"negative_prompt": None}


def ask(name="hunyuan15", **options):
    return request(name, **{"prompts": PROMPTS, "steps": 2, "group_size": 1} | options)


@pytest.mark.parametrize(
    ("name", "made", "inputs"),
    [
        ("hunyuan15", {}, {"height": None, "width": None, "sigmas": [0.9, 0.3], "negative_prompt": None}),
        ("hunyuan15", {"guider": {"guidance_scale": 0.5, "guidance_rescale": 0.7}}, {}),
        ("hunyuan15", {"guider": {"guidance_scale": 1.0, "use_original_formulation": True}}, {}),
        ("hunyuan15", {"guider": {"enabled": False}}, UNGUIDED),
        ("hunyuan15_i2v", {"use_meanflow": True, "guider": {"guidance_scale": 1.0}}, UNGUIDED | {"image": IMAGES}),
    ],
)
def test_guiders_and_further_inputs_match_the_stock_pipeline(name, made, inputs):
    rollout.check_family(tiny.make(name, **made), ask(name, inputs=inputs))


@pytest.mark.parametrize("original", [False, True])
def test_the_requests_scale_stands_in_for_the_guiders(original):
    def generate(own, asked):
        pipeline = tiny.make("hunyuan15", guider={"guidance_scale": own, "use_original_formulation": original})
        return rollout.Engine(pipeline, device="cpu").generate(ask(guidance_scale=asked))

    assert engines.same(generate(6.0, 2.0), generate(2.0, None))


def test_a_prompt_gets_the_image_at_its_own_place():
    engine = engines.engine("hunyuan15_i2v", batch_invariant=True)
    both, second = (engine.generate(ask("hunyuan15_i2v", inputs={"image": own})) for own in (IMAGES, IMAGES[1]))
    assert [engines.same(both[row], second[row]) for row in (0, 1)] == [False, True]


def test_precomputed_embeddings_need_no_text_encoder():
    pipeline = tiny.make("hunyuan15")
    positive = map(torch.cat, zip(*map(pipeline.encode_prompt, PROMPTS), strict=True))
    negative = pipeline.encode_prompt(ask().inputs["negative_prompt"])
    given = dict(zip(EMBEDDINGS, positive, strict=True)) | UNGUIDED
    given |= {f"negative_{name}": tensor for name, tensor in zip(EMBEDDINGS, negative, strict=True)}
    pipeline.register_modules(text_encoder=None, text_encoder_2=None)
    engine = rollout.Engine(pipeline, device="cpu")
    assert engines.same(engine.generate(ask(prompts=None, inputs=given)), engines.engine("hunyuan15").generate(ask()))
    with pytest.raises(ValueError, match="no text encoder"):
        engine.generate(ask())
    with pytest.raises(ValueError, match="prompt_embeds_mask_2 must be as long as prompt_embeds_2"):
        engine.generate(ask(prompts=None, inputs=given | {"prompt_embeds_mask_2": torch.ones(1, 3)}))


@pytest.mark.parametrize(("name", "offload"), [("hunyuan15", "model"), ("hunyuan15_i2v", "layerwise")])
def test_offloaded_and_woken_on_a_device_it_gives_a_file_that_replays_exactly(sim, name, offload, tmp_path):
    engine, trainer = pair(name, device=sim, offload=offload, sleep_dir=tmp_path)
    engine.sleep(2)
    engine.wake()
    asked = ask(name, guided=False, prompts=PROMPTS[1:], steps=1, sampler="dance", eta=[0.3])
    batch = engine.generate(asked)
    torch.testing.assert_close(batch.final_latents, pair(name)[0].generate(asked).final_latents)
    batch.save(tmp_path / "batch.safetensors")
    loaded = rollout.Rollout.load(tmp_path / "batch.safetensors")
    assert torch.equal(rollout.replay(trainer, loaded).cpu(), batch.log_probs)


@pytest.mark.parametrize(
    ("name", "guider", "inputs", "message"),
    [
        ("hunyuan15", {"start": 0.2}, {}, "guider's start=0.2 is not supported"),
        ("hunyuan15", {"stop": 0.5}, {}, "guider's stop=0.5 is not supported"),
        ("hunyuan15", {"enabled": False}, {"guidance_scale": 3.0}, "guidance_scale would be ignored"),
        ("hunyuan15", {}, {"height": None}, "both a height and a width"),
        ("hunyuan15", {}, {"width": 3}, "width must be a multiple of 4"),
        ("hunyuan15_i2v", {}, {"image": None}, "needs PIL images"),
        ("hunyuan15_i2v", {}, {"height": 8, "width": 16}, "height would be ignored"),
        ("hunyuan15_i2v", {}, {"image": [image(0, 44, 20), image(0)]}, "a request for each size"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(name, guider, inputs, message):
    pipeline = tiny.make(name, guider=guider)
    for encoder in (pipeline.text_encoder, getattr(pipeline, "image_encoder", pipeline.text_encoder_2)):
        encoder.register_forward_pre_hook(lambda *_: pytest.fail("an encoder ran"))
    with pytest.raises(ValueError, match=message):
        rollout.Engine(pipeline, device="cpu").generate(ask(name, inputs=inputs))


def test_a_mean_flow_model_takes_no_tail():
    engine = rollout.Engine(tiny.make("hunyuan15_i2v", use_meanflow=True), device="cpu")
    with pytest.raises(ValueError, match="tail_steps cannot"):
        engine.generate(ask("hunyuan15_i2v", steps=4, window=(0, 1), tail_steps=1))


def test_another_guider_is_refused_by_name():
    pipeline = tiny.make("hunyuan15")
    pipeline.guider = diffusers.AdaptiveProjectedGuidance()
    with pytest.raises(ValueError, match="AdaptiveProjectedGuidance is not supported"):
        rollout.Engine(pipeline, device="cpu").generate(ask())
