import importlib
import itertools

import pytest
import torch

import lora
import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.needs import soak_unless

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]  # training amplifies rounding


@pytest.mark.parametrize(
    ("example", "name"),
    soak_unless(
        [*itertools.product(["flow_grpo", "diffusion_nft"], ["sd35", "flux", "qwen", "wan22"]), ("mix_grpo", "flux")],
        lambda _, name: name == "flux",
    ),
)
def test_on_unseen_seeds_it_beats_a_run_on_the_negated_reward(example, name, tmp_path, monkeypatch, request):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    if name == "sd35":
        request.getfixturevalue("ray")
    else:  # an engine in process has the same verbs, and starts far sooner
        monkeypatch.setattr(rollout, "launch", rollout.Engine)
    pipeline = tiny.make(name)
    for key, weight in pipeline.vae.named_parameters():
        if key.endswith("bias"):
            weight.zero_()  # or a random decoder's colours come from its biases, which no policy can change
    pipeline.vae.decoder.conv_out.weight *= 2  # and it has little contrast
    pipeline.save_pretrained(tmp_path / "model")
    inputs = engines.arguments(name, guided=False)
    fields = {key: inputs.pop(key, None) for key in ("height", "width", "guidance_scale")} | {
        "steps": 7 if example == "mix_grpo" else 4,  # room for its window to slide
        "inputs": inputs,
    }
    module = importlib.import_module(f"examples.{example}")
    reward, engine, scores = module.reward, rollout.Engine(pipeline, device="cpu"), {}
    for sign in (1, -1):
        monkeypatch.setattr(module, "reward", lambda *made, sign=sign: sign * reward(*made))
        module.main(str(tmp_path / "model"), 40, 2e-2, "float32", fields, str(tmp_path / f"adapter{sign}"))
        engine.update_lora(weightsync.pack(lora.Adapter.load(tmp_path / f"adapter{sign}"), version=1 - sign))
        scores[sign] = reward(engine.generate(engines.request(name, False, seed=-1, group_size=16, eta=0)).media, None)
    gains = scores[1] - scores[-1]
    assert gains.mean() > 3 * gains.std() / len(gains) ** 0.5  # three standard errors
