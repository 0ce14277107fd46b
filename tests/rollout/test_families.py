"""The reference is the stock pipeline."""

import itertools

import diffusers
import pytest
import torch

import rollout
import weightsync
from rollout.sampling import noise
from tests.support import engines, recent, tiny
from tests.support.adapters import trainer_for
from tests.support.engines import FAMILIES, PROMPTS, arguments, request
from tests.support.needs import soak_unless


def first_order(pipeline):
    """The pipeline's own schedule, stepped by Euler or DDIM."""
    config = pipeline.scheduler.config
    if isinstance(pipeline.scheduler, diffusers.UniPCMultistepScheduler):
        pipeline.scheduler = type(pipeline.scheduler).from_config(
            config, solver_order=1, disable_corrector=list(range(99))
        )
    elif hasattr(pipeline, "unet") and not isinstance(pipeline.scheduler, diffusers.EulerDiscreteScheduler):
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(config)
    return pipeline


def assert_stock(pipeline, batch, options, pixels=True):
    for group in batch.group.unique():
        own = batch[batch.group == group]
        count = "num_videos_per_prompt" if own.media.dim() == 5 else "num_images_per_prompt"
        given = {
            "prompt": own.prompts[0],
            count: len(own),
            "num_inference_steps": 4,
            "latents": own.latents[:, 0],
        } | options
        torch.testing.assert_close(own.final_latents, pipeline(**given, output_type="latent")[0], rtol=1e-4, atol=1e-4)
        if pixels:
            expected = (torch.from_numpy(pipeline(**given, output_type="np")[0]) * 255).round()
            assert own.media.shape == expected.shape
            assert (own.media - expected).abs().max() <= 1


@pytest.mark.parametrize(
    ("name", "guided"),
    soak_unless(itertools.product(FAMILIES[1:], [False, True]), lambda name, guided: guided or name in engines.FEW),
)
def test_it_agrees_with_its_stock_pipeline_and_its_replay(name, guided):
    gaps = rollout.check_family(tiny.make(name), request(name, guided, group_size=1, steps=3))
    assert gaps["denoiser"] < 1e-4


@pytest.mark.parametrize(("guided", "adapted"), [pytest.param(False, False, marks=pytest.mark.soak), (True, True)])
@pytest.mark.parametrize("name", [name for name in FAMILIES[1:] if name not in recent.models()])
def test_at_eta_zero_it_matches_the_stock_pipeline(name, guided, adapted):
    engine, stock = engines.engine(name), first_order(tiny.make(name))
    batch = engine.generate(request(name, guided, eta=0))
    if adapted:
        engine.update_lora(weightsync.pack(trainer_for(stock), version=0))
        base, batch = batch, engine.generate(request(name, guided, eta=0))
        assert (batch.final_latents - base.final_latents).abs().max() > 2e-3
    assert batch.prompts == [prompt for prompt in PROMPTS for _ in range(2)]
    assert (batch.media.dtype, batch.latents.dtype) == (torch.uint8, torch.float32)
    assert not batch.stochastic.any()
    assert_stock(stock, batch, arguments(name, guided), pixels=not adapted)


@pytest.mark.parametrize(
    ("name", "made", "inputs"),
    [
        ("sd35", {}, {"sigmas": [0.9, 0.6, 0.5, 0.1], "prompt_2": "x", "prompt_3": "y", "clip_skip": 1}),
        ("sd35", {}, {"negative_prompt": None}),
        ("flux", {}, {"sigmas": [1.0, 0.6, 0.5, 0.1], "guidance_scale": 1.5, "prompt_2": "other"}),
        ("flux", {"guidance_embeds": False}, {}),
        ("qwen", {}, {"sigmas": [1.0, 0.6, 0.5, 0.1], "max_sequence_length": 20, "true_cfg_scale": None}),
        ("sd", {}, {"guidance_rescale": 0.7}),
        ("sd", {"time_cond_proj_dim": 8}, {"negative_prompt": None}),
        ("sdxl", {}, {"negative_prompt": None, "original_size": (99, 77), "crops_coords_top_left": (3, 5)}),
        ("sdxl", {}, {"timesteps": [999, 700, 310, 40], "clip_skip": 1}),
        ("sdxl", {}, {"sigmas": [14.6, 3.0, 0.9, 0.2, 0.0]}),
        ("qwen_edit", {}, {"height": None, "width": None, "image": engines.image(3, 64, 32)}),
        ("qwen_edit_plus", {}, {"image": engines.image(3)}),
    ],
)
def test_further_inputs_match_too(name, made, inputs):
    batch = rollout.Engine(tiny.make(name, **made), device="cpu").generate(request(name, inputs=inputs, eta=0))
    options = {key: value for key, value in (arguments(name) | inputs).items() if value is not None}
    assert_stock(first_order(tiny.make(name, **made)), batch, options, pixels=False)


