"""NaN and Inf are never silent."""

import diffusers
import pytest
import torch

import lora
import rollout
import weightsync
from tests.support import devices, engines, tiny
from tests.support.adapters import with_peft
from tests.support.engines import request
from tests.support.trainers import gradients, pair

ASK = request("sd", guided=False, window=(1, 3))


def spoiling(pipeline, path, call, row, value=torch.nan):
    """That module's call of that number, from 0, gives one bad value in that row."""
    component, _, name = path.partition(".")
    calls = []

    def spoil(module, inputs, output):
        if len(calls) == call:
            output[(row, *[0] * (output.dim() - 1))] = value
        calls.append(None)

    getattr(pipeline, component).get_submodule(name).register_forward_hook(spoil)
    return pipeline


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("path", "call", "row", "stage"),
    [
        ("unet.conv_out", 0, 2, "its latents, from denoising before step 1"),
        ("unet.conv_out", 1, 2, "its latents, from denoising step 1"),
        ("unet.conv_out", 2, 2, "its latents, from denoising step 2"),
        ("unet.conv_out", 3, 2, "its final latents, from denoising at step 3 or later"),
        ("vae.decoder.conv_out", 2, 0, "its pixels, from decoding"),
    ],
)
def test_the_warning_names_the_stage_and_finite_marks_the_sample(path, call, row, stage, value):
    engine = rollout.Engine(spoiling(tiny.make("sd"), path, call, row, value), device="cpu")
    with pytest.warns(UserWarning, match=rf"1 of 4 samples \(2\) are non-finite.*{stage}") as caught:
        batch = engine.generate(ASK)
    assert [warning.filename for warning in caught] == [__file__]
    assert batch.finite.tolist() == [True, True, False, True]
    clean = engine.generate(ASK)
    assert clean.finite.all()
    assert batch[batch.finite].media.equal(clean[[0, 1, 3]].media)


def test_a_prompts_encoding_spoils_its_group():
    pipeline = tiny.make("sd")
    (name,) = (name for name, _ in pipeline.text_encoder.named_modules() if name.endswith("final_layer_norm"))
    engine = rollout.Engine(spoiling(pipeline, f"text_encoder.{name}", 1, 0), device="cpu")
    with pytest.warns(UserWarning, match="from encoding the prompt"):
        assert engine.generate(ASK).finite.tolist() == [True, True, False, False]


def test_log_probs_that_overflow_are_marked_though_the_latents_are_finite():
    batch = engines.engine("sd").generate(ASK)
    batch.log_probs[1, 1] = -torch.inf
    with pytest.warns(UserWarning, match="its log-probs, at step 2"):
        assert rollout.runtime.pending.warn_if_non_finite(batch).finite.tolist() == [True, False, True, True]


def test_the_mark_on_pixels_survives_streams_indexing_joining_and_files(tmp_path):
    pipeline = spoiling(tiny.make("sd"), "vae.decoder.conv_out", 3, 0)
    with pytest.warns(UserWarning, match="1 of 2 samples"):
        parts = list(rollout.Engine(pipeline, device="cpu", max_batch_size=2).stream(ASK))
    rollout.Rollout.concat(parts)[[3, 0]].save(tmp_path / "batch")
    assert rollout.Rollout.load(tmp_path / "batch").finite.tolist() == [False, True]


def test_a_pipeline_with_no_family():
    parts = tiny.make("sd", time_cond_proj_dim=8).components | {"scheduler": diffusers.LCMScheduler()}
    pipeline = diffusers.LatentConsistencyModelPipeline(**parts, requires_safety_checker=False)
    engine = rollout.Engine(spoiling(pipeline, "vae.decoder.conv_out", 1, 0), device="cpu")
    with pytest.warns(UserWarning, match="the pipeline's own denoising or decoding"):
        batch = engine.generate(request("sd", guided=False))
    assert batch.finite.tolist() == [True, False, True, True]


def test_a_finite_adapter_that_overflows_float16():
    model = with_peft(tiny.make("ddpm").unet, ["conv_out"])
    for name, weight in model.named_parameters():
        weight.data.fill_(300) if "lora_" in name else None
    engine = engines.engine("ddpm", dtype="float16")
    engine.update_lora(weightsync.pack(lora.Adapter.from_peft(model), version=5))
    with pytest.warns(UserWarning, match="2 of 2 samples.* version 5.*denoising step 0"):
        assert not engine.generate(request("ddpm", steps=2)).finite.any()


def test_more_steps_read_no_more_back_from_the_device(sim):
    engine = engines.engine("sd", device=sim)

    def reads(steps):
        return devices.counted(lambda: engine.generate(request("sd", steps=steps, window=(0, 1)))).to_host_copies

    reads(2)  # the prompts are now encoded
    assert reads(2) == reads(8) > 0


def test_replay_refuses_such_samples_and_says_how_to_drop_them():
    engine, trainer = pair("ddpm")
    latents = torch.ones(4, 3, 8, 8)
    latents[1] *= 1e30
    with pytest.warns(UserWarning, match="non-finite"):
        batch = engine.generate(request("ddpm", group_size=4, inputs={"latents": latents}))
    for call in (
        lambda: rollout.replay(trainer, batch),
        lambda: rollout.replay(trainer, batch, samples=[3, 1], on_mismatch="warn"),
        lambda: rollout.predict(trainer, batch, batch.final_latents, 0.5),
    ):
        with pytest.raises(ValueError, match=r"samples \[1\] have NaN or Inf.*batch\[batch.finite\]"):
            call()
    assert rollout.replay(trainer, batch, samples=[3, 0]).equal(batch.log_probs[[3, 0]])
    assert gradients(trainer, rollout.replay(trainer, batch[batch.finite])).isfinite().all()
