import importlib

import pytest
import torch

import lora
import rollout
import weightsync
from tests.support import engines, tiny
from tests.support.cluster import private_ray


def redness(engine, name):
    media = engine.generate(engines.request(name, False, seed=-1, group_size=8, eta=0)).media
    return importlib.import_module("examples.flow_grpo").reward(media, None).mean().item()


@pytest.mark.parametrize("name", ["sd35", "flux", "qwen", "wan22"])
@pytest.mark.parametrize("example", ["flow_grpo", "diffusion_nft"])
def test_it_raises_its_reward_on_unseen_seeds(example, name, tmp_path, monkeypatch, request):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    if name == "sd35":
        request.addfinalizer((ray := private_ray()).__enter__() and (lambda: ray.__exit__(None, None, None)))
    else:  # an engine in process has the same verbs, and starts far sooner
        monkeypatch.setattr(rollout, "launch", rollout.Engine)
    tiny.make(name).save_pretrained(tmp_path / "model")
    inputs = engines.arguments(name, guided=False)
    fields = {key: inputs.pop(key, None) for key in ("height", "width", "guidance_scale")} | {
        "steps": 4,
        "inputs": inputs,
    }
    main = importlib.import_module(f"examples.{example}").main
    rewards = main(str(tmp_path / "model"), 12, 2e-2, "float32", fields, str(tmp_path / "adapter"))

    engine = engines.engine(name)
    before = redness(engine, name)
    engine.update_lora(weightsync.pack(lora.Adapter.load(tmp_path / "adapter"), version=0))
    print(f"REWARD {example} {name} {before:.4f} {redness(engine, name):.4f}")
    assert redness(engine, name) > before + 0.005
    assert sum(rewards[-3:]) > sum(rewards[:3])
