"""The flow examples on a simulated card with a caching allocator, in one process and in two."""

import functools
import importlib

import diffusers
import pytest
import torch

import lora
import rollout
from examples import flow_grpo
from tests.support import devices, tiny

pytestmark = pytest.mark.slow
FIELDS = {"steps": 3, "height": 32, "width": 32, "inputs": {"max_sequence_length": 4}}


def on_card(card, folder):
    from tests.support import simdevice

    simdevice.start_caching(card)
    return diffusers.DiffusionPipeline.from_pretrained(folder)


@pytest.fixture
def denoiser_bytes(tmp_path):
    """The size of the denoiser of a pipeline that is saved for the example."""
    pipeline = tiny.make("qwen", num_layers=4, num_attention_heads=32)
    pipeline.save_pretrained(tmp_path / "model")
    return sum(weight.nbytes for weight in pipeline.transformer.parameters())


@pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "error:.*the same digest")
def test_flow_grpo_holds_one_denoiser_and_never_uploads_it_again(sim, denoiser_bytes, tmp_path, monkeypatch):
    uploaded, reward = [], flow_grpo.reward

    def counting(*made):
        uploaded.append(devices.sim().counters().to_device_bytes)
        return reward(*made)

    def run():
        with devices.room_for(int(1.25 * denoiser_bytes)):
            flow_grpo.main(str(tmp_path / "model"), 4, 1e-2, "float32", FIELDS, str(tmp_path / "adapter"))

    monkeypatch.setattr(flow_grpo, "reward", counting)
    run()
    # The first replay also uploads the random operands of batch invariance's trials, so count from after it.
    assert max(torch.tensor(uploaded[1:]).diff()) < denoiser_bytes / 10
    monkeypatch.setattr(rollout.backends.diffusers.shared_base, "_is_plain", lambda tensor: False)
    with pytest.raises(torch.OutOfMemoryError):  # so it is sharing that makes it fit
        run()


@pytest.fixture
def run(sim, ray, denoiser_bytes, tmp_path, monkeypatch):
    """Three iterations of an example on Ray, on a card that holds one and a half times the denoiser."""
    capacity = int(1.5 * denoiser_bytes)
    card, launch = devices.sim().new_card(tmp_path / "card", capacity), rollout.launch
    monkeypatch.setattr(
        rollout,
        "launch",
        lambda model, **options: launch(functools.partial(on_card, card, model), device="sim:0", **options),
    )

    def run(example):
        with devices.sim().caching(card):
            importlib.import_module(f"examples.{example}").main(
                str(tmp_path / "model"), 3, 1e-2, "float32", FIELDS, str(tmp_path / "adapter")
            )
        return lora.Adapter.load(tmp_path / "adapter")

    return run


@pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "error:.*the same digest")
def test_it_fits_where_the_two_models_do_not(run):
    assert len(run("diffusion_nft").ranks) == 17  # it has trained, or a push would have warned of the same digest


@pytest.mark.soak
def test_it_would_not_fit_if_the_trainer_kept_its_cache(run, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    with pytest.raises(torch.OutOfMemoryError):
        run("diffusion_nft")
