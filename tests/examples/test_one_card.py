"""The flow examples on a simulated card that two processes share, each with a caching allocator of its own."""

import functools
import importlib

import diffusers
import pytest
import torch

import lora
import rollout
from tests.support import devices, tiny

pytestmark = pytest.mark.slow


def on_card(card, folder):
    from tests.support import simdevice

    simdevice.start_caching(card)
    return diffusers.DiffusionPipeline.from_pretrained(folder)


@pytest.fixture
def run(sim, ray, tmp_path, monkeypatch):
    """Three iterations of an example, on a card that holds one and a half times the denoiser."""
    pipeline = tiny.make("qwen", num_layers=4, num_attention_heads=32)
    pipeline.save_pretrained(tmp_path / "model")
    capacity = int(1.5 * sum(weight.nbytes for weight in pipeline.transformer.parameters()))
    card, launch = devices.sim().new_card(tmp_path / "card", capacity), rollout.launch
    monkeypatch.setattr(
        rollout,
        "launch",
        lambda model, **options: launch(functools.partial(on_card, card, model), device="sim:0", **options),
    )

    def run(example):
        fields = {"steps": 3, "height": 32, "width": 32, "inputs": {"max_sequence_length": 4}}
        with devices.sim().caching(card):
            importlib.import_module(f"examples.{example}").main(
                str(tmp_path / "model"), 3, 1e-2, "float32", fields, str(tmp_path / "adapter")
            )
        return lora.Adapter.load(tmp_path / "adapter")

    return run


@pytest.mark.filterwarnings("error::rollout.ReplayMismatch", "error:.*the same digest")
@pytest.mark.parametrize("example", ["flow_grpo", pytest.param("diffusion_nft", marks=pytest.mark.soak)])
def test_it_fits_where_the_two_models_do_not(run, example):
    assert len(run(example).ranks) == 17  # it has trained, or a push would have warned of the same digest


@pytest.mark.soak
def test_it_would_not_fit_if_the_trainer_kept_its_cache(run, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    with pytest.raises(torch.OutOfMemoryError):
        run("flow_grpo")
