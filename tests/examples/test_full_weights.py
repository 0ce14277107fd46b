"""Flow-GRPO with --full, on an engine in process."""

import diffusers
import pytest
import torch

import rollout
from examples import flow_grpo
from tests.support import engines, tiny

pytestmark = [pytest.mark.filterwarnings("error::rollout.ReplayMismatch"), pytest.mark.usefixtures("one_thread")]
FIELDS = {"steps": 4, "height": 16, "width": 8, "guidance_scale": 1.0, "inputs": {"max_sequence_length": 12}}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs it, and gives the folder that it saved."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    pipeline = tiny.make("sd35")
    for key, weight in pipeline.vae.named_parameters():
        if key.endswith("bias"):
            weight.zero_()  # or a random decoder's colours come from its biases, which no policy can change
    pipeline.save_pretrained(tmp_path / "model")

    def train(iterations, rate, dtype, output):
        flow_grpo.main(str(tmp_path / "model"), iterations, rate, dtype, FIELDS, str(tmp_path / output), full=True)
        return tmp_path / output

    return train


def test_in_bf16_each_first_replay_is_exact_and_small_steps_are_kept(train, monkeypatch):
    exact, replay = {}, rollout.replay

    def watched(model, part, steps, moments):
        replayed = replay(model, part, steps=steps, moments=moments)
        key = part.weights_version, "policy" if torch.is_grad_enabled() else "reference"
        exact.setdefault(key, torch.equal(replayed.log_probs, part.log_probs[:, [steps]]))
        return replayed

    monkeypatch.setattr(rollout, "replay", watched)
    saved = diffusers.DiffusionPipeline.from_pretrained(train(2, 1e-5, "bfloat16", "trained")).transformer
    assert exact == {(0, "reference"): True, (0, "policy"): True, (1, "reference"): False, (1, "policy"): True}
    norm = "transformer_blocks.0.attn.norm_q.weight"  # near 1, where bf16 has no step under 2e-3
    assert 0 < (saved.get_parameter(norm) - tiny.make("sd35").transformer.get_parameter(norm)).abs().max() < 1e-4


@pytest.mark.soak
def test_on_unseen_seeds_it_beats_a_run_on_the_negated_reward(train, monkeypatch):
    reward, scores = flow_grpo.reward, {}
    for sign in (1, -1):
        monkeypatch.setattr(flow_grpo, "reward", lambda *made, sign=sign: sign * reward(*made))
        with rollout.Engine(train(10, 2e-3, "float32", f"trained{sign}"), device="cpu") as engine:
            scores[sign] = reward(
                engine.generate(engines.request("sd35", False, seed=-1, group_size=16, eta=0)).media, None
            )
    gains = scores[1] - scores[-1]
    assert gains.mean() > 3 * gains.std() / len(gains) ** 0.5  # three standard errors
