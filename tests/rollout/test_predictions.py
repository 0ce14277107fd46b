"""The sampler's own predictions, in a rollout and from the trainer."""

import copy
import dataclasses
import pickle

import diffusers
import pytest
import torch

import rollout
from rollout.sampling.samplers import Dpm2, StepInfo
from tests.support import engines, tiny
from tests.support.engines import request, same
from tests.support.needs import soak_unless
from tests.support.trainers import MODES, families_in_modes, gradients, pair, trained


def asking(name, guided=True, **options):
    return request(name, guided, keep_predictions=True, **options)


def assert_the_trainer_has_them(trainer, batch):
    assert batch.predictions.dtype == torch.float32
    assert batch.predictions.shape == batch.latents[:, 1:].shape
    replayed = rollout.replay(trainer, batch, moments=True)
    assert torch.equal(replayed.predictions.cpu(), batch.predictions)
    for column in range(batch.log_probs.shape[1]):
        predicted = rollout.predict(trainer, batch, batch.latents[:, column], batch.sigmas[:, column])
        assert torch.equal(predicted.cpu(), batch.predictions[:, column])
    return replayed


@pytest.mark.parametrize(("name", "mode"), families_in_modes("float32", "bf16", "autocast", every_family_in=["bf16"]))
def test_each_familys_predictions_are_the_trainers_bit_for_bit(name, mode):
    engine, trainer = pair(name, max_batch_size=3, **MODES[mode])
    batch = engine.generate(asking(name, steps=3, window=(1, 3), eta=0, decode=False))
    assert gradients(trainer, assert_the_trainer_has_them(trainer, batch).predictions).any()


def test_a_flow_models_are_the_velocity_between_the_latents():
    batch = engines.engine("sd35").generate(asking("sd35", eta=0, window=(1, 4)))
    moves = batch.predictions * batch.sigmas.diff(dim=1)[..., None, None, None]
    assert torch.equal(batch.latents[:, :-1] + moves, batch.latents[:, 1:])


def test_a_noise_models_are_what_the_stock_pipeline_gives_its_scheduler(monkeypatch):
    pipeline, given = tiny.make("sd"), []
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    with rollout.Engine(copy.deepcopy(pipeline), device="cpu") as engine:
        batch = engine.generate(asking("sd", eta=0, group_size=1))
    step = pipeline.scheduler.step
    monkeypatch.setattr(pipeline.scheduler, "step", lambda *args, **kw: given.append(args[0]) or step(*args, **kw))
    arguments = engines.arguments("sd") | {"negative_prompt": ["blurry"] * 2, "output_type": "latent"}
    pipeline(engines.PROMPTS, num_inference_steps=4, latents=batch.latents[:, 0], **arguments)
    torch.testing.assert_close(batch.predictions, torch.stack(given, dim=1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", soak_unless(["sd35", "sd"], "sd35".__eq__))
@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({}, {}),
        ({}, {"window": (0, 0)}),
        ({}, {"window": (1, 3), "shared_noise": True, "tail_steps": 1}),
        ({}, {"window": (1, 4), "sampler": "dpm2", "shared_noise": True}),
        ({"shortcuts": ["fold", "cache"]}, {"steps": 20, "window": (8, 10)}),
    ],
)
def test_keeping_them_changes_no_sample(name, options, fields):
    engine, trainer = pair(name, max_batch_size=3, **options)
    batch = engine.generate(asking(name, **fields))
    assert same(batch, engine.generate(request(name, **fields)))
    assert_the_trainer_has_them(trainer, batch)


def test_they_are_exact_on_the_device(device):
    engine, trainer = pair("ddpm", device=device)
    batch = engine.generate(asking("ddpm", sampler="dpm2", window=(1, 3)))
    assert batch.predictions.device.type == "cpu"
    assert assert_the_trainer_has_them(trainer, batch).predictions.device == torch.device(device)


def test_without_invariance_they_replay_in_the_engines_batches():
    engine, trainer = pair("sd35", max_batch_size=3, batch_invariant=False)
    batch = engine.generate(asking("sd35", shared_noise=True, window=(1, 3)))
    assert torch.equal(rollout.replay(trainer, batch, moments=True).predictions, batch.predictions)


