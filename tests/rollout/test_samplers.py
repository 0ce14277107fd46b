import math

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rollout
from rollout.runtime.work import batches, shares
from rollout.sampling import noise
from tests.support import engines, tiny
from tests.support.engines import arguments, request


def from_the_table(sampler, eta, sigmas, step, x, v):
    sigma, following = sigmas[step], sigmas[step + 1]
    delta, clean, pure = following - sigma, x - sigma * v, x + (1 - sigma) * v
    if sampler == "cps":
        s = following * math.sin(eta * math.pi / 2)
        return (1 - following) * clean + math.sqrt(following**2 - s**2) * pure, s
    g = eta * math.sqrt(sigma / (1 - min(sigma, sigmas[1]))) if sampler == "flow" else eta
    return x + (v + g**2 * pure / (2 * sigma)) * delta, g * math.sqrt(-delta)


@pytest.mark.parametrize("name", ["sd35", "wan"])
@pytest.mark.parametrize(("sampler", "eta"), [("flow", 0.7), ("dance", (0.3, 0.3, 0.3, 0)), ("cps", 0.8)])
def test_flow_densities_against_torch_distributions(name, sampler, eta):
    batch, pipeline = engines.engine(name).generate(request(name, sampler=sampler)), tiny.make(name)
    sigmas = batch.schedules[0].sigmas
    assert batch.samplers == [(sampler, eta)] * 4
    for step in range(4):
        x, landed = batch.latents[:, step], batch.latents[:, step + 1].double()
        v = rollout.predict(pipeline, batch, x, sigmas[step]).double()
        mean, s = from_the_table(sampler, eta[step] if sampler == "dance" else eta, sigmas, step, x.double(), v)
        assert batch.stochastic[:, step].all() == (s > 0)
        expected = torch.distributions.Normal(mean, s).log_prob(landed).flatten(1).mean(1) if s else torch.zeros(4)
        torch.testing.assert_close(batch.log_probs[:, step], expected.float(), rtol=1e-4, atol=1e-4)
        drawn = noise.normal(batch.seeds, step, x.shape[1:])
        torch.testing.assert_close(landed, mean + s * drawn, rtol=1e-4, atol=1e-4)


def test_dance_leaves_noise_in_the_last_latents_only_if_a_list_asks_for_it():
    engine = engines.engine("sd35")
    for eta, last in ((0.5, False), ([0.5, 0.5], True)):
        batch = engine.generate(request("sd35", False, sampler="dance", steps=2, eta=eta, decode=False))
        assert batch.stochastic.tolist() == [[True, last]] * 4


@pytest.mark.parametrize("eta", [1.0, 0.4])
def test_ddim_densities_against_the_scheduler(eta):
    batch, pipeline = engines.engine("ddpm").generate(request("ddpm", eta=eta)), tiny.make("ddpm")
    scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    scheduler.set_timesteps(4)
    for step, timestep in enumerate(scheduler.timesteps[:3]):
        x = batch.latents[:, step]
        prediction = pipeline.unet(x, timestep).sample
        mean, shifted = (
            scheduler.step(prediction, timestep, x, eta, variance_noise=torch.full_like(x, by))[0] for by in (0, 1)
        )
        expected = torch.distributions.Normal(mean, shifted - mean).log_prob(batch.latents[:, step + 1])
        torch.testing.assert_close(batch.log_probs[:, step], expected.flatten(1).mean(1), rtol=1e-3, atol=1e-3)
    assert batch.stochastic.tolist() == [[True, True, True, False]] * 2
    assert not batch.log_probs[:, 3].any()


def test_dpm2_matches_diffusers_multistep_solver():
    ours, stock = tiny.make("wan"), tiny.make("wan")
    options = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    ours.scheduler, stock.scheduler = (diffusers.DPMSolverMultistepScheduler(**options) for _ in range(2))
    engine, ask = rollout.Engine(ours, device="cpu"), {"prompts": ["a"], "group_size": 1, "steps": 6}
    batch = engine.generate(request("wan", sampler="dpm2", **ask))
    expected = stock("a", num_inference_steps=6, latents=batch.latents[:, 0], output_type="latent", **arguments("wan"))[
        0
    ]
    torch.testing.assert_close(batch.final_latents, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(engine.generate(request("wan", eta=0, **ask)).final_latents, expected, atol=1e-2)
    assert not batch.stochastic.any()


def test_dpm2_on_a_noise_model_matches_diffusers_too():
    stock = tiny.make("sd")
    stock.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
        stock.scheduler.config, final_sigmas_type="sigma_min"
    )
    batch = engines.engine("sd").generate(request("sd", sampler="dpm2", prompts=["a"], group_size=1, steps=6))
    timesteps = list(batch.schedules[0].timesteps)
    expected = stock("a", timesteps=timesteps, latents=batch.latents[:, 0], output_type="latent", **arguments("sd"))[0]
    torch.testing.assert_close(batch.final_latents, expected, rtol=1e-4, atol=1e-4)


