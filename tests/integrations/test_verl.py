"""The plug-in under the real verl: its entry points, registries, server manager, balancer and weight transfer."""

import asyncio
import importlib
import os
import sys
import types

import pytest
import torch

import lora
from tests.integrations.trainer import ALGO, ARCHITECTURES, PIPELINE, Trainer
from tests.support import cluster
from tests.support.needs import require_module
from weightsync import UpdateError
from weightsync.on_ray.connection import connected_ray

CARDS = ["5", "3"]  # Ray's ids need not count from 0. Nothing computes on them.


@pytest.fixture(scope="module")
def configured(folders):
    require_module("verl")
    make = importlib.import_module("tests.integrations.cpu_verl").configured
    return lambda *overrides: make(folders["qwen"], ARCHITECTURES["qwen"], PIPELINE, ALGO, *overrides)


def client_for(config, rank=0):
    from verl.workers.rollout import get_rollout_class

    own = config.actor_rollout_ref
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(rank))
        return get_rollout_class("lorasync", "async")(config=own.rollout, model_config=own.model, device_mesh=None)


@pytest.fixture(scope="module")
def job(configured):
    """Two ranks, each with its replica. The ranks' clients are in this process."""
    from verl.checkpoint_engine import CheckpointEngineManager
    from verl.workers.config import CheckpointEngineConfig
    from verl.workers.rollout.llm_server import LLMServerManager

    class Rank:
        pass

    cluster.require_ray()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", ",".join(CARDS))
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2, "CPU": 8}')
        ray = connected_ray()
    try:
        sees_both = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        ranks = [ray.remote(Rank).options(num_gpus=1, runtime_env=one).remote() for one in (sees_both, {})]
        config = configured()
        manager = LLMServerManager.create(config, types.SimpleNamespace(workers=ranks, world_size=2))
        yield types.SimpleNamespace(
            ray=ray,
            ranks=ranks,
            manager=manager,
            servers=manager.server_handles,
            replicas=CheckpointEngineManager(CheckpointEngineConfig(backend="naive"), None, manager.get_replicas()),
            clients=[client_for(config, rank) for rank in range(2)],
        )
    finally:
        ray.shutdown()


async def send(client, tensors, config, step=1):
    """VeRL-Omni's calls for a LoRA, with a bucket of 1 MiB."""
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

    sender = BucketedWeightSender(client.zmq_handle, bucket_size_mb=1, use_shm=client.use_shm)
    kwargs = {"peft_config": config, "base_sync_done": True, "zmq_update_id": f"step-{step}-seq-0"}
    pushed = await client._execute_method("update_weights_from_ipc", non_block=True, kwargs=kwargs)
    await sender.async_send_weights(tensors.items())
    await pushed


def held(job, rank=0):
    return job.ray.get(job.servers[rank].status.remote())["adapters"]["policy"]


def sample(job, trainer, rank=0):
    async def call():
        return await job.servers[rank].generate.remote(**trainer.call())

    return asyncio.run(call())


def test_each_server_is_shown_its_ranks_card_alone(job):
    def ask(actors, question):
        return job.ray.get([actor.__ray_call__.remote(question) for actor in actors])

    assigned = ask(job.ranks, lambda _: str(sys.modules["ray"].get_gpu_ids()[0]))
    assert sorted(assigned) == sorted(CARDS)
    assert ask(job.ranks, lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) == [",".join(CARDS), assigned[1]]
    assert ask(job.servers, lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) == assigned
    assert ask(job.servers, lambda _: "verl" in sys.modules) == [False, False]


def test_steps_of_training(job):
    async def step(number, trainer):
        for client in job.clients:
            await client.resume(tags=["weights"])
            await send(client, trainer.tensors(), trainer.config, number)
            await client.resume(tags=["kv_cache"])
        calls = [trainer.call(request_id=f"{number}-{seed}", seed=seed) for seed in range(6)]
        return await asyncio.gather(*(job.manager.get_client().generate(**call) for call in calls))

    versions = []
    for number, seed in enumerate([10, 11, 11, 12]):
        job.replicas.sleep_replicas()
        assert [job.ray.get(server.status.remote())["state"] for server in job.servers] == ["asleep"] * 2
        trainer = Trainer("qwen", seed)
        outputs = asyncio.run(step(number, trainer))
        assert max(map(trainer.gap, outputs)) < 1e-5
        assert {one.extra_fields["max_global_steps"] for one in outputs} == {number}
        assert {one.extra_fields["lora_digest"] for one in outputs} == {held(job, 0)["digest"], held(job, 1)["digest"]}
        versions.append(held(job)["version"])
    assert [version - versions[0] for version in versions] == [0, 1, 1, 2]
    job.replicas.wake_up_replicas()


def test_a_push_of_several_buckets_arrives_whole(job):
    config = {"r": 2048, "lora_alpha": 6, "target_modules": ["to_q", "to_k", "to_v"]}
    tensors = {
        f"transformer.transformer_blocks.{block}.attn.{layer}.lora_{factor}.weight": torch.randn(shape).double()
        for block in range(2)
        for layer in config["target_modules"]
        for factor, shape in (("A", (2048, 16)), ("B", (16, 2048)))
    }
    assert sum(one.nbytes for one in tensors.values()) > 2 << 20
    asyncio.run(send(job.clients[0], tensors, config))
    in_the_rollouts_dtype = {name: one.float() for name, one in tensors.items()}
    assert held(job)["digest"] == lora.Adapter.from_state_dict(in_the_rollouts_dtype, config).digest