def test_moments_have_them_for_any_samples_and_steps_and_unpack_into_three():
    engine, trainer = pair("sd35")
    kept, plain = engine.generate(asking("sd35")), engine.generate(request("sd35"))
    rows, steps = torch.tensor([3, 0, 2]), torch.tensor([[2, 0], [1, 1], [3, 2]])
    with torch.no_grad():
        replayed = rollout.replay(trainer, plain, samples=rows, steps=steps, moments=True)
    for found in (replayed, copy.copy(replayed), pickle.loads(pickle.dumps(replayed))):
        log_probs, _, stds = found
        assert torch.equal(log_probs, kept.log_probs[rows[:, None], steps])
        assert torch.equal(stds, kept.stds[rows[:, None], steps])
        assert torch.equal(found.predictions, kept.predictions[rows[:, None], steps])
    with pytest.raises(ValueError, match="keep_predictions=True"):
        plain.predictions  # noqa: B018


@pytest.mark.parametrize("name", ["sd35", "sd"])
def test_a_solvers_means_are_where_the_trainer_would_have_stepped_after_the_same_history(name):
    engine, trainer = pair(name)
    batch = engine.generate(asking(name, sampler="dpm2"))
    log_probs, means, stds = assert_the_trainer_has_them(trainer, batch)
    assert (log_probs.any(), stds.any(), means.equal(batch.latents[:, 1:])) == (False, False, True)
    with torch.no_grad():
        for weight in trained(trainer):
            weight *= 2
    moved = rollout.replay(trainer, batch, moments=True)
    assert gradients(trainer, moved.means).any()
    solver, history = Dpm2(), None
    for step in range(4):
        info, latents = StepInfo(batch.schedules[0], step, 0.0), batch.latents[:, step]
        expected, _ = solver.solve(info, latents, moved.predictions[:, step], history)
        torch.testing.assert_close(moved.means[:, step], expected, rtol=1e-5, atol=1e-5)
        assert not torch.allclose(expected, means[:, step], rtol=1e-5, atol=1e-5)
        _, history = solver.solve(info, latents, batch.predictions[:, step], history)
    with pytest.raises(ValueError, match=r"no density.*keep_predictions=True"):
        rollout.replay(trainer, engine.generate(request(name, sampler="dpm2")), moments=True)


@pytest.mark.parametrize("fields", [{"eta": 0}, {"sampler": "dpm2"}])
def test_a_trainer_that_differs_is_caught_though_there_are_no_log_probs(fields):
    engine, trainer = pair("sd35")
    batch = engine.generate(asking("sd35", **fields))
    assert rollout.diagnose(trainer, batch).gap == 0
    trainer.transformer.proj_out.weight.data *= 1.1
    with pytest.raises(rollout.ReplayMismatch, match=r"(?s)its predictions differ.*proj_out"):
        rollout.replay(trainer, batch, moments=True)
    assert "proj_out" in str(rollout.diagnose(trainer, batch))


@pytest.mark.parametrize("fields", [{"eta": 0}, {"sampler": "dpm2"}])
def test_a_branch_keeps_them_as_its_parent_did(fields):
    engine = engines.engine("sd35")
    parent = engine.generate(asking("sd35", window=(1, 4), **fields))
    assert torch.equal(engine.generate(parent.branch(1, seed=0)).predictions, parent.predictions[:, 1:])
    assert torch.equal(engine.decode(parent, parent.final_latents), parent.media)
    assert not engine.generate(request("sd35", **fields)).branch(1, seed=0).keep_predictions


def test_they_follow_their_samples_and_shorter_windows_are_padded_with_zeros(tmp_path):
    engine, trainer = pair("sd35", max_batch_size=3)
    ask = asking("sd35", window=(0, 3))
    long, short = engine.generate(ask), engine.generate(dataclasses.replace(ask, window=(2, 3), seed=1))
    assert torch.equal(torch.cat([part.predictions for part in engine.stream(ask)]), long.predictions)
    assert torch.equal(long.batches()[1].predictions, long.predictions[3:])
    rollout.Rollout.concat([short[[2, 0]], long]).save(tmp_path / "pool")
    pool = rollout.Rollout.load(tmp_path / "pool")
    assert torch.equal(pool.predictions[2:], long.predictions)
    assert torch.equal(pool.predictions[:2, :1], short.predictions[[2, 0]])
    assert not pool.predictions[:2, 1:].any()
    assert torch.equal(rollout.replay(trainer, pool, moments=True).predictions, pool.predictions)
    with pytest.raises(ValueError, match="keep_predictions=True and one without"):
        rollout.Rollout.concat([engine.generate(request("sd35")), long])


def test_a_sample_with_a_non_finite_prediction_is_not_finite():
    batch = engines.engine("ddpm").generate(asking("ddpm"))
    batch.predictions[1, 2, 0, 0, 0] = torch.inf
    assert batch.finite.tolist() == [True, False]
