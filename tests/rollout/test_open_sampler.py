"""Seeds and eta by entry, latents without pixels, tails, and users' own samplers."""

import dataclasses

import numpy as np
import pytest
import torch

import rollout
from rollout.sampling.samplers import StepInfo
from rollout.sampling.spec import Tail
from tests.support import engines, tiny
from tests.support.engines import PROMPTS, request, same
from tests.support.trainers import pair


@pytest.mark.parametrize("options", [{}, {"shared_noise": True, "window": (1, 3)}])
def test_a_prompt_with_its_own_seed_has_the_samples_of_a_request_of_its_own(options):
    engine = engines.engine("sd35", batch_invariant=True, max_batch_size=3)
    batch = engine.generate(request("sd35", seed=np.array([11, 4]), **options))
    for group, seed in enumerate([11, 4]):
        alone = engine.generate(request("sd35", prompts=PROMPTS[group], seed=seed, **options))
        assert same(batch[batch.group == group], alone)
        assert batch[batch.group == group].seeds == alone.seeds
    assert batch.group.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("name", ["sd35", "sd"])
def test_each_step_has_its_own_eta_and_zero_makes_it_deterministic(name):
    engine, trainer = pair(name)
    batch = engine.generate(request(name, eta=[0.9, 0.6, 0, 0.3], window=(1, 4)))
    for column, eta in enumerate([0.6, 0, 0.3]):
        assert torch.equal(batch.stds[:, column], engine.generate(request(name, eta=eta)).stds[:, 1 + column])
    assert batch.stochastic.tolist() == [[True, False, True]] * 4
    log_probs, means, _ = rollout.replay(trainer, batch, moments=True)
    assert torch.equal(log_probs, batch.log_probs)
    assert torch.equal(means[:, 1], batch.latents[:, 2])
    assert same(engine.generate(request(name, eta=[0.5] * 4)), engine.generate(request(name, eta=0.5)))


@pytest.mark.parametrize("name", ["ddpm", "flux", "wan"])
def test_latents_can_be_decoded_later(name, tmp_path, monkeypatch):
    engine = engines.engine(name, 0, max_batch_size=3)
    whole = engine.generate(request(name))
    with monkeypatch.context() as patch:
        patch.setattr(type(rollout.families.family_for(tiny.make(name))), "decode", None)
        engine.generate(request(name, decode=False)).save(tmp_path / "rollout")
    bare = rollout.Rollout.load(tmp_path / "rollout")
    with pytest.raises(ValueError, match=r"decode=False.*engine\.decode"):
        bare[:1].media  # noqa: B018
    assert (bare.audio, bare.finite.all(), repr(bare).count("as latents")) == (None, True, 1)
    assert torch.equal(bare.log_probs, whole.log_probs)
    assert torch.equal(engine.decode(bare, bare.final_latents), whole.media)
    flipped = engines.engine(name).submit.decode(bare, bare.final_latents.flip(0).double().requires_grad_()).result()
    assert torch.equal(flipped, whole.media.flip(0))
    with pytest.raises(ValueError, match="with media and one made with decode=False"):
        rollout.Rollout.concat([whole, bare])


def test_each_sample_is_decoded_at_its_own_size_and_never_by_another_model():
    engine = engines.engine("flux")
    tall, wide = (engine.generate(request("flux", decode=False, height=h, width=24 - h)) for h in (16, 8))
    with pytest.raises(ValueError, match="different sizes"):
        rollout.Rollout.concat([tall, wide])
    pool = rollout.Rollout.concat([tall, engine.generate(request("flux", False, steps=2, decode=False))])
    assert engine.decode(pool, pool.final_latents).shape == (8, 16, 8, 3)
    with pytest.raises(ValueError, match=r"tensor of \[4, 8, 16\].*not \[4, 5, 8, 16\]"):
        engine.decode(tall, tall.latents)
    with pytest.raises(ValueError, match="of the family 'flux', and this engine's is 'sd3'"):
        engines.engine("sd35").decode(tall, tall.final_latents)
    with pytest.raises(ValueError, match="floating-point"):
        engine.decode(tall, tall.final_latents.byte())
    with pytest.warns(UserWarning, match="4 of 4 latents, from row 0, are non-finite"):
        engine.decode(tall, tall.final_latents * torch.nan)
    engine.sleep()
    with pytest.raises(rollout.EngineAsleep):
        engine.decode(tall, tall.final_latents)


@pytest.mark.parametrize("name", ["sd35", "sd", "wan22"])
def test_a_tail_takes_fewer_steps_and_leaves_the_window_alone(name):
    calls = []

    def count(models):
        for key in ("unet", "transformer", "transformer_2"):
            if getattr(models, key, None):
                getattr(models, key).register_forward_hook(lambda *_: calls.append(1))

    engine, trainer = pair(name, alter=count)
    ask = request(name, False, steps=10, window=(1, 3))
    whole = engine.generate(ask)
    calls.clear()
    short = engine.generate(dataclasses.replace(ask, tail_steps=2))
    assert len(calls) == 3 + 2
    assert torch.equal(short.latents, whole.latents)
    assert torch.equal(short.log_probs, whole.log_probs)
    assert torch.equal(rollout.replay(trainer, short), short.log_probs)
    assert not torch.equal(short.final_latents, whole.final_latents)