def test_a_bad_push_is_refused_and_the_last_one_serves(job):
    trainer, client = Trainer("qwen", seed=2), job.clients[0]
    tensors, config = trainer.tensors(), trainer.config
    asyncio.run(send(client, tensors, config))
    before, first = held(job), next(iter(tensors))
    elsewhere = {name.replace("blocks.1.", "blocks.7."): one for name, one in tensors.items()}
    for error, message, pushed, its_config in [
        (UpdateError, "pushed no tensors", {}, config),
        (UpdateError, "no PEFT config", tensors, None),
        (lora.AdapterError, "NaN", tensors | {first: tensors[first] * torch.nan}, config),
        (lora.AdapterError, r"transformer_blocks\.7", elsewhere, config),
    ]:
        with pytest.raises(error, match=message):
            asyncio.run(send(client, pushed, its_config))
    with pytest.raises(UpdateError, match="not base weights"):
        asyncio.run(client.update_weights(iter(tensors.items()), peft_config=config, base_sync_done=False))
    assert held(job) == before
    assert trainer.gap(sample(job, trainer)) < 1e-5


def test_a_push_that_lacks_layers_is_refused(job):
    trainer = Trainer("qwen", targets=["to_q", "img_in"])
    asyncio.run(send(job.clients[0], trainer.tensors(), trainer.config))
    blocks = {name: one for name, one in trainer.tensors().items() if "blocks" in name}
    with pytest.raises(UpdateError, match=r"has 2 layers, and lacks 1 .*\['img_in'\]"):
        asyncio.run(send(job.clients[0], blocks, trainer.config))
    assert trainer.gap(sample(job, trainer)) < 1e-5


def test_a_checkpoint_engines_push_between_abort_and_resume(job):
    trainer = Trainer("qwen", seed=3)

    async def from_one_bucket():
        bucket = torch.empty(1000)
        for name, tensor in trainer.tensors().items():
            yield name, bucket[: tensor.numel()].view_as(tensor).copy_(tensor)

    job.replicas.abort_replicas()
    waiting = job.servers[1].generate.remote(**trainer.call())
    job.replicas.release_kv_cache_replicas()
    config = {"peft_config": trainer.config}
    job.ray.get(job.servers[1].collective_rpc.remote("set_pending_lora_peft_config", kwargs=config))
    asyncio.run(job.clients[1].update_weights(from_one_bucket(), global_steps=40))
    job.replicas.resume_kv_cache_replicas()
    job.replicas.resume_generation_replicas()
    output = job.ray.get(waiting)
    assert output.extra_fields["global_steps"] == 40
    assert trainer.gap(output) < 1e-5


def test_a_push_to_a_replica_that_is_not_there_does_not_hang(job, configured):
    trainer = Trainer("qwen")
    with pytest.raises(ValueError, match="lorasync_server_2"):
        asyncio.run(send(client_for(configured(), rank=2), trainer.tensors(), trainer.config))


REFUSED = {
    "rollout.tensor_model_parallel_size=2": "tensor_model_parallel_size=2: a replica has one card. Set it to 1",
    "rollout.load_format=dummy": "Set it to safetensors",
    "rollout.rollout_attn_backend=FLASH_ATTN": "Set it to TORCH_SDPA",
    "rollout.quantization=fp8": "quantization=fp8",
    "rollout.step_execution=true": "step_execution=True",
    "rollout.engine_kwargs.lorasync.compile=true": "lorasync.compile: unknown",
    "rollout.algo.sde_window_range=[0,7]": "end within num_inference_steps=6",
    "rollout.algo.sde_window_size=6": "room for sde_window_size=6",
    "rollout.algo.sde_contiguous=false": "sde_contiguous=False",
    "rollout.algo={sde_type: cps, noise_level: 1.2}": "from 0 to 1 with sde_type=cps",
    "rollout.val_kwargs.pipeline.output_type=video": "val_kwargs.pipeline or .algo: output_type",
    "model.algorithm=mix_grpo": "algorithm=mix_grpo",
    "model.architecture=WanPipeline": "architecture=WanPipeline",
    "model.architecture=StableDiffusion3Pipeline": "extra_tokenizers",
    "model.lora_rank=0": "lora_rank=0",
    "model.lora.merge=true": "merge=True",
}


@pytest.mark.parametrize(("override", "message"), REFUSED.items())
def test_an_option_that_cannot_be_honoured_is_refused_at_start(configured, override, message):
    with pytest.raises(ValueError, match=message):
        client_for(configured(override))


def test_refusals_come_together(configured):
    with pytest.raises(ValueError, match=r"(?s)tensor_model_parallel_size.*load_format.*lora_rank"):
        client_for(configured("model.lora_rank=0", "rollout.load_format=dummy", "rollout.tensor_model_parallel_size=2"))


def test_the_batch_size_follows_the_config(configured):
    overrides = ["rollout.n=1", "rollout.max_num_seqs=8", "rollout.engine_kwargs.lorasync.max_batch_size=100"]
    assert [client_for(configured(one))._options.engine["max_batch_size"] for one in overrides] == [64, 8, 100]
