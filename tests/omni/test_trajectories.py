"""Trajectories from the real engine, beside the diffusers back end's and scored by a PEFT trainer."""

import contextlib
import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

import rollout
import weightsync
from rollout.config import EngineConfig
from rollout.omni import WORKER_EXTENSION, Workers
from rollout.omni.executor import OmniExecutor
from rollout.omni.extension import Extension
from rollout.omni.models import why_no_trajectory
from rollout.omni.recording import ORDER, Overrides
from tests.support import engines, tiny
from tests.support.adapters import trainer_for
from tests.support.cluster import require_loopback
from tests.support.omni import in_this_process
from tests.support.omni_weights import check_weights, shifted
from tests.support.trajectories import ROUNDING, check_trajectories, gap

OPTIONS = {"dtype": "float32", "enforce_eager": True}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """With no warm-up, whose picture is too large for these models."""
    require_loopback()
    monkeypatch.setattr("vllm_omni.diffusion.diffusion_engine.DiffusionEngine.run_startup_warmup", lambda _: None)

    def save(name, pipeline=None):
        (pipeline or tiny.make(name)).save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    with in_this_process():
        yield save


def assert_as_stock(engine, pipeline, **arguments):
    """Media alone is the stock pipeline's, from the same starting noise. Returns the request."""
    fields = {name: arguments.pop(name) for name in ("height", "width", "guidance_scale") if name in arguments}
    prompt = arguments.pop("prompt", "a cat")
    request = rollout.Request(prompt, steps=4, seed=0, inputs=arguments, **fields)
    stock = pipeline(
        prompt=prompt, num_inference_steps=4, **fields, **arguments | {"output_type": "np"}, return_dict=False
    )
    assert (engine.generate(request).media - torch.from_numpy(stock[0] * 255).round()).abs().max() <= 1
    return request


def noise(*shape):
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["sd35", "flux"])
def test_each_family_samples_as_on_the_diffusers_back_end(name, saved, tmp_path, jitter):
    with rollout.Engine(saved(name), backend="vllm-omni", **OPTIONS) as engine:
        trainer = check_trajectories(engine, name)
        batch = engine.generate(engines.request(name, sampler="flow"))
        batch.save(tmp_path / "rollout")
        assert gap(trainer, rollout.Rollout.load(tmp_path / "rollout")) < ROUNDING

        embeddings = {key: one[None].double() for key, one in batch.conditioning[0].items()}
        inputs = embeddings | {"output_type": "pt", "num_images_per_prompt": 1}
        embedded = engine.generate(engines.request(name, sampler="flow", prompts="a label", inputs=inputs))
        assert embedded.prompts == ["a label"] * 2
        torch.testing.assert_close(embedded.latents, batch.latents[:2])

        plain = {"height": 16, "width": 8, "latents": batch.latents[:1, 0]}
        idle = {"sd35": {"clip_skip": 0, "skip_layer_guidance_scale": 2.0}, "flux": {"negative_prompt_2": "a dog"}}
        assert_as_stock(engine, trainer, **plain, **idle[name], prompt_2="", output_type="pt", num_images_per_prompt=1)
        embeddings = {key: one.float() for key, one in embeddings.items()}
        assert_as_stock(engine, trainer, **plain, **embeddings, prompt=None)
        drawn = {"height": 16, "width": 8, "generator": torch.Generator().manual_seed(3)}
        expected = torch.from_numpy(trainer("a cat", num_inference_steps=2, output_type="np", **drawn)[0] * 255).round()
        for sampling in ({}, {"sampler": "flow", "eta": 0}):
            inputs = {"generator": torch.Generator().manual_seed(3)}
            request = rollout.Request("a cat", steps=2, height=16, width=8, inputs=inputs, **sampling)
            assert (engine.generate(request).media - expected).abs().max() <= 1
        with pytest.raises(ValueError, match="strength would be ignored"):
            engine.generate(engines.request(name, inputs={"strength": 0.5}))

        for unread, value in (("prompt_2", "a dog"), ("ip_adapter_image", tiny.image(0))):
            with pytest.raises(ValueError, match=f"{unread} would be ignored: vLLM-Omni's"):
                engine.generate(engines.request(name, sampler="flow", inputs={unread: value}))
        with pytest.raises(ValueError, match=r"flow_shift would be ignored: .* extra_args \[\]"):
            engine.generate(engines.request(name, sampler="flow", inputs={"extra_args": {"flow_shift": 2}}))
        with pytest.raises(ValueError, match="with a trajectory and one without"):
            rollout.Rollout.concat([batch, engine.generate(engines.request(name))])
        with pytest.raises(ValueError, match="height must be a multiple of 4"):
            engine.generate(engines.request(name, sampler="flow", height=3))
        with pytest.raises(ValueError, match="'ddim' does not suit"):
            engine.generate(engines.request(name, sampler="ddim"))
        with pytest.raises(ValueError, match="negative_prompt has 3 entries for 2 prompts"):
            engine.generate(engines.request(name, inputs={"negative_prompt": ["a", "b", "c"]}))
        with pytest.raises(ValueError, match="image would be ignored"):
            engine.generate(engines.request(name, inputs={"image": tiny.image(0)}))
        for asking, message in (
            (lambda: engine.generate(batch.branch(1, seed=0)), "branch from"),
            (lambda: engine.decode(batch, batch.final_latents), "branch from a rollout's latents, or decode them"),
            (lambda: engine.generate(engines.request(name, window=(0, 1), tail_steps=2)), "take tail_steps"),
            (lambda: engine.generate(engines.request(name, decode=False)), "take decode=False"),
            (lambda: engine.generate(engines.request(name, inputs={"callback_on_step_end": print})), "take a callback"),
            (lambda: engine.generate(engines.request(name, sampler=jitter)), "use 'jitter'"),
        ):
            with pytest.raises(ValueError, match=f"the vllm-omni back end cannot {message}"):
                asking()
        ours = engines.engine(name, 0)  # the diffusers back end takes such a rollout
        assert (ours.decode(batch, batch.final_latents).int() - batch.media).abs().max() <= 1
        check_weights(engine, name, trainer)