@pytest.mark.parametrize("name", ["flux", "flux_kontext", "flux2", "qwen"])
def test_a_solver_has_the_sigmas_that_the_stock_pipeline_gives_it(name):
    pipeline = tiny.make(name)
    options = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "use_dynamic_shifting": True}
    pipeline.scheduler = diffusers.UniPCMultistepScheduler(**options)
    assert rollout.check_family(pipeline, request(name, False, prompts="a", steps=2))["denoiser"] < 1e-4


def test_wan_with_the_euler_scheduler():
    ours, stock = tiny.make("wan22"), tiny.make("wan22")
    ours.scheduler, stock.scheduler = (diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0) for _ in range(2))
    assert_stock(stock, rollout.Engine(ours, device="cpu").generate(request("wan22", eta=0)), arguments("wan22"))


@pytest.mark.parametrize(
    "scheduler",
    [
        {},
        {"clip_sample": False, "timestep_spacing": "trailing"},
        {"prediction_type": "v_prediction"},
        {"prediction_type": "sample"},
    ],
)
def test_ddpm_matches_the_ddim_scheduler(scheduler):
    batch = rollout.Engine(tiny.make("ddpm", **scheduler), device="cpu").generate(request("ddpm", eta=0))
    stock = first_order(tiny.make("ddpm", **scheduler))
    stock.scheduler.set_timesteps(4)
    x = batch.latents[:, 0]
    for step, timestep in enumerate(stock.scheduler.timesteps):
        x = stock.scheduler.step(stock.unet(x, timestep).sample, timestep, x).prev_sample
        torch.testing.assert_close(batch.latents[:, step + 1], x, rtol=1e-4, atol=1e-4)
    assert batch.media.shape == (2, 8, 8, 3)


@pytest.mark.parametrize("name", ["sd", "sdxl", "sd35", "flux", "qwen", "wan"])
def test_precomputed_embeddings_need_no_text_encoder(name):
    whole = engines.engine(name).generate(request(name, prompts=["same size", "same wide"]))
    embeddings = {
        key: torch.stack([whole.conditioning[row][key] for row in (0, 2)])
        for key in whole.conditioning[0]
        if "embeds" in key
    }
    pipeline = tiny.make(name)
    pipeline.register_modules(**{key: None for key in pipeline.components if key.startswith("text_encoder")})
    engine = rollout.Engine(pipeline, device="cpu")
    batch = engine.generate(request(name, prompts=None, inputs=embeddings | {"negative_prompt": None}))
    assert engines.same(batch, whole)
    with pytest.raises(ValueError, match="no text encoder"):
        engine.generate(request(name))


