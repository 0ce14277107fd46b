"""The example as users start it: under torchrun, on two ranks."""

import json
import re

import pytest

import lora
from tests.support import engines, tiny
from tests.support.pages import ROOT, with_negated_reward
from tests.support.ranks import torchrun

EXAMPLE = ROOT / "examples/accelerate_grpo.py"


def run(output, iterations, *options, script=EXAMPLE):
    """Each iteration's (version, digest, gap), and the EMA adapter's rewards at the start and the end."""
    log = torchrun(script, f"--output={output}", f"--iterations={iterations}", *options)
    rows = re.findall(r"version (\d+)  digest (\w+) .* gap (\S+)", log)
    return rows, [float(reward) for reward in re.findall(r"unseen seeds (\S+)", log)]


def guided_in_bf16(name, folder):
    tiny.make(name).save_pretrained(folder)
    inputs = engines.arguments(name)
    fields = {key: inputs.pop(key, None) for key in ("height", "width", "guidance_scale")} | {"inputs": inputs}
    sizes = [
        "--group=3",
        "--minibatch=3",
        "--accumulate=2",
        "--prompts",
        *engines.PROMPTS,
        "a",
        "b",
    ]
    return f"--model={folder}", f"--request={json.dumps(fields)}", "--mixed-precision=bf16", *sizes


@pytest.mark.slow
@pytest.mark.parametrize("control", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_it_learns_on_the_real_model_with_no_gap_and_the_opposite_from_the_negated_reward(control, tmp_path):
    rows, (before, after) = run(tmp_path, 5)
    assert [(version, gap) for version, _, gap in rows] == [(str(version), "0") for version in range(5)]
    assert after > before + 0.1  # of a reward that runs from -1 to 1
    if control:
        _, (_, negated) = run(tmp_path / "negated", 5, script=with_negated_reward(EXAMPLE, tmp_path))
        assert -negated < before < after


@pytest.mark.soak
def test_a_resumed_run_is_the_run_that_never_stopped(tmp_path):
    options = guided_in_bf16("sd3", tmp_path / "model")
    straight, rewards = run(tmp_path / "straight", 3, *options)
    assert [gap for _, _, gap in straight] == ["0"] * 3
    assert len({digest for _, digest, _ in straight}) == 3
    first, _ = run(tmp_path / "stopped", 1, *options)
    rest, resumed = run(tmp_path / "stopped", 3, *options)
    assert (first + rest, resumed[-1]) == (straight, rewards[-1])
    digests = [
        [lora.Adapter.load(tmp_path / folder / name).digest for name in ("adapter", "ema")]
        for folder in ("straight", "stopped")
    ]
    assert digests[0] == digests[1]
    assert digests[0][0] != digests[0][1]


@pytest.mark.slow
def test_ranks_share_one_group(tmp_path):
    rows, _ = run(tmp_path, 2, *guided_in_bf16("qwen", tmp_path / "model"), "--dtype=bfloat16", "--shared=1")
    assert [gap for _, _, gap in rows] == ["0"] * 2
    assert rows[0][1] != rows[1][1]
