"""The Ray job: its resume, its turns on a simulated card, and a real run that is killed."""

import contextlib
import functools
import itertools
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import transformers

import lora
import rollout
from examples import ray_job
from tests.support import devices, tiny
from tests.support.adapters import adapter_for, net
from tests.support.cluster import require_ray
from tests.support.pages import ROOT


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(count):
    """The job ends after that many of its operations on files. A write or a deletion is left half done."""
    calls, save, delete, rename = itertools.count(), torch.save, shutil.rmtree, Path.rename

    def failing(function, halfway):
        def call(*args, **kwargs):
            if next(calls) == count:
                halfway(*args)
                raise Killed
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lora.Adapter, "save", failing(lora.Adapter.save, lambda _, to: to.mkdir(parents=True)))
        patch.setattr(torch, "save", failing(save, lambda _, path: path.write_bytes(b"PK")))
        patch.setattr(shutil, "rmtree", failing(delete, lambda path: (path / "trainer.pt").unlink(missing_ok=True)))
        patch.setattr(Path, "rename", failing(rename, lambda *_: None))
        with pytest.raises(Killed):
            yield


@pytest.mark.parametrize(("count", "survivor"), [(0, 9), (1, 9), (2, 9), (3, 9), (4, 10)])
def test_a_kill_at_any_point_of_a_save_leaves_one_versions_trainer_and_ema(count, survivor, tmp_path):
    def state(version):
        trainer = {"weights": torch.nn.ParameterList([torch.tensor(float(version))])}
        return trainer, adapter_for(net(), seed=version)

    ray_job.save(tmp_path, 9, *state(9))
    with killed_after(count):
        ray_job.save(tmp_path, 10, *state(10))
    trainer, untrained = state(0)
    version, ema = ray_job.resume(tmp_path, trainer, untrained)
    assert (version, trainer["weights"][0].item(), ema.digest) == (survivor, survivor, state(survivor)[1].digest)
    ray_job.save(tmp_path, survivor + 1, *state(survivor + 1))
    assert [path.name for path in tmp_path.iterdir()] == [f"version.{survivor + 1}"]


@pytest.fixture
def models(tmp_path):
    """The folders of a tiny pipeline, and of a classifier that is several times as large."""
    tiny.make("ddpm").save_pretrained(tmp_path / "model")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 16, 2048], depths=[1] * 4, num_labels=1000)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "reward")
    return str(tmp_path / "model"), str(tmp_path / "reward")


def assert_same_checkpoint(one, other):
    assert lora.Adapter.load(one / "ema").digest == lora.Adapter.load(other / "ema").digest
    first, second = (torch.load(folder / "trainer.pt") for folder in (one, other))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["optimiser"]["state"], second["optimiser"]["state"], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "error:.*the same digest")
def test_a_resumed_run_equals_an_unbroken_one(ray, models, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    save = ray_job.save

    def save_and_copy(output, version, *state):
        save(output, version, *state)
        if version == 2:
            shutil.copytree(output, tmp_path / "resumed")  # as a kill in the next iteration would leave it

    monkeypatch.setattr(ray_job, "save", save_and_copy)
    printed = {}
    for run in ("unbroken", "resumed"):
        ray_job.main(*models, 4, 1, tmp_path / run)
        printed[run] = re.findall(r"^version .*", capsys.readouterr().out, re.MULTILINE)
    assert [line.split()[1] for line in printed["unbroken"]] == list("001234")
    assert printed["resumed"] == printed["unbroken"][3:]
    assert_same_checkpoint(tmp_path / "resumed/version.4", tmp_path / "unbroken/version.4")


def on_card(card, folder):
    devices.sim().start_caching(card)
    return diffusers.DiffusionPipeline.from_pretrained(folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "error:.*the same digest")
def test_the_reward_models_and_the_trainer_take_turns_on_the_card(sim, ray, models, tmp_path, monkeypatch):
    card = devices.sim().new_card(tmp_path / "card", 1 << 30)
    launch, replay, stream, scorer = rollout.launch, rollout.replay, rollout.EngineGroup.stream, ray_job.Scorer
    used = {"sampling": [], "training": []}
    trainers = []

    class OnCard(scorer):
        def __init__(self, model):
            devices.sim().start_caching(card)
            super().__init__(model)

    def note(turn):
        used[turn].append(struct.unpack("qq", card.read_bytes())[1])

    def streaming(engine, request):
        note("sampling")
        assert all(trainer.conv_in.weight.is_cpu for trainer in trainers)
        return stream(engine, request)

    def replaying(unet, part):
        if unet.conv_in.weight.device.type == "sim" and part.seeds[0][2] == 0:  # before a step's activations
            note("training")
        trainers.append(unet)
        return replay(unet, part)

    monkeypatch.setattr(ray_job, "Scorer", OnCard)
    monkeypatch.setattr(rollout.EngineGroup, "stream", streaming)
    monkeypatch.setattr(rollout, "replay", replaying)
    monkeypatch.setattr(
        rollout, "launch", lambda model, **given: launch(functools.partial(on_card, card, model), device=sim, **given)
    )
    with devices.sim().caching(card):
        ray_job.main(*models, 2, 2, tmp_path / "output")
    classifier = transformers.AutoModelForImageClassification.from_pretrained(models[1])
    size = sum(weight.nbytes for weight in classifier.parameters())
    assert [len(readings) for readings in used.values()] == [4, 2]
    assert max(used["training"]) < size < min(used["sampling"]) / 2


@pytest.mark.soak
@pytest.mark.timeout(2400)
def test_on_the_real_models_it_learns_through_a_kill(tmp_path):
    require_ray()
    command = [sys.executable, ROOT / "examples/ray_job.py", f"--output={tmp_path}"]
    before = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            before += re.findall(r"^version .*", line)
            if line.startswith("version 5 "):
                job.kill()
                break
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    after = re.findall(r"^version .*", done.stdout, re.MULTILINE)
    print(*before, *after, sep="\n")
    assert after[0] == before[-1]  # the iteration that was cut short is sampled again
    assert float(after[-1].split()[-1]) > float(before[0].split()[-1]) + 1
