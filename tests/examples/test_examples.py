import importlib
import itertools

import pytest
import torch

import lora
import rollout
import weightsync
from tests.support import engines, tiny

pytestmark = pytest.mark.usefixtures("one_thread")  # training amplifies rounding


@pytest.fixture
def prepared(tmp_path, monkeypatch, request):
    """Gives a tiny pipeline, an example's module, and a function that runs it on that and loads its adapter."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)

    def prepare(example, name):
        if (example, name) == ("diffusion_nft", "sd35"):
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

        def train(iterations, output):
            module.main(str(tmp_path / "model"), iterations, 2e-2, "float32", fields, str(tmp_path / output))
            return lora.Adapter.load(tmp_path / output)

        return pipeline, module, train

    return prepare


@pytest.mark.slow
@pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "error:.*the same digest")
@pytest.mark.parametrize("example", ["flow_grpo", "diffusion_nft", "mix_grpo"])
def test_a_short_run_saves_an_adapter_that_changes_the_samples(example, prepared):
    pipeline, _, train = prepared(example, "flux")
    engine, ask = rollout.Engine(pipeline, device="cpu"), engines.request("flux", False)
    before = engine.generate(ask)
    engine.update_lora(weightsync.pack(train(3, "adapter"), version=0))
    assert not engine.generate(ask).final_latents.equal(before.final_latents)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("example", "name"),
    [*itertools.product(["flow_grpo", "diffusion_nft"], ["sd35", "flux", "qwen", "wan22"]), ("mix_grpo", "flux")],
)
def test_on_unseen_seeds_it_beats_a_run_on_the_negated_reward(example, name, prepared, monkeypatch):
    pipeline, module, train = prepared(example, name)
    reward, engine, scores = module.reward, rollout.Engine(pipeline, device="cpu"), {}
    for sign in (1, -1):
        monkeypatch.setattr(module, "reward", lambda *made, sign=sign: sign * reward(*made))
        engine.update_lora(weightsync.pack(train(40, f"adapter{sign}"), version=1 - sign))
        scores[sign] = reward(engine.generate(engines.request(name, False, seed=-1, group_size=16, eta=0)).media, None)
    gains = scores[1] - scores[-1]
    assert gains.mean() > 3 * gains.std() / len(gains) ** 0.5  # three standard errors