def test_noise_is_fixed_across_releases():
    assert noise.normal([(0, 0, 0), (0, 1, 2)], noise.START, (2,)).tolist() == [
        [-0.669877290725708, -0.4672514498233795],
        [0.07199426740407944, 1.704161286354065],
    ]


def test_noise_depends_on_identity_alone():
    whole = engines.engine("sd35").generate(request("sd35", group_size=3))
    cut = engines.engine("sd35", max_batch_size=2)
    part = cut.generate(request("sd35", group_size=3), samples=range(2, 5))
    assert torch.equal(part.latents[:, 0], whole.latents[2:5, 0])
    torch.testing.assert_close(part.latents, whole.latents[2:5], rtol=1e-4, atol=1e-4)
    starts = torch.cat([whole.latents[:, 0], cut.generate(request("sd35", group_size=3, seed=1)).latents[:, 0]])
    assert len(starts.flatten(1).unique(dim=0)) == 12


def test_a_prompt_with_its_own_seed_has_the_same_noise_wherever_it_stands():
    engine = engines.engine("sd35")
    among = engine.generate(request("sd35", False, prompts=["a", "b", "c"], seed=[4, 4, 9], steps=2, decode=False))
    alone = engine.generate(request("sd35", False, prompts=["c"], seed=9, steps=2, decode=False))
    assert torch.equal(among.latents[4:], alone.latents)
    assert torch.equal(among.latents[:2, 0], among.latents[2:4, 0])


@pytest.mark.parametrize("window", [(0, 2), (1, 3), (3, 4), (2, 2), (4, 4)])
def test_only_the_window_is_stochastic_and_kept(window):
    engine, (start, stop) = engines.engine("flux"), window
    batch, plain = engine.generate(request("flux", window=window)), engine.generate(request("flux", eta=0))
    assert (batch.latents.shape[1], batch.log_probs.shape) == (stop - start + 1, (4, stop - start))
    assert torch.equal(batch.latents[:, 0], plain.latents[:, start])
    assert batch.stochastic.all()
    assert torch.equal(batch.sigmas, plain.sigmas[:, start : stop + 1])
    assert torch.equal(batch.final_latents, plain.final_latents) == (start == stop)


@pytest.mark.parametrize("sampler", ["flow", "dpm2"])
def test_shared_steps_are_computed_once_for_each_group(sampler):
    pipeline, sizes = tiny.make("flux"), []
    pipeline.transformer.register_forward_hook(lambda *call: sizes.append(len(call[2][0])))
    engine = rollout.Engine(pipeline, device="cpu")
    batch = engine.generate(request("flux", False, group_size=3, window=(2, 3), shared_noise=True, sampler=sampler))
    assert sizes == [2, 2, 2, 6]  # members part only after the window's first prediction
    assert len(batch.latents[:, 0].flatten(1).unique(dim=0)) == 2
    start = noise.normal([(0, group, 0) for group in batch.group.tolist()], noise.START, batch.latents.shape[2:])
    alone = engine.generate(request("flux", False, {"latents": start}, group_size=3, window=(2, 3), sampler=sampler))
    torch.testing.assert_close(batch.final_latents, alone.final_latents, rtol=1e-4, atol=1e-4)


@given(st.integers(1, 40), st.integers(1, 6), st.none() | st.integers(1, 9))
def test_shares_cover_a_request_in_order_and_keep_every_replica_busy(size, replicas, most):
    cut = shares(range(size), replicas, most)
    assert [sample for share in cut for sample in share] == list(range(size))
    assert len(cut) == min(size, replicas)
    if most and size >= most * replicas:
        assert [batch for share in cut for batch in batches(share, most, lambda _: 0)] == list(
            batches(range(size), most, lambda _: 0)
        )
