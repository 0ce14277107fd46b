"""A scheduler is followed, or refused by its name or its option's."""

import inspect
import itertools
import math
from unittest import mock

import diffusers as d
import pytest
import torch

import rollout
from rollout import Schedule
from tests.support import engines, tiny

FLOW = {"use_flow_sigmas": True, "flow_shift": 3.0, "prediction_type": "flow_prediction"}
ORDINARY = [
    "DDIM", "DDPM", "PNDM", "EulerDiscrete", "EulerAncestralDiscrete", "DPMSolverMultistep", "DPMSolverSinglestep",
    "DEISMultistep", "UniPCMultistep", "SASolver", "HeunDiscrete", "KDPM2Discrete", "KDPM2AncestralDiscrete",
    "DDIMParallel", "DDPMParallel",
]  # fmt: skip
OTHERS = [
    "LCM", "TCD", "EDMEuler", "EDMDPMSolverMultistep", "CMStochasticIterative", "SCM",
    "DDIMInverse", "CogVideoXDDIM", "IPNDM", "FlowMatchLCM", "FlowMatchHeunDiscrete",
]  # fmt: skip


@mock.patch("torch.randn", lambda shape, **_: torch.zeros(shape))
def stock_signal(scheduler, steps):
    """How a stock loop with no noise in it scales its latents, whatever its order: at each timestep, and at the end."""
    scheduler.set_timesteps(steps)
    x, seen = torch.ones(1, 1, 1, 1), {}
    for timestep in scheduler.timesteps:
        seen[timestep.item()] = scheduler.scale_model_input(x, timestep).item()
        x = scheduler.step(torch.zeros_like(x), timestep, x)[0]
    return seen, x.item()


@pytest.mark.parametrize("name", ORDINARY)
def test_each_step_begins_and_ends_at_its_own_schedulers_levels(name):
    spacings = ["leading"] if name == "PNDM" else ["leading", "linspace", "trailing"]  # its first step is redone
    cls = getattr(d, f"{name}Scheduler")
    takes = inspect.signature(cls).parameters
    ends = [{"set_alpha_to_one": False}]  # as saved with Stable Diffusion, though few classes read it
    if "set_alpha_to_one" in takes:
        ends.append({"set_alpha_to_one": True})
    if "final_sigmas_type" in takes and name != "EulerDiscrete":  # which would leave its last latents unscaled
        ends.append({"final_sigmas_type": "sigma_min"})
    config = tiny.SD_BETAS | {"clip_sample": False, "skip_prk_steps": True}
    for scheduler, spacing in itertools.product([cls.from_config(config | end) for end in ends], spacings):
        scheduler.register_to_config(timestep_spacing=spacing)
        schedule = Schedule.ddim(scheduler, 7)
        seen, last = stock_signal(scheduler, 7)
        assert schedule.timesteps[0] == next(iter(seen))
        expected = [*(seen[timestep] for timestep in schedule.timesteps), last]
        gains = [math.sqrt(following / alpha) for alpha, following in schedule.alphas]
        assert gains == pytest.approx([after / before for before, after in itertools.pairwise(expected)], rel=2e-5)


