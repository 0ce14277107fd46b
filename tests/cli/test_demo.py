import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import lora
from tests.support import tiny
from tests.support.cluster import require_ray

ROOT = Path(__file__).parents[2]


def demo(*options, command=(sys.executable, "-m", "rollout.cli.main"), **settings):
    require_ray()
    done = subprocess.run([*command, "demo", *map(str, options)], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


NEGATED = """
import sys
from rollout.cli import demo, main
reward = demo.reward
demo.reward = lambda media: -reward(media)
sys.exit(main.main(sys.argv[1:]))
"""


def rewards(printed):
    return map(float, re.search(r"unseen seeds: (\S+) before, (\S+) after", printed).groups())


@pytest.mark.slow
def test_it_learns_on_real_weights_with_exact_log_probs_and_the_opposite_from_the_negated_reward(tmp_path):
    printed = demo("--output", tmp_path, "--iterations", 5)
    before, after = rewards(printed)
    assert after > before + 0.2
    _, negated = rewards(
        demo("--output", tmp_path / "negated", "--iterations", 5, command=(sys.executable, "-c", NEGATED))
    )
    assert -negated < before < after
    assert "and the trainer's: 0\n" in printed
    assert len(re.findall(r"reward .* version \d .*generate .*sleep .*train .*publish .*update .*wake", printed)) == 5
    assert set(lora.Adapter.load(tmp_path / "adapter").ranks.values()) == {4}
    assert all(Image.open(tmp_path / name).width > 500 for name in ("reward.png", "before_after.png"))


@pytest.fixture
def installed(tmp_path):
    """The command from a built wheel, with the source tree out of reach."""
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests", "lorasync-*")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", tmp_path, source], check=True
    )
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-index", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True
    )
    shutil.rmtree(source)
    files = {path.relative_to(tmp_path / "site") for path in (tmp_path / "site").rglob("*.py")}
    assert files == {
        path.relative_to(ROOT)
        for name in ("lora", "rollout", "sleepwake", "weightsync")
        for path in (ROOT / name).rglob("*.py")
    }
    return {
        "command": [tmp_path / "site/bin/lorasync"],
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""},  # CUDA's gradients vary
        "cwd": tmp_path,
    }


@pytest.mark.slow
def test_from_a_wheel_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, installed):
    tiny.make("ddpm").save_pretrained(tmp_path / "model")
    demo("--model", "model", "--iterations", 4, "--output", "whole", **installed)
    demo("--model", "model", "--iterations", 2, **installed)
    half = lora.Adapter.load(tmp_path / "lorasync-demo/adapter").digest
    assert "after iteration 2" in demo("--model", "model", "--iterations", 4, **installed)
    resumed, whole = (lora.Adapter.load(tmp_path / name / "adapter").digest for name in ("lorasync-demo", "whole"))
    assert resumed == whole != half
