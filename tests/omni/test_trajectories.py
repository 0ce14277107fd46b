"""Trajectories from the real engine, beside the diffusers back end's and scored by a PEFT trainer."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import rollout
import weightsync
from rollout.omni import WORKER_EXTENSION, Workers
from rollout.omni.extension import Extension
from rollout.omni.models import outline_of
from rollout.omni.recording import ORDER, Recorder
from tests.support import engines, tiny
from tests.support.adapters import trainer_for
from tests.support.cluster import require_loopback
from tests.support.omni_weights import check_weights, shifted
from tests.support.trajectories import ROUNDING, check_trajectories, gap

OPTIONS = {"dtype": "float32", "enforce_eager": True}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """With no warm-up, whose picture is too large for these models."""
    require_loopback()
    monkeypatch.setattr("vllm_omni.diffusion.diffusion_engine.DiffusionEngine.run_startup_warmup", lambda _: None)

    def save(name):
        tiny.make(name).save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("name", ["sd35", "flux"])
def test_each_family_samples_as_on_the_diffusers_back_end(name, saved, tmp_path, jitter):
    with rollout.Engine(saved(name), backend="vllm-omni", **OPTIONS) as engine:
        trainer = check_trajectories(engine, name)
        batch = engine.generate(engines.request(name, sampler="flow"))
        batch.save(tmp_path / "rollout")
        assert gap(trainer, rollout.Rollout.load(tmp_path / "rollout")) < ROUNDING

        embeddings = {key: one[None].double() for key, one in batch.conditioning[0].items()}
        inputs = embeddings | {"negative_prompt": None}
        embedded = engine.generate(engines.request(name, sampler="flow", prompts=None, inputs=inputs))
        torch.testing.assert_close(embedded.latents, batch.latents[:2])

        with pytest.raises(ValueError, match="prompt_2 would be ignored: vLLM-Omni's"):
            engine.generate(engines.request(name, sampler="flow", inputs={"prompt_2": "a dog"}))
        with pytest.raises(ValueError, match=r"flow_shift would be ignored: .* extra_args \[\]"):
            engine.generate(engines.request(name, sampler="flow", inputs={"extra_args": {"flow_shift": 2}}))
        with pytest.raises(ValueError, match="with a trajectory and one without"):
            rollout.Rollout.concat([batch, engine.generate(engines.request(name))])
        with pytest.raises(ValueError, match="height must be a multiple of 4"):
            engine.generate(engines.request(name, sampler="flow", height=18))
        with pytest.raises(ValueError, match="'ddim' does not suit"):
            engine.generate(engines.request(name, sampler="ddim"))
        with pytest.raises(ValueError, match="negative_prompt has 3 entries for 2 prompts"):
            engine.generate(engines.request(name, inputs={"negative_prompt": ["a", "b", "c"]}))
        with pytest.raises(ValueError, match="image could be one for each of the 2 prompts"):
            engine.generate(engines.request(name, inputs={"image": [tiny.image(0), tiny.image(1)]}))
        for asking, message in (
            (lambda: engine.generate(batch.branch(1, seed=0)), "branch from"),
            (lambda: engine.decode(batch, batch.final_latents), "branch from a rollout's latents, or decode them"),
            (lambda: engine.generate(engines.request(name, window=(0, 1), tail_steps=2)), "take tail_steps"),
            (lambda: engine.generate(engines.request(name, decode=False)), "take decode=False"),
            (lambda: engine.generate(engines.request(name, sampler=jitter)), "use 'jitter'"),
        ):
            with pytest.raises(ValueError, match=f"the vllm-omni back end cannot {message}"):
                asking()
        ours = engines.engine(name, 0)  # the diffusers back end takes such a rollout
        assert (ours.decode(batch, batch.final_latents).int() - batch.media).abs().max() <= 1
        check_weights(engine, name, trainer)


def test_wan_has_its_own_schedule_and_the_checkpoints_boundary(saved):
    with rollout.Engine(saved("wan22"), backend="vllm-omni", **OPTIONS) as engine:
        trainer = tiny.make("wan22")
        engine.update_lora(weightsync.pack(trainer_for(trainer, "all-linear", lora_alpha=40), version=0))
        schedules, plain = set(), engine.generate(engines.request("wan22")).media
        for extra_args in ({}, {"flow_shift": 2.0}, {"sample_solver": "euler"}):  # the last two make a new scheduler
            batch = engine.generate(engines.request("wan22", sampler="flow", inputs={"extra_args": extra_args}))
            assert batch.media.shape == (4, 5, 32, 48, 3)
            assert gap(trainer, batch) < ROUNDING < gap(tiny.make("wan22"), batch)
            timesteps = batch.schedules[0].timesteps
            assert timesteps[0] > 875 > timesteps[-1]
            schedules.add(timesteps)
        assert len(schedules) == 3
        given = torch.randn(2, *batch.final_latents.shape[1:], generator=torch.Generator().manual_seed(0))
        for sampler in ("cps", "dance"):
            options = {"sampler": sampler, "window": (0, 2), "shared_noise": True, "inputs": {"latents": given}}
            shared = engine.generate(engines.request("wan22", **options))
            assert shared.latents[:, 0].equal(given.repeat_interleave(2, 0))
            assert (shared.log_probs.shape, shared.final_latents[0].equal(shared.final_latents[1])) == ((4, 2), False)
            assert gap(trainer, shared) < ROUNDING
        assert engine.generate(engines.request("wan22")).media.equal(plain)  # the last solver does not stay
        for inputs, message in (
            ({"sigmas": list(batch.schedules[0].sigmas[:-1])}, "sigmas would be ignored"),
            ({"negative_prompt": None, "negative_prompt_embeds": torch.ones(1, 2, 3)}, "only beside prompt_embeds"),
            ({"extra_args": {"flow_shfit": 2}}, "flow_shfit would be ignored"),
            ({"extra_args": {"flow_shift": 0}}, "above 0"),
            ({"extra_args": {"sample_solver": "heun"}}, "'unipc' or 'euler'"),
            ({"extra_args": "x"}, "must be a dict"),
        ):
            with pytest.raises(ValueError, match=message):
                engine.generate(engines.request("wan22", sampler="flow", inputs=inputs))
        late = trainer.transformer_2
        late.load_state_dict(new := {key: one for key, one in shifted(late, 0).items() if "lora_" not in key}, False)
        engine.update_weights(weightsync.pack_weights(new, version=0, component="transformer_2"))
        after = engine.generate(engines.request("wan22", sampler="flow"))
        assert gap(trainer, after) < ROUNDING < gap(trainer, batch)


def test_wan_reads_text_as_diffusers_does(saved):
    request = engines.request("wan", prompts=["a&amp;b", ""], sampler="flow", inputs={"negative_prompt": "&lt;c"})
    with rollout.Engine(saved("wan"), backend="vllm-omni", **OPTIONS) as engine:
        batch = engine.generate(request)
    torch.testing.assert_close(batch.conditioning, engines.engine("wan").generate(request).conditioning)
    assert gap(tiny.make("wan"), batch) < ROUNDING


def test_a_parallel_config_that_is_overridden_is_refused(saved):
    from vllm_omni.diffusion.data import DiffusionParallelConfig

    with pytest.raises(ValueError, match=r"asks for 2 ranks, .* started 1"):
        rollout.Engine(saved("wan"), backend="vllm-omni", parallel_config=DiffusionParallelConfig(cfg_parallel_size=2))


def test_a_failed_request_on_a_users_own_engine_raises_its_cause(saved):
    from vllm_omni.entrypoints.omni import Omni

    inputs = {"prompt_embeds": torch.ones(1, 5, 7), "pooled_prompt_embeds": torch.ones(1, 32)}
    with (
        contextlib.closing(Omni(model=saved("sd35"), worker_extension_cls=WORKER_EXTENSION, **OPTIONS)) as omni,
        # Which of its two reports comes first is a race: with no card, it takes any failure for a fatal one.
        pytest.raises(Exception, match=r"shapes cannot be multiplied|See stack trace"),
    ):
        Workers(omni).generate(engines.request("sd35", guided=False, prompts=None, sampler="flow", inputs=inputs))


@pytest.mark.parametrize(
    "parallel",
    [{"cfg_parallel_size": 2}, pytest.param({"ulysses_degree": 2}, marks=pytest.mark.soak)],
    ids=["cfg", "sequence"],
)
def test_qwen_image_on_two_ranks(parallel, saved):
    from vllm_omni.diffusion.data import DiffusionParallelConfig

    config = DiffusionParallelConfig(**parallel)
    with rollout.Engine(saved("qwen"), backend="vllm-omni", parallel_config=config, **OPTIONS) as engine:
        assert len(engine.status()["ranks"]) == 2
        check_trajectories(engine, "qwen")


def test_in_step_mode_on_a_users_own_engine(saved):
    from vllm_omni.entrypoints.omni import Omni
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    omni = Omni(model=saved("qwen"), worker_extension_cls=WORKER_EXTENSION, step_execution=True, **OPTIONS)

    def own_picture():
        parameters = OmniDiffusionSamplingParams(height=32, width=32, num_inference_steps=2, seed=0)
        return np.array(omni.generate("a cat", parameters, use_tqdm=False)[0].images[0])

    with contextlib.closing(omni):
        workers, base = Workers(omni), own_picture()
        workers.select(None)
        trainer = check_trajectories(workers, "qwen")
        assert (own_picture() == base).all()

        request = engines.request("qwen", group_size=3, window=(1, 3), shared_noise=True)
        whole, cut = workers.generate(request), workers.generate(request, samples=[5, 0, 1], max_batch_size=1)
        assert (len(cut.batches()), cut.group.tolist()) == (3, [1, 0, 0])
        torch.testing.assert_close(cut.latents, whole.latents[[5, 0, 1]])
        assert gap(trainer, cut) < ROUNDING
        with pytest.raises(rollout.StaleVersion):
            workers.generate(dataclasses.replace(request, min_version=99))
        with pytest.raises(ValueError, match=r"prompt_embeds would be ignored: .* in step mode"):
            workers.generate(engines.request("qwen", sampler="flow", inputs={"prompt_embeds": torch.ones(1, 2, 16)}))
        check_weights(workers, "qwen", trainer)


def test_a_request_that_was_merged_with_another_is_refused():
    pipeline = SimpleNamespace(forward=lambda batch: "as ever")
    Recorder(pipeline)
    plain, ours = SimpleNamespace(extra_args={}), SimpleNamespace(extra_args={ORDER: {"seed": 0}})
    assert pipeline.forward(SimpleNamespace(sampling_params_list=[plain, plain])) == "as ever"
    with pytest.raises(RuntimeError, match="merged"):
        pipeline.forward(SimpleNamespace(sampling_params_list=[plain, ours]))


def test_a_pipeline_that_cannot_is_refused_before_any_work(saved):
    options = OPTIONS | {"cache_backend": "tea_cache"}
    with rollout.Engine(saved("qwen"), backend="vllm-omni", **options) as engine:
        with (
            mock.patch.object(Extension, "_lorasync_admit", side_effect=AssertionError),
            pytest.raises(rollout.NoTrajectory, match="cache_backend='tea_cache' reuses"),
        ):
            engine.generate(engines.request("qwen", window=(0, 2)))
        assert len(engine.generate(engines.request("qwen"))) == 4


def test_sd3_with_a_dynamic_shift_is_refused():
    pipeline = type("StableDiffusion3Pipeline", (), {"scheduler": SimpleNamespace(config={"use_dynamic_shifting": 1})})
    config = mock.Mock(cache_backend="none", parallel_config=SimpleNamespace(pipeline_parallel_size=1))
    with pytest.raises(rollout.NoTrajectory, match="use_dynamic_shifting"):
        outline_of(pipeline(), config)


def test_a_subclass_or_pipeline_parallelism_is_refused():
    from vllm_omni.diffusion.models.qwen_image.pipeline_qwen_image import QwenImageDMD2Pipeline, QwenImagePipeline

    config = SimpleNamespace(cache_backend="none", parallel_config=SimpleNamespace(pipeline_parallel_size=2))
    for cls, message in ((QwenImageDMD2Pipeline, "DMD2Pipeline gives media"), (QwenImagePipeline, "parallelism")):
        with pytest.raises(rollout.NoTrajectory, match=message):
            outline_of(cls.__new__(cls), config)