def test_wan_has_the_checkpoints_schedule_and_boundary(saved):
    trainer = tiny.make("wan22")
    trainer.register_to_config(boundary_ratio=0.7)
    trainer.scheduler = type(trainer.scheduler).from_config(trainer.scheduler.config, solver_order=3)
    with rollout.Engine(saved("wan22", trainer), backend="vllm-omni", **OPTIONS) as engine:
        engine.update_lora(weightsync.pack(trainer_for(trainer, "all-linear", lora_alpha=40), version=0))
        sigmas = [0.9, 0.6, 0.3, 0.1]
        for inputs, shift in (({"extra_args": {"flow_shift": 2.0}}, 2.0), ({"sigmas": sigmas}, 3.0), ({}, 3.0)):
            batch = engine.generate(engines.request("wan22", sampler="flow", inputs=inputs))
            assert batch.media.shape == (4, 5, 32, 48, 3)
            assert gap(trainer, batch) < ROUNDING < gap(tiny.make("wan22"), batch)
            stock = type(trainer.scheduler).from_config(trainer.scheduler.config, flow_shift=shift)
            stock.set_timesteps(4, sigmas=np.array(sigmas) if "sigmas" in inputs else None)
            assert batch.schedules[0].timesteps == tuple(stock.timesteps.tolist())
            assert batch.schedules[0].sigmas == tuple(stock.sigmas.tolist())

        sizes = {"height": 32, "width": 48, "num_frames": 5, "max_sequence_length": 12, "latents": batch.latents[:1, 0]}
        assert_as_stock(engine, trainer, **sizes, guidance_scale=1.0, guidance_scale_2=3.0)
        ask = assert_as_stock(engine, trainer, **sizes)
        plain, inputs = engine.generate(ask).media, ask.inputs
        for extra_args in ({"flow_shift": 5}, {"sample_solver": "euler"}):
            other = engine.generate(dataclasses.replace(ask, inputs=inputs | {"extra_args": extra_args})).media
            assert (plain.int() - other).abs().max() > 1
        assert engine.generate(ask).media.equal(plain)  # the last solver does not stay
        with pytest.raises(ValueError, match="sigmas would be ignored"):
            engine.generate(engines.request("wan22", inputs={"sigmas": sigmas}))

        given = torch.randn(2, *batch.final_latents.shape[1:], generator=torch.Generator().manual_seed(0))
        for sampler in ("cps", "dance"):
            options = {"sampler": sampler, "window": (0, 2), "shared_noise": True, "inputs": {"latents": given}}
            shared = engine.generate(engines.request("wan22", **options))
            assert shared.latents[:, 0].equal(given.repeat_interleave(2, 0))
            assert (shared.log_probs.shape, shared.final_latents[0].equal(shared.final_latents[1])) == ((4, 2), False)
            assert gap(trainer, shared) < ROUNDING
        for inputs, message in (
            ({"negative_prompt": None, "negative_prompt_embeds": torch.ones(1, 2, 32)}, "only beside prompt_embeds"),
            ({"extra_args": {"flow_shfit": 2}}, "flow_shfit would be ignored"),
            ({"extra_args": {"flow_shift": 0}}, "above 0"),
            ({"extra_args": {"sample_solver": "euler"}}, "sample_solver would be ignored"),
            ({"extra_args": "x"}, "must be a dict"),
        ):
            with pytest.raises(ValueError, match=message):
                engine.generate(engines.request("wan22", sampler="flow", inputs=inputs))
        late = trainer.transformer_2
        late.load_state_dict(new := {key: one for key, one in shifted(late, 0).items() if "lora_" not in key}, False)
        engine.update_weights(weightsync.pack_weights(new, version=0, component="transformer_2"))
        after = engine.generate(engines.request("wan22", sampler="flow"))
        assert gap(trainer, after) < ROUNDING < gap(trainer, batch)


