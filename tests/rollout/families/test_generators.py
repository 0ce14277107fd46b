"""A `generator` in a request's inputs gives the stock call's starting noise."""

import dataclasses
import pickle

import diffusers
import pytest
import torch

import rollout
from rollout.checks.family.subject import FamilySubject
from rollout.families import family_for
from tests.support import engines, tiny
from tests.support.engines import same

ONE_OF_EACH = [name for name in engines.FAMILIES if not name.startswith(("wan22", "qwen_edit_"))]


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def ask(name, generator, **fields):
    return engines.request(name, False, {"generator": generator}, **{"steps": 2, "seed": None} | fields)


@pytest.fixture(scope="module")
def engine():
    with engines.engine("sd3") as made:
        yield made


def first_latents(denoiser, call):
    """What `call` first gives the denoiser of the video or picture, and of any sound. It goes no further."""

    def stop(_, args, kwargs):
        raise InterruptedError([args[0] if args else kwargs["hidden_states"], kwargs.get("audio_hidden_states")])

    with denoiser.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(InterruptedError) as caught:
        call()
    return caught.value.args[0]


@pytest.mark.parametrize("name", ONE_OF_EACH)
@torch.no_grad()
def test_every_family_starts_where_its_stock_call_does(name):
    pipeline = tiny.make(name).to(dtype=torch.float64)  # in which a generator gives other numbers than in float32
    family = family_for(pipeline)
    subject, denoiser = FamilySubject(pipeline, family), getattr(pipeline, family.denoisers[0])
    request = ask(name, *seeded(7), prompts=None if name == "ddpm" else "a cat", group_size=1)
    ours = first_latents(denoiser, lambda: subject.generate(request))
    latents = torch.zeros(1, *family.latent_shape(pipeline, family.settings(pipeline, request)))
    arguments = family.stock_arguments(pipeline, request, 0, latents)
    unwanted = ("latents", "audio_latents", *(["guidance_scale"] if hasattr(pipeline, "guider") else []))
    arguments = {key: value for key, value in arguments.items() if key not in unwanted}
    theirs = first_latents(denoiser, lambda: pipeline(**arguments, generator=seeded(7)[0]))
    for one, other in zip(ours, theirs, strict=True):
        if other is not None:
            torch.testing.assert_close(one[0], other[0], rtol=1e-5, atol=1e-5)


def used():
    (generator,) = seeded(1)
    torch.rand(5, generator=generator)
    return generator


@pytest.mark.parametrize(
    "make",
    [used, lambda: seeded(1, 2, 3, 1), lambda: seeded(1, 2) * 2],
    ids=["one that has been used", "one for each sample", "two that repeat"],
)
def test_a_batch_ends_at_the_stock_latents_whole_or_in_parts(engine, make):
    arguments = engines.arguments("sd3", False) | {"num_inference_steps": 2, "num_images_per_prompt": 2}
    expected = tiny.make("sd3")(engines.PROMPTS, **arguments, generator=make(), output_type="latent")[0]
    request = ask("sd3", make(), eta=0)
    whole = engine.generate(request)
    torch.testing.assert_close(whole.final_latents, expected, rtol=1e-4, atol=1e-4)
    parts = [engine.generate(pickle.loads(pickle.dumps(request)), samples=rows) for rows in ([0], [1, 2, 3])]
    joined = rollout.Rollout.concat(parts)
    assert same(joined, whole)
    assert joined.group.tolist() == [0, 0, 1, 1]


def test_each_request_moves_its_generator_on_to_noise_that_it_has_not_had(engine):
    generator, twin = seeded(1, 1)
    with pytest.raises(ValueError, match="window"):
        ask("sd3", generator, window=(0, 9))
    first, second = ask("sd3", generator), ask("sd3", generator)
    assert [ask("sd3", twin), ask("sd3", twin)] == [first, second]
    assert dataclasses.replace(first) == first
    assert first.seed != second.seed
    one, other = (engine.generate(request).latents[:, 0] for request in (first, second))
    assert torch.isin(one, other).float().mean() < 0.01


def test_a_prompts_samples_depend_on_its_own_generators_alone(engine):
    both = engine.generate(ask("sd3", seeded(1, 2, 3, 4)))
    assert same(both[2:], engine.generate(ask("sd3", seeded(3, 4), prompts=engines.PROMPTS[1])))


def test_a_seed_beside_it_gives_the_noise_of_the_steps_and_a_group_may_share_its_start(engine):
    one, other = (engine.generate(ask("sd3", seeded(1, 2), seed=seed, shared_noise=True)) for seed in (5, 6))
    assert torch.equal(one.latents[:, 0], other.latents[:, 0])
    assert [torch.equal(one.latents[0, 0], one.latents[row, 0]) for row in (1, 2)] == [True, False]
    assert not torch.equal(one.latents[:, 1], other.latents[:, 1])
    assert torch.equal(rollout.replay(tiny.make("sd3"), one), one.log_probs)


def test_with_no_family_a_sample_is_the_stock_call_with_its_generator():
    pipeline = diffusers.StableDiffusionImg2ImgPipeline(**tiny.make("sd").components)
    inputs = {"image": tiny.image(0, 16, 16), "strength": 1.0}

    def media(generator):
        request = rollout.Request("a cat", group_size=2, steps=2, inputs=inputs | {"generator": generator})
        return served.generate(request).media

    stock = pipeline("a cat", **inputs, num_inference_steps=2, generator=seeded(2)[0], output_type="np")[0]
    expected = (torch.from_numpy(stock[0]) * 255).round().byte()
    with rollout.Engine(pipeline, device="cpu") as served:
        assert [torch.equal(one, expected) for one in media(seeded(1, 2))] == [False, True]
        assert [torch.equal(one, expected) for one in media(*seeded(2))] == [True, False]


@pytest.mark.parametrize(
    ("generator", "message"),
    [
        (None, "needs a seed, or a generator"),
        (7, "must be a torch.Generator or a list"),
        ([], "must be a torch.Generator or a list"),
        (seeded(1, 2, 3), "3 entries for 4 starting latents"),
    ],
)
def test_what_gives_no_noise_for_each_sample_is_refused(generator, message):
    with pytest.raises(ValueError, match=message):
        ask("sd3", generator)


def test_a_generator_of_another_kind_of_device_than_the_models_is_refused(engine):
    class OnCuda(torch.Generator):
        device = torch.device("cuda", 0)

    with pytest.raises(ValueError, match="generator is on cuda and the model on cpu"):
        engine.generate(ask("sd3", OnCuda()))


def test_a_draw_too_large_to_hold_is_refused_before_it_is_made(engine):
    with pytest.raises(ValueError, match="draws all 2,000,000,000 starting latents at once"):
        engine.generate(ask("sd3", *seeded(1), group_size=10**9), samples=[0])