@pytest.mark.parametrize(
    "config",
    [
        {"timestep_spacing": "linspace"},
        {"timestep_spacing": "trailing", "rescale_betas_zero_snr": True, "prediction_type": "v_prediction"},
    ],
)
def test_at_eta_zero_a_noise_model_passes_through_stock_eulers_latents(config):
    ours = tiny.make("ddpm")
    ours.scheduler = euler = d.EulerDiscreteScheduler.from_config(ours.scheduler.config, **config)
    batch = rollout.Engine(ours, device="cpu").generate(engines.request("ddpm", eta=0, steps=5))
    euler.set_timesteps(5)
    x = batch.latents[:, 0] * (1 + euler.sigmas[0] ** 2).sqrt()
    for step, timestep in enumerate(euler.timesteps):
        seen = euler.scale_model_input(x, timestep)
        torch.testing.assert_close(batch.latents[:, step], seen, rtol=1e-3, atol=1e-3)
        x = euler.step(ours.unet(seen, timestep).sample, timestep, x)[0]
    torch.testing.assert_close(batch.final_latents, x, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("spacing", ["leading", "linspace"])
def test_given_latents_reach_the_denoiser_as_in_the_stock_call(spacing):
    pipeline, seen = tiny.make("sd"), []
    config, latents = pipeline.scheduler.config, torch.linspace(-2, 2, 128).view(1, 4, 8, 4)
    given = {"latents": latents, "prompt_embeds": torch.ones(1, 5, 16)}

    def stop(_, arguments):
        seen.append(arguments[0])
        raise InterruptedError

    pipeline.unet.register_forward_pre_hook(stop)
    with rollout.Engine(pipeline, device="cpu") as engine:
        for name in ORDINARY:
            pipeline.scheduler = getattr(d, f"{name}Scheduler").from_config(config, timestep_spacing=spacing)
            with pytest.raises(InterruptedError):
                engine.generate(engines.request("sd", False, given, prompts=None, group_size=1))
            with pytest.raises(InterruptedError):
                pipeline(**given, num_inference_steps=4, guidance_scale=1.0)
            torch.testing.assert_close(seen[-2], seen[-1], msg=name)


@pytest.mark.parametrize("cls", [d.DDIMScheduler, d.DDPMScheduler, d.EulerDiscreteScheduler])
def test_rounding_adds_no_step_to_a_trailing_schedule(cls):
    scheduler = cls(timestep_spacing="trailing")
    schedule = Schedule.ddim(scheduler, 61)
    scheduler.set_timesteps(61)
    assert scheduler.timesteps[-1] == -1
    assert list(schedule.timesteps) == scheduler.timesteps[:-1].tolist()


def test_given_timesteps_or_sigmas_are_followed_or_refused_by_name():
    ddpm, euler = d.DDPMScheduler(), d.EulerDiscreteScheduler()
    first, second = ddpm.alphas_cumprod[[900, 50]].tolist()
    assert Schedule.ddim(ddpm, 2, timesteps=[900, 50]).alphas == ((first, second), (second, 1))
    assert Schedule.ddim(euler, 2, sigmas=[3, 1, 0]).sigmas == pytest.approx([0.9**0.5, 0.5**0.5, 0])
    for scheduler, options, message in [
        (ddpm, {"sigmas": [3, 1, 0]}, "DDPMScheduler does not take sigmas"),
        (euler, {"sigmas": [3, 1]}, "sigmas must be 3 falling"),
        (euler, {"timesteps": [50, 900]}, "timesteps must be 2 falling"),
        (euler, {"timesteps": [1000, 50]}, "from 0 to 999"),
    ]:
        with pytest.raises(ValueError, match=message):
            Schedule.ddim(scheduler, 2, **options)


def test_steps_that_would_share_a_timestep_are_refused():
    with pytest.raises(ValueError, match="steps=1000 is more than"):
        Schedule.ddim(d.DPMSolverMultistepScheduler(timestep_spacing="leading"), 1000)


def test_a_saved_clip_sample_holds_only_under_a_scheduler_that_clips():
    saved = d.DDPMScheduler(clip_sample=True, clip_sample_range=2.0).config
    assert Schedule.ddim(d.DDIMScheduler.from_config(saved), 4).clip == 2.0
    assert Schedule.ddim(d.DPMSolverMultistepScheduler.from_config(saved), 4).clip is None


def test_options_that_were_changed_after_defaulting_are_followed():
    scheduler = d.DDIMScheduler()
    scheduler.register_to_config(prediction_type="v_prediction", timestep_spacing="trailing", clip_sample=False)
    schedule = Schedule.ddim(scheduler, 4)
    scheduler.set_timesteps(4)
    assert (schedule.prediction, schedule.clip) == ("v_prediction", None)
    assert list(schedule.timesteps) == scheduler.timesteps.tolist()


def test_an_option_left_over_from_another_scheduler_is_not_refused():
    scheduler = d.DDIMScheduler.from_config(d.EulerDiscreteScheduler(use_karras_sigmas=True).config)
    assert scheduler.config.use_karras_sigmas
    assert Schedule.ddim(scheduler, 4) == Schedule.ddim(d.DDIMScheduler(), 4)


@pytest.mark.parametrize("make", [Schedule.ddim, Schedule.flow])
@pytest.mark.parametrize("name", OTHERS)
def test_other_schedulers_are_refused_by_name(name, make):
    with pytest.raises(ValueError, match=f"cannot follow {name}Scheduler on .* set pipeline.scheduler"):
        make(getattr(d, f"{name}Scheduler")(), 4)


def test_a_flow_scheduler_on_a_noise_model_is_refused_at_a_request():
    pipeline = tiny.make("ddpm")
    pipeline.scheduler = d.FlowMatchEulerDiscreteScheduler()
    with pytest.raises(ValueError, match="FlowMatchEulerDiscreteScheduler on a noise model"):
        rollout.Engine(pipeline, device="cpu").generate(engines.request("ddpm"))


@pytest.mark.parametrize(
    ("make", "cls", "config"),
    [
        (Schedule.ddim, d.EulerDiscreteScheduler, {"use_karras_sigmas": True}),
        (Schedule.ddim, d.EulerDiscreteScheduler, {"interpolation_type": "log_linear"}),
        (Schedule.ddim, d.EulerDiscreteScheduler, {"timestep_type": "continuous"}),
        (Schedule.ddim, d.DPMSolverMultistepScheduler, {"use_lu_lambdas": True}),
        (Schedule.ddim, d.UniPCMultistepScheduler, {"use_flow_sigmas": True}),
        (Schedule.ddim, d.DDIMScheduler, {"prediction_type": "flow_prediction"}),
        (Schedule.ddim, d.DDPMScheduler, {"thresholding": True}),
        (Schedule.flow, d.UniPCMultistepScheduler, {"final_sigmas_type": "sigma_min", **FLOW}),
        (Schedule.flow, d.FlowMatchEulerDiscreteScheduler, {"stochastic_sampling": True}),
        (Schedule.flow, d.UniPCMultistepScheduler, {"use_flow_sigmas": False}),
        (Schedule.flow, d.UniPCMultistepScheduler, {"prediction_type": "v_prediction", "use_flow_sigmas": True}),
        (Schedule.flow, d.DPMSolverMultistepScheduler, {"use_karras_sigmas": True, **FLOW}),
    ],
)
def test_options_that_would_be_ignored_are_refused_by_name(make, cls, config):
    with pytest.raises(ValueError, match=f"{cls.__name__}'s {next(iter(config))}=.* set it to"):
        make(cls(**config), 4)


@pytest.mark.parametrize(
    ("scheduler", "options"),
    [
        (d.DPMSolverMultistepScheduler(**FLOW), {}),
        (d.DPMSolverMultistepScheduler(use_flow_sigmas=True, flow_shift=3.0), {}),
        (d.UniPCMultistepScheduler(**FLOW, use_karras_sigmas=True), {}),
        (d.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True), {"sigmas": [1, 0.75, 0.5, 0.25]}),
    ],
)
def test_flow_schedules_are_the_schedulers_own(scheduler, options):
    schedule = Schedule.flow(scheduler, 4, **options)
    scheduler.set_timesteps(4, **options)
    assert list(schedule.sigmas) == scheduler.sigmas.tolist()


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (d.DPMSolverMultistepScheduler(**FLOW), "does not take sigmas"),
        (d.UniPCMultistepScheduler(**FLOW, use_karras_sigmas=True), "use_karras_sigmas"),
        (d.FlowMatchEulerDiscreteScheduler(use_exponential_sigmas=True), "sigmas would be ignored.*exponential"),
    ],
)
def test_sigmas_that_would_not_be_honoured_are_refused(scheduler, message):
    with pytest.raises(ValueError, match=message):
        Schedule.flow(scheduler, 3, sigmas=[1.0, 0.9, 0.1])
