"""Each fault that is planted in the guide's family is found, and named."""

import itertools

import diffusers
import pytest
import torch

import rollout
from tests.support import engines, tiny
from tests.support.pages import ROOT, blocks

GUIDE = blocks(ROOT / "docs/guides/extending.md", "python")[0]
ASK = rollout.Request(engines.PROMPTS, steps=3, seed=0, height=16, width=16, inputs={"max_sequence_length": 24})
GUIDED = 'self.guide(run, settings, settings["guidance_scale"])'


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(rollout.families, "_families", dict(rollout.families._families))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("timesteps / 1000", "timesteps / 100", r"(?s)prompt 0, at step 0.*`timestep` is \[10\].*stock.*\[1, 1\]"),
        ('f"{side}prompt_embeds"].to(dtype)', 'f"{side}prompt_embeds"] * 2', "(?s)step 0.*`encoder_hidden_states`"),
        ("default=3.5", "default=4.5", "(?s)at step 1.*`hidden_states`.*agreed at step 0.*guidance"),
        ('sigmas=settings["sigmas"]', "sigmas=[1, 0.9, 0.2]", "(?s)at step 1.*`timestep`"),
        ("self.decode_scaled(pipeline.vae, latents)", "pipeline.vae.decode(latents)[0]", "pixels differ.*`decode`"),
        ("(pipeline.vae, latents)", "(pipeline.vae, latents)[..., :8]", r"`decode` gives \[1, 16, 8, 3\]"),
        (GUIDED, f"{GUIDED} * (1 + 1e-6 * next(count))", "its own replay at step 0.*keep no state"),
        ('"sigmas": self', '"dtype": torch.float32, "sigmas": self', "must be JSON values"),
        ("latents.to(dtype),", "latents + (latents.mean(0) - latents),", "share a batch.*step 0.*its own conditioning"),
        ("timesteps / 1000", "timesteps[:1].expand(len(latents)) / 1000", "rows are at different steps"),
        ('settings["width"] // factor', 'settings["width"] // 4', r"gives \[1, 16, 8, 3\], and it \[1, 16, 16, 3\]"),
        (GUIDED, f"{GUIDED}.detach()", "has no gradient"),
        ("options = (", 'request_settings = ("guidance_scale",); options = (', "`predict` reads 'guidance_scale'"),
        ("token = pipeline", "self.token = token = pipeline", r"kept in self\.token"),
        (f"return {GUIDED}", f'timesteps.max() < 900 and run(""); return {GUIDED}', "DDP would hang"),
        (GUIDED, f"{GUIDED} * (1 + 1e-6 * len(latents))", "rounding alone.*batch_invariant=False"),
    ],
)
def test_it_says_where_a_faulty_family_parts(right, wrong, message):
    assert GUIDE.count(right) == 1
    exec(GUIDE.replace(right, wrong), {"count": itertools.count()})
    with pytest.raises(AssertionError, match=message):
        rollout.check_family(tiny.make("aura_flow"), ASK)


def test_a_family_that_is_right_to_rounding_can_do_without_invariance():
    exec(GUIDE.replace(GUIDED, f"{GUIDED} * (1 + 1e-6 * len(latents))"), {})
    assert 0 < rollout.check_family(tiny.make("aura_flow"), ASK, batch_invariant=False)["denoiser"] < 1e-4


def test_it_warns_if_no_batch_held_two_prompts(monkeypatch):
    monkeypatch.setattr(type(rollout.families.family_named("qwen-image")), "batch_key", rollout.Family.batch_key)
    with pytest.warns(UserWarning, match="no batch held two prompts"):
        rollout.check_family(tiny.make("qwen"), engines.request("qwen", False, steps=2))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [('("sigmas",)', '("sigmas")', "a comma missing"), ("name = ", "title = ", "a `name`")],
)
def test_a_slip_in_declaring_a_family_is_named(right, wrong, message):
    with pytest.raises(TypeError, match=message):
        exec(GUIDE.replace(right, wrong), {})


def test_lost_sound_is_found(monkeypatch):
    monkeypatch.setattr(type(rollout.families.family_named("ltx2")), "decode_audio", lambda *_: None)
    with pytest.raises(AssertionError, match="`decode_audio` gives None"):
        rollout.check_family(tiny.make("ltx2"), engines.request("ltx2", False, steps=2))


def test_it_needs_a_family_and_leaves_the_pipeline_as_it_was():
    with pytest.raises(ValueError, match="no family names AuraFlowPipeline"):
        rollout.check_family(tiny.make("aura_flow"), ASK)
    pipeline = tiny.make("sd")
    scheduler = pipeline.scheduler
    rollout.check_family(pipeline, engines.request("sd", inputs={"latents": torch.ones(4, 4, 8, 4)}))
    assert pipeline.scheduler is scheduler
    assert not pipeline.unet._forward_hooks


@pytest.mark.parametrize("cls", [diffusers.DDPMPipeline, diffusers.DDIMPipeline])
def test_a_stock_call_that_takes_no_latents_is_checked_at_its_own_size(cls):
    pipeline = cls(**tiny.make("ddpm").components)
    assert rollout.check_family(pipeline, engines.request("ddpm", steps=2))["pixels"] <= 1
    with pytest.raises(ValueError, match="with no height or width"):
        rollout.check_family(pipeline, engines.request("ddpm", steps=2, height=16, width=16))


def test_noise_that_is_drawn_in_another_layout_is_found(monkeypatch):
    monkeypatch.setattr(type(rollout.families.family_named("flux")), "stock_noise", rollout.Family.stock_noise)
    with pytest.raises(AssertionError, match=r"(?s)at step 0.*`hidden_states`.*`stock_noise`"):
        rollout.check_family(tiny.make("flux"), engines.request("flux", False, {"generator": torch.Generator()}))


def test_it_runs_where_the_pipeline_is(device):
    assert rollout.check_family(tiny.make("sd35").to(device), engines.request("sd35", steps=2))["pixels"] <= 1
