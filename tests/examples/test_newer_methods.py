import importlib
import math

import pytest
import torch

import lora
import rollout
import weightsync
from examples import diffusion_art, scouting
from rollout.sampling.samplers import Flow, StepInfo
from rollout.sampling.schedule import Schedule
from tests.support import engines, tiny
from tests.support.adapters import trainer_for

pytestmark = pytest.mark.usefixtures("one_thread")  # training amplifies rounding
EXAMPLES = ["diffusion_art", "scouting"]


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    """Gives an example's module, and a function that runs it on a tiny pipeline and then samples unseen seeds."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)

    def prepare(example, name):
        pipeline = tiny.make(name)
        if name != "ddpm":
            for key, weight in pipeline.vae.named_parameters():
                if key.endswith("bias"):
                    weight.zero_()  # or a random decoder's colours come from its biases, which no policy can change
        pipeline.save_pretrained(tmp_path / "model")
        inputs = engines.arguments(name, guided=False)
        fields = {key: inputs.pop(key, None) for key in ("height", "width", "guidance_scale")}
        fields |= {"steps": 5, "inputs": inputs}
        module = importlib.import_module(f"examples.{example}")

        def trained(iterations, output):
            module.main(str(tmp_path / "model"), iterations, 1e-2, "float32", fields, str(tmp_path / output))
            with rollout.Engine(str(tmp_path / "model"), device="cpu") as engine:
                engine.update_lora(weightsync.pack(lora.Adapter.load(tmp_path / output), version=0))
                return engine.generate(engines.request(name, False, seed=-1, group_size=16, steps=5, eta=0))

        return module, trained

    return prepare


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "error:.*the same digest")
@pytest.mark.parametrize("name", ["flux", "ddpm"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_short_run_saves_an_adapter_that_changes_the_samples(example, name, prepared):
    _, trained = prepared(example, name)
    before, after = trained(0, "before"), trained(2, "after")
    assert after.finite.all()
    assert not after.final_latents.equal(before.final_latents)


@pytest.mark.soak
@pytest.mark.parametrize("name", ["sd35", "flux", "ddpm"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_on_unseen_seeds_it_beats_a_run_on_the_negated_reward(example, name, prepared, monkeypatch):
    module, trained = prepared(example, name)
    reward, scores = module.reward, {}
    for sign in (1, -1):
        monkeypatch.setattr(module, "reward", lambda *made, sign=sign: sign * reward(*made))
        scores[sign] = reward(trained(15, f"adapter{sign}").media, None)
    gains = scores[1] - scores[-1]
    assert gains.mean() > 3 * gains.std() / len(gains) ** 0.5  # three standard errors


def test_the_guidance_is_each_groups_own_covariance_and_nothing_for_a_tie(monkeypatch):
    monkeypatch.setattr(diffusion_art, "GROUP", 2)
    clean = torch.randn(6, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    found = diffusion_art.guidance(torch.tensor([0.0, 5.0, 0.3, 0.1, 2.0, 2.0]), clean)
    for rows, better in (([0, 1], clean[1] - clean[0]), ([2, 3], clean[2] - clean[3])):
        torch.testing.assert_close(found[rows], (better * math.sqrt(48) / better.norm()).expand(2, -1, -1, -1))
    assert not found[4:].any()


def test_the_trust_region_measures_the_kl_of_flow_grpos_step():
    info = StepInfo(Schedule((1000, 700, 400), (1.0, 0.7, 0.4, 0.0)), 2, diffusion_art.NOISE)
    latents, old, drift = torch.randn(3, 2, 48, generator=torch.Generator().manual_seed(0))
    steps = [torch.distributions.Normal(Flow().mean(info, latents, v), Flow().std(info)) for v in (old + drift, old)]
    torch.testing.assert_close(
        diffusion_art.divergence(drift, 0.4, 0.4), torch.distributions.kl_divergence(*steps).mean(1)
    )


def test_the_trust_region_stops_only_a_move_outward_from_beyond_its_edge(monkeypatch):
    with engines.engine("flux") as engine:
        batch = engine.generate(engines.request("flux", False, eta=0, keep_predictions=True, adapter=None))
    moved = tiny.make("flux")
    trainer_for(moved)
    with torch.no_grad():
        drift = rollout.predict(moved, batch, batch.latents[:, 1], batch.sigmas[:, 1]) - batch.predictions[:, 1]
    t, following = batch.sigmas[0, 1:3].tolist()
    distances = diffusion_art.divergence(drift.flatten(1), t, t - following)
    outward, back = batch.with_columns(guidance=-2 * drift), batch.with_columns(guidance=2 * drift)
    monkeypatch.setattr(diffusion_art, "TRUST", distances.min() / 2)
    assert diffusion_art.loss(moved, outward, 1) == 0
    assert diffusion_art.loss(moved, back, 1) > 0
    monkeypatch.setattr(diffusion_art, "TRUST", distances.max() * 2)
    assert diffusion_art.loss(moved, outward, 1) > 0


def test_scouts_that_take_every_step_find_each_groups_true_extremes():
    request = engines.request("flux", False, group_size=7, steps=scouting.SCOUT_STEPS, eta=0)
    with engines.engine("flux") as engine:
        everything, kept = engine.generate(request), scouting.extremes(engine, request)
    expected = scouting.reward(everything.media, None).view(2, 7).sort(1).values[:, [0, 1, 5, 6]]
    assert scouting.reward(kept.media, None).view(2, 4).sort(1).values.equal(expected)