def test_a_tail_of_one_is_the_preview_of_the_clean_sample():
    batch = engines.engine("sd35").generate(request("sd35", window=(0, 2), tail_steps=1))
    x, sigma = batch.latents[:, -1], batch.sigmas[0, -1]
    torch.testing.assert_close(batch.final_latents, x - sigma * rollout.predict(tiny.make("sd35"), batch, x, sigma))


@pytest.mark.parametrize("prediction", ["flow", "epsilon"])
def test_the_tail_is_second_order_on_gaussian_data(prediction):
    """For data of deviation s, a latent's own deviation is known at every σ, and the ODE only rescales it."""
    s, errors = 0.6, []
    for steps in (16, 32):
        times = np.linspace(0.8, 0, steps + 1)
        sigmas = times if prediction == "flow" else times / np.hypot(times, 1 - times)
        alphas = tuple((1 - sigma**2, 0.0) for sigma in sigmas)
        schedule = rollout.Schedule((0,) * steps, tuple(sigmas), prediction, alphas=alphas)
        x, state = torch.tensor(np.hypot(s * schedule.signal(sigmas[0]), sigmas[0])), None
        for step, sigma in enumerate(sigmas[:-1]):
            signal = schedule.signal(sigma)
            clean, noise = (weight * x / ((signal * s) ** 2 + sigma**2) for weight in (signal * s * s, sigma))
            predicted = noise - clean if prediction == "flow" else noise
            x, state = Tail().solve(StepInfo(schedule, step, 0.0), x, predicted, state)
        errors.append(abs(x.item() - s))
    assert errors[0] / errors[1] > 3  # halving the step halves a first-order error, and quarters this one


def test_a_registered_sampler_draws_and_replays(jitter, tmp_path, monkeypatch):
    engine, trainer = pair("sd35")
    batch = engine.generate(request("sd35", sampler=jitter, window=(1, 3)))
    x, (sigma, following) = batch.latents[:, 0], batch.sigmas[0, :2]
    density = torch.distributions.Normal(x + (following - sigma) * rollout.predict(trainer, batch, x, sigma), sigma / 8)
    torch.testing.assert_close(batch.log_probs[:, 0], density.log_prob(batch.latents[:, 1]).flatten(1).mean(1))
    assert torch.equal(rollout.replay(trainer, batch), batch.log_probs)
    batch.save(tmp_path / "rollout")
    own = type(rollout.sampling.samplers.sampler_named(jitter))
    rollout.register_sampler(jitter, type("Drifting", (own,), {"mean": lambda _, info, x, v: x})())
    assert "Look first at the sampler 'jitter'" in rollout.diagnose(trainer, batch).causes[0]
    rollout.register_sampler(jitter, type("Wider", (own,), {"std": lambda _, info: info.eta})())
    with pytest.raises(ValueError, match="'jitter' is not the one that made this rollout"):
        rollout.replay(trainer, batch)
    monkeypatch.setattr(rollout.sampling.samplers, "_registered", {})
    assert torch.equal(rollout.Rollout.load(tmp_path / "rollout").stds, batch.sigmas[:, :-1] / 8)
    with pytest.raises(ValueError, match=r"unknown sampler 'jitter'.*register_sampler"):
        rollout.replay(trainer, rollout.Rollout.load(tmp_path / "rollout"))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"std": lambda _, info: 0.1}, "gives std=0.1 at step 0, where eta=0"),
        ({"std": lambda _, info: -info.eta}, "gives std=-0.5 at step 1"),
        ({"std": lambda _, info: torch.zeros(2)}, "gives std=tensor"),
        ({"mean": lambda _, info, x, v: x[0]}, r"Own\.mean must give float32 of \[4, 4, 8, 4\]"),
        ({"suits": ("noise",)}, "does not suit a flow model"),
        ({"suits": "flow"}, "`suits` must be a tuple"),
        ({"max_eta": 0.1}, "default_eta must be a number from 0 to max_eta"),
    ],
)
def test_a_faulty_sampler_is_named(jitter, members, message):
    own = type("Own", (type(rollout.sampling.samplers.sampler_named(jitter)),), members)()
    with pytest.raises(ValueError, match=message):  # noqa: PT012
        rollout.register_sampler("own", own)
        engines.engine("sd35").generate(request("sd35", sampler="own", window=(1, 3)))
    with pytest.raises(ValueError, match="'flow' is built in"):
        rollout.register_sampler("flow", own)
    with pytest.raises(TypeError, match="an instance"):
        rollout.register_sampler("own", type(own))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": [1]}, "seed has 1 entries for 2 prompts"),
        ({"seed": [1, 2.5]}, "seed must be a whole number"),
        ({"eta": [0.5] * 2, "window": (1, 3)}, "eta has 2 entries for 4 steps"),
        ({"eta": [0.5, -1, 0, 0]}, "eta must not be negative"),
        ({"eta": [0, 0, 2, 0], "sampler": "cps"}, "at most 1"),
        ({"tail_steps": 1}, "there are only 0"),
        ({"tail_steps": 3, "window": (0, 2)}, "there are only 2"),
        ({"tail_steps": 0, "window": (0, 2)}, "at least 1"),
        ({"decode": "no"}, "True or False"),
    ],
)
def test_a_bad_request_names_its_field(options, message):
    with pytest.raises(ValueError, match=message):
        engines.engine("sd35").generate(request("sd35", **options))