@pytest.mark.parametrize("two_stage", [False, True], ids=["2.1", "2.2"])
def test_wan_from_an_image_is_the_stock_pipelines(two_stage, saved):
    pipeline = tiny.make("wan_i2v", two_stage=two_stage)
    sizes = {"height": 16, "width": 32, "num_frames": 5, "latents": noise(4, 2, 2, 4)}
    first, last = tiny.image(0, 40, 24), tiny.image(1, 20, 28)
    index = Path(saved("wan", pipeline), "model_index.json")  # as published, it names no part that is missing
    index.write_text(json.dumps({key: one for key, one in json.loads(index.read_text()).items() if one != [None] * 2}))
    diffusers.AutoModel.from_pretrained(str(index.parent), subfolder="transformer")  # as a trainer here would
    with rollout.Engine(index.parent, backend="vllm-omni", **OPTIONS) as engine:
        assert_as_stock(engine, pipeline, **sizes, image=first)
        if two_stage:
            tensor = torch.tensor(np.array(first)).permute(2, 0, 1) / 255
            assert_as_stock(engine, pipeline, **sizes, image=tensor, last_image=last)
        with pytest.raises(ValueError, match="width can be at most 512 for this model, not 832"):  # the stock default
            engine.generate(rollout.Request("a cat", steps=1, seed=0, inputs={"image": last}))


def test_wan_reads_text_as_diffusers_does(saved):
    request = engines.request("wan", prompts=["a&amp;b", ""], sampler="flow", inputs={"negative_prompt": "&lt;c"})
    with rollout.Engine(saved("wan", tiny.make("wan22_5b")), backend="vllm-omni", **OPTIONS) as engine:
        batch = engine.generate(request)
        with pytest.raises(ValueError, match="image has 3 entries for 2 prompts"):
            engine.generate(engines.request("wan", inputs={"image": [tiny.image(0)] * 3}))
        with pytest.raises(ValueError, match="image would be ignored"):
            engine.generate(engines.request("wan", sampler="flow", inputs={"image": tiny.image(0)}))
    assert [*batch.prompts] == ["a&amp;b"] * 2 + [""] * 2
    torch.testing.assert_close(batch.conditioning, engines.engine("wan").generate(request).conditioning)
    assert gap(tiny.make("wan22_5b"), batch) < ROUNDING


def test_a_rewound_encoder_is_told_from_the_one_before_it(saved):
    encoder, batches = tiny.make("wan").text_encoder, []
    with rollout.Engine(saved("wan"), backend="vllm-omni", **OPTIONS) as engine:
        for seed in (0, 1, 0):
            update = weightsync.pack_weights(shifted(encoder, seed), version=0, component="text_encoder")
            engine.update_weights(update, rewind=True)
            batches.append(engine.generate(engines.request("wan", prompts="a", group_size=1, steps=1)))
    assert len(rollout.Rollout.concat(batches[::2])) == 2
    with pytest.raises(ValueError, match="one set of encoders"):
        rollout.Rollout.concat(batches[:2])