def test_each_prompt_can_have_its_own_input_images():
    engine, images = engines.engine("qwen_edit_plus"), [[engines.image(0)], [engines.image(1), engines.image(2, 64)]]
    batch = engine.generate(request("qwen_edit_plus", inputs={"image": images}, eta=0))
    assert [len(part) for part in batch.batches()] == [2, 2]
    for part, own in zip(batch.batches(), images, strict=True):
        assert_stock(tiny.make("qwen_edit_plus"), part, arguments("qwen_edit_plus") | {"image": own}, pixels=False)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ddpm", {"prompts": ["a"]}, "prompts would be ignored"),
        ("ddpm", {"guidance_scale": 2}, "guidance_scale would be ignored"),
        ("ddpm", {"sampler": "flow"}, "does not suit a noise model"),
        ("ddpm", {"eta": 1.5}, "at most 1"),
        ("ddpm", {"steps": 1001}, "more than the model's 1000"),
        ("ddpm", {"inputs": {"latents": torch.ones(1, 3, 8, 8)}}, r"shape \(2, 3, 8, 8\)"),
        ("flux", {"sampler": "ddim"}, "does not suit a flow model"),
        ("flux", {"sampler": "dpm2", "eta": 0.5}, "at most 0"),
        ("flux", {"prompts": None}, "needs prompts"),
        ("flux", {"height": 3}, "height must be a multiple of 4"),
        ("flux", {"inputs": {"num_frames": 5}}, "num_frames would be ignored"),
        ("flux", {"inputs": {"negative_prompt": ["a", "b", "c"]}}, "3 entries for 2 prompts"),
        ("flux", {"inputs": {"sigmas": [1, 0.5]}}, "4 falling numbers"),
        ("flux", {"prompts": None, "inputs": {"prompt_embeds": torch.ones(1, 3, 32)}}, "needs pooled_prompt_embeds"),
        ("qwen", {"steps": 1}, "do not fall"),
        ("qwen_edit", {"inputs": {"image": None}}, "needs PIL images"),
        ("wan", {"width": 528}, "width can be at most 512"),
        ("wan", {"inputs": {"num_frames": 129}}, "num_frames can be at most 125"),
        ("wan", {"inputs": {"image": engines.image(0)}}, "image would be ignored"),
        ("wan", {"inputs": {"guidance_scale_2": 2}}, "guidance_scale_2 would be ignored"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(name, options, message):
    pipeline, calls = tiny.make(name), []
    for module in pipeline.components.values():
        if isinstance(module, torch.nn.Module):
            module.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(ValueError, match=message):
        rollout.Engine(pipeline, device="cpu").generate(request(name, **options))
    assert not calls


def consistency_pipeline():
    return diffusers.LatentConsistencyModelPipeline(
        **tiny.make("sd", time_cond_proj_dim=8).components, requires_safety_checker=False
    )


def test_any_other_pipeline_gives_media_with_adapters_and_sleep(tmp_path):
    def make():
        pipeline = consistency_pipeline()
        pipeline.scheduler = diffusers.LCMScheduler()
        return pipeline

    engine, stock = rollout.Engine(make, device="cpu", sleep_dir=tmp_path), make()
    ask = {"prompts": PROMPTS, "group_size": 2, "steps": 2, "seed": 0, "guidance_scale": 2.0}
    base = engine.generate(rollout.Request(**ask))
    engine.sleep(2)
    engine.update_lora(weightsync.pack(trainer_for(stock), version=4))
    engine.wake()
    batch = engine.generate(rollout.Request(**ask))
    seeds = [torch.Generator().manual_seed(noise.key(0, 1, member, noise.START) % 2**63) for member in (0, 1)]
    expected = stock(
        PROMPTS[1],
        num_inference_steps=2,
        guidance_scale=2.0,
        num_images_per_prompt=2,
        generator=seeds,
        output_type="np",
    )
    assert torch.equal(batch.media[2:].float(), (torch.from_numpy(expected.images) * 255).round())
    assert (batch.version, base.version, batch.media.equal(base.media)) == (4, None, False)
    for asking in (
        lambda: batch.log_probs,
        lambda: rollout.replay(stock, batch),
        lambda: engine.generate(rollout.Request(**ask, window=(0, 1))),
    ):
        with pytest.raises(rollout.NoTrajectory, match="no trajectory"):
            asking()
    with pytest.raises(ValueError, match="num_frames would be ignored"):
        engine.generate(rollout.Request(**ask, inputs={"num_frames": 3}))
