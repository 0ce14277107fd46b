"""A scheduler is followed, or refused by its name or its option's."""

import diffusers as d
import pytest

import rollout
from rollout import Schedule
from tests.support import engines, tiny

FLOW = {"use_flow_sigmas": True, "flow_shift": 3.0, "prediction_type": "flow_prediction"}
ORDINARY = [
    "DDIM", "DDPM", "PNDM", "EulerDiscrete", "EulerAncestralDiscrete", "DPMSolverMultistep", "DPMSolverSinglestep",
    "DEISMultistep", "UniPCMultistep", "SASolver", "HeunDiscrete",
]  # fmt: skip
OTHERS = [
    "LCM", "TCD", "EDMEuler", "EDMDPMSolverMultistep", "CMStochasticIterative", "SCM",
    "DDIMInverse", "CogVideoXDDIM", "IPNDM", "FlowMatchLCM", "FlowMatchHeunDiscrete",
]  # fmt: skip


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_schedulers_step_as_ddim_made_from_them_and_clip_only_if_they_do(name):
    scheduler = getattr(d, f"{name}Scheduler")(beta_schedule="scaled_linear", beta_end=0.012)
    stock = d.DDIMScheduler.from_config(scheduler.config)
    stock.set_timesteps(7)
    schedule = Schedule.ddim(scheduler, 7)
    assert list(schedule.timesteps) == stock.timesteps.tolist()
    assert list(schedule.all_alphas) == scheduler.alphas_cumprod.tolist()
    assert schedule.alphas[-1][1] == stock.final_alpha_cumprod
    assert schedule.clip == (1.0 if name in ("DDIM", "DDPM") else None)


def test_a_saved_clip_sample_holds_under_another_scheduler():
    saved = d.DDPMScheduler(clip_sample=True, clip_sample_range=2.0).config
    assert Schedule.ddim(d.DPMSolverMultistepScheduler.from_config(saved), 4).clip == 2.0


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
        (Schedule.ddim, d.EulerDiscreteScheduler, {"timestep_type": "continuous"}),
        (Schedule.ddim, d.DPMSolverMultistepScheduler, {"use_lu_lambdas": True}),
        (Schedule.ddim, d.UniPCMultistepScheduler, {"use_flow_sigmas": True}),
        (Schedule.ddim, d.DDIMScheduler, {"prediction_type": "flow_prediction"}),
        (Schedule.ddim, d.DDPMScheduler, {"thresholding": True}),
        (Schedule.ddim, d.DDPMScheduler, {"beta_schedule": "sigmoid"}),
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
