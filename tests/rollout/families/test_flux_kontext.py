"""FLUX.1 Kontext, against its stock pipeline."""

import pytest
import torch
from diffusers.pipelines.flux import pipeline_flux_kontext

import rollout
from tests.support import engines, tiny
from tests.support.engines import request, same
from tests.support.tiny import image
from tests.support.trainers import pair

NAME = "flux_kontext"


def ask(inputs=None, **options):
    return request(NAME, inputs=inputs, **{"steps": 2, "group_size": 1} | options)


@pytest.mark.parametrize(
    "inputs",
    [
        {"image": None},
        {"image": [image(1, 14, 9), image(2, 8, 12)], "sigmas": [0.9, 0.4], "guidance_scale": 1.5, "prompt_2": "x"},
    ],
)
def test_further_inputs_match_the_stock_pipeline(inputs):
    rollout.check_family(tiny.make(NAME), ask(inputs))


@pytest.mark.parametrize(
    ("asked", "area", "made"),
    [((None, None), 150, (12, 12)), ((1, 3), 300, (8, 28)), ((512, None), 128, (16, 8)), ((64, 64), 250, (16, 16))],
)
def test_the_size_is_max_area_at_the_aspect_ratio_asked_for(asked, area, made):
    sizes = {"height": asked[0], "width": asked[1], "max_area": area}
    stock = tiny.make(NAME)(**engines.arguments(NAME) | sizes, prompt="a", num_inference_steps=1, output_type="np")
    assert engines.engine(NAME).generate(ask(sizes)).media.shape[1:3] == stock.images.shape[1:3] == made


def test_the_default_area_is_a_megapixel():
    pipeline = tiny.make(NAME)
    settings = rollout.families.family_for(pipeline).settings(pipeline, ask({"max_area": None}))
    assert (settings["height"], settings["width"]) == (1448, 724)


def test_an_image_takes_the_nearest_preferred_size_unless_told_not_to(monkeypatch):
    monkeypatch.setattr(pipeline_flux_kontext, "PREFERRED_KONTEXT_RESOLUTIONS", [(8, 16), (12, 12), (18, 8)])
    images = [image(1, 40, 20), image(2, 21, 39)]
    rollout.check_family(tiny.make(NAME), ask({"image": images, "_auto_resize": None}))
    engine = engines.engine(NAME)
    for auto_resize, grids in ((None, [[[2, 4]], [[4, 2]]]), (False, [[[5, 10]], [[9, 5]]])):
        batch = engine.generate(ask({"image": images, "_auto_resize": auto_resize}))
        assert [one["host_image_grids"].tolist() for one in batch.conditioning] == grids


def test_each_prompt_has_its_own_image_in_one_batch_and_a_saved_one_replays(tmp_path):
    engine, trainer = pair(NAME, batch_invariant=True)
    images = [image(1, 12, 8), image(2, 12, 8)]
    batch = engine.generate(ask({"image": images}))
    assert len(list(batch.batches())) == 1
    for group, own in enumerate(images):
        alone = engine.generate(ask({"image": own}))
        assert [same(batch[row], alone[row]) for row in range(2)] == [row == group for row in range(2)]
    batch.save(tmp_path / "rollout")
    assert torch.equal(rollout.replay(trainer, rollout.Rollout.load(tmp_path / "rollout")), batch.log_probs)


def test_precomputed_embeddings_need_no_text_encoder():
    whole = engines.engine(NAME).generate(ask())
    names = [name for name in whole.conditioning[0] if "embeds" in name]
    embeddings = {name: torch.stack([one[name] for one in whole.conditioning]) for name in names}
    pipeline = tiny.make(NAME)
    pipeline.register_modules(text_encoder=None, text_encoder_2=None)
    given = ask(embeddings | {"negative_prompt": None, "max_sequence_length": None}, prompts=None)
    assert same(rollout.Engine(pipeline, device="cpu").generate(given), whole)


@pytest.mark.parametrize("offload", ["model", "layerwise"])
def test_on_a_device_with_offload_and_after_sleep(sim, offload, tmp_path):
    engine, trainer = pair(NAME, device=sim, offload=offload, sleep_dir=tmp_path, prompt_cache_bytes=0)
    with engine:
        batch = engine.generate(ask())
        engine.sleep(2)
        engine.wake()
        assert same(engine.generate(ask()), batch)
    assert torch.equal(rollout.replay(trainer, batch).cpu(), batch.log_probs)


def test_bad_requests_are_refused_before_any_work():
    pipeline, calls = tiny.make(NAME), []
    for module in (pipeline.text_encoder, pipeline.text_encoder_2, pipeline.vae.encoder, pipeline.transformer):
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    engine = rollout.Engine(pipeline, device="cpu")
    for inputs, message in (
        ({"_auto_resize": "no"}, "must be True or False"),
        ({"image": [image(0)] * 3}, "3 entries for 2 prompts"),
        ({"image": [[image(0)], [image(1)]]}, "needs PIL images"),
        ({"image": "cat.png"}, "needs PIL images"),
        ({"image": torch.ones(8, 8, 3)}, "1, 3 or 4 channels, not 8"),
        ({"image": torch.full((3, 8, 8), 255.0)}, "from 0 to 1, and this one reaches 255"),
        ({"image": torch.ones(1, 4, 3, 4)}, "must have even sides"),
        ({"image": image(0, 3, 8)}, "at least 4 pixels"),
        ({"max_area": 0}, "max_area must be at least 1"),
        ({"max_area": 16}, "a side of under 4 pixels"),
        ({"ip_adapter_image": image(0)}, "needs an IP-Adapter"),
    ):
        with pytest.raises(ValueError, match=message):
            engine.generate(ask(inputs))
    assert not calls
