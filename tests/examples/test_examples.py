import importlib

import pytest
import torch

import lora
import rollout
import weightsync
from tests.support import engines, tiny


@pytest.fixture(autouse=True)
def _one_thread():
    """Training amplifies rounding, so keep the runs the same on any number of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def redness(engine, name):
    media = engine.generate(engines.request(name, False, seed=-1, group_size=8, eta=0)).media
    return importlib.import_module("examples.flow_grpo").reward(media, None).mean().item()


@pytest.mark.parametrize("name", ["sd35", "flux", "qwen", "wan22"])
@pytest.mark.parametrize("example", ["flow_grpo", "diffusion_nft"])
def test_it_raises_its_reward_on_unseen_seeds(example, name, tmp_path, monkeypatch, request):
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
        "steps": 4,
        "inputs": inputs,
    }
    main = importlib.import_module(f"examples.{example}").main
    # This random decoder's colours follow its latents least of all, so the policy gradient needs longer.
    iterations, rate = (100, 5e-2) if (example, name) == ("flow_grpo", "qwen") else (40, 2e-2)
    rewards = main(str(tmp_path / "model"), iterations, rate, "float32", fields, str(tmp_path / "adapter"))

    engine = rollout.Engine(pipeline, device="cpu")
    before = redness(engine, name)
    engine.update_lora(weightsync.pack(lora.Adapter.load(tmp_path / "adapter"), version=0))
    print(f"REWARD {example} {name} {before:.4f} {redness(engine, name):.4f}")
    assert redness(engine, name) > before + 0.005
    assert sum(rewards[-3:]) > sum(rewards[:3])