def test_edited_configs_and_tokenizers_change_the_identity_and_a_revision_is_what_loads(saved):
    def identity(model, **options):
        config = EngineConfig(model, dtype="float32", backend="vllm-omni")
        with contextlib.closing(OmniExecutor(config, enforce_eager=True, **options)) as executor:
            return executor.identity()

    first = identity(saved("wan"))
    copy = Path(saved("copy", tiny.make("wan")))
    for file, edit in {
        "scheduler/scheduler_config.json": {"flow_shift": 4.0},
        "transformer/config.json": {"eps": 1e-3},
        "tokenizer/tokenizer_config.json": {"padding_side": "left"},
        "vae/config.json": {"latents_std": [2.0] * 4},
    }.items():
        (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | edit))
    with mock.patch("huggingface_hub.snapshot_download", lambda _, revision: {"edited": str(copy)}[revision]):
        second = identity("some/model", revision="edited")
    differing = {name for name in first | second if first.get(name) != second.get(name)}
    assert differing == {"the checkpoint's config", "the denoiser's config", "the tokenizer", "the vae's config"}


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"tensor_parallel_size": 2, "cfg_parallel_size": 2, "data_parallel_size": 3, "pipeline_parallel_size": 5},
        {"ulysses_degree": 2, "ring_degree": 3, "sequence_parallel_size": 6, "vae_patch_parallel_size": 2},
        {"allgather_degree": 2, "data_parallel_size": None},
        {"use_hsdp": True, "hsdp_shard_size": 2, "hsdp_replicate_size": 3},
        {"use_hsdp": True, "ulysses_degree": 4},
        {"hsdp_shard_size": 2},
    ],
)
def test_ranks_are_counted_as_vllm_omni_counts_them(sizes):
    from vllm_omni.diffusion.data import DiffusionParallelConfig

    theirs = DiffusionParallelConfig(**sizes)
    for options in (sizes, {"parallel_config": sizes}, {"parallel_config": theirs}):
        assert EngineConfig.of("model", backend="vllm-omni", **options).ranks == theirs.world_size
    twice = EngineConfig.of("model", backend="vllm-omni", num_gpus=2 * theirs.world_size, **sizes)
    assert twice.ranks == 2 * theirs.world_size


def test_a_parallel_config_that_is_overridden_is_refused(saved):
    from vllm_omni.diffusion.data import DiffusionParallelConfig

    with pytest.raises(ValueError, match=r"asks for 2 ranks, .* started 1"):
        rollout.Engine(saved("wan"), backend="vllm-omni", parallel_config=DiffusionParallelConfig(cfg_parallel_size=2))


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
        check_long_prompts(engine, check_trajectories(engine, "qwen"))


def check_long_prompts(engine, trainer):
    """Qwen-Image cuts them to 512 tokens, or to `max_sequence_length`."""
    sizes = {"height": 32, "width": 48, "latents": noise(6, 16)}
    assert_as_stock(engine, trainer, **sizes, prompt="a cat on a mat", max_sequence_length=4)
    request = engines.request("qwen", prompts="x" * 600, group_size=1, sampler="flow")
    assert len(engine.generate(request).conditioning[0]["prompt_embeds"]) == 512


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
        for sampler in ("flow", None):
            embedded = engines.request("qwen", sampler=sampler, inputs={"prompt_embeds": torch.ones(1, 2, 16)})
            with pytest.raises(ValueError, match=r"prompt_embeds would be ignored: .* in step mode"):
                workers.generate(embedded)
        check_long_prompts(workers, trainer)
        check_weights(workers, "qwen", trainer)


def test_a_request_that_was_merged_with_another_is_refused():
    pipeline = SimpleNamespace(forward=lambda batch: "as ever")
    Overrides(pipeline)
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


@pytest.mark.parametrize(
    ("scheduler", "unfollowed"),
    [
        (diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True), "use_dynamic_shifting"),
        (
            diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=2.0),
            "UniPCMultistepScheduler",
        ),
    ],
)
def test_a_scheduler_that_vllm_omni_does_not_load_is_followed_or_refused(scheduler, unfollowed, saved):
    pipeline, request = tiny.make("sd35"), engines.request("sd35", sampler="flow")
    pipeline.scheduler = scheduler
    with rollout.Engine(saved("sd35", pipeline), backend="vllm-omni", **OPTIONS) as engine:
        batch = engine.generate(request)
        with pytest.raises(ValueError, match=f"own loop does not follow .*{unfollowed}"):
            engine.generate(engines.request("sd35"))
    with rollout.Engine(pipeline, device="cpu") as ours:
        expected = ours.generate(request)
    assert batch.schedules == expected.schedules
    torch.testing.assert_close(batch.final_latents, expected.final_latents, rtol=0, atol=1e-4)


def test_a_subclass_or_pipeline_parallelism_is_refused():
    from vllm_omni.diffusion.models.qwen_image.pipeline_qwen_image import QwenImageDMD2Pipeline, QwenImagePipeline

    config = SimpleNamespace(cache_backend="none", parallel_config=SimpleNamespace(pipeline_parallel_size=2))
    for cls, message in ((QwenImageDMD2Pipeline, "DMD2Pipeline gives media"), (QwenImagePipeline, "parallelism")):
        assert message in why_no_trajectory(cls.__new__(cls), config)
