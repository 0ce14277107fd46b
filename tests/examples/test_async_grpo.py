import ast
import re
import subprocess
import sys

import pytest

import lora
import rollout
import weightsync
from examples.async_grpo import reward
from tests.support import tiny
from tests.support.cluster import require_ray
from tests.support.pages import ROOT, with_negated_reward

EXAMPLE = ROOT / "examples/async_grpo.py"


def run(script, output, *options):
    """The versions that sampled each iteration's groups."""
    command = [sys.executable, script, "--iterations=4", "--workers=2", f"--output={output}", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "ReplayMismatch" not in done.stderr
    return [ast.literal_eval(versions) for versions in re.findall(r"sampled by (\[.*\])", done.stdout)]


@pytest.mark.slow
def test_its_samples_are_at_most_one_version_old(tmp_path):
    require_ray()
    tiny.make("ddpm").save_pretrained(tmp_path / "model")
    sampled = run(EXAMPLE, tmp_path / "learned", f"--model={tmp_path / 'model'}")
    assert len(sampled) == 4
    assert {version - one for version, versions in enumerate(sampled) for one in versions} <= {0, 1}


@pytest.mark.soak
def test_it_learns_on_the_real_model_from_samples_at_most_one_version_old(tmp_path):
    require_ray()
    sampled = run(EXAMPLE, tmp_path / "learned")
    lags = {version - one for version, versions in enumerate(sampled) for one in versions}
    assert (len(sampled), lags) == (4, {0, 1})

    run(with_negated_reward(EXAMPLE, tmp_path), tmp_path / "negated")
    engine, scores = rollout.Engine("google/ddpm-cifar10-32", device="cpu"), []
    for name in ("negated", None, "learned"):
        if name:
            engine.update_lora(weightsync.pack(lora.Adapter.load(tmp_path / name), version=0, name=name))
        unseen = rollout.Request(group_size=8, steps=4, seed=-1, window=(0, 0), adapter=name)
        scores.append(reward(engine.generate(unseen).media).mean().item())
    assert scores[0] < scores[1] < scores[2]
