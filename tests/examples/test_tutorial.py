"""The tutorial's program, as its page gives it."""

import diffusers
import peft
import pytest
import torch

import lora
from tests.support.pages import ON_THE_CPU, ROOT, blocks, save_tiny_models, substituted

SETTINGS, *PROGRAM, LOADING, GPU_SETTINGS, GPU_LOADING = blocks(ROOT / "docs/tutorial.md", "python")

pytestmark = pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "error:.*the same digest")


@pytest.fixture(autouse=True)
def _on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)


def run(*parts):
    names = {}
    exec(substituted("\n".join(parts), ON_THE_CPU), names)
    return names


@pytest.mark.slow
def test_the_first_half_trains_an_adapter_that_diffusers_loads(tmp_path):
    run(SETTINGS, 'iterations, sampling["group_size"] = 2, 2', *PROGRAM)
    loaded = run(LOADING)["pipeline"].unet.state_dict()
    base = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32").unet.state_dict()
    changed = [name for name, weight in base.items() if not weight.equal(loaded[name])]
    assert len(changed) == len(lora.Adapter.load("car-adapter").ranks)
    assert {file.name for file in tmp_path.glob("*.png")} == {"pictures.png", "reward.png", "car.png"}


@pytest.mark.slow
def test_the_second_half_trains_an_adapter_that_diffusers_loads():
    save_tiny_models(GPU_SETTINGS)
    trained = run(SETTINGS, GPU_SETTINGS, 'iterations, sampling["group_size"] = 2, 2', *PROGRAM)["model"]
    loaded = peft.get_peft_model_state_dict(run(GPU_LOADING)["pipeline"].transformer, adapter_name="default_0")
    expected = peft.get_peft_model_state_dict(trained)
    assert all(weight.any() for weight in expected.values())
    torch.testing.assert_close(list(loaded.values()), [weight.bfloat16() for weight in expected.values()])


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_whole_first_half_raises_the_reward_on_unseen_seeds():
    names = run(SETTINGS, *PROGRAM)
    gains = names["reward"](names["after"]) - names["reward"](names["before"])
    assert gains.mean() > 3 * gains.std() / len(gains) ** 0.5  # three standard errors
