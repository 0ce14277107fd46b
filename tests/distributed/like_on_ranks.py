"""Engines made `like` wrapped and sharded trainers, on two ranks. test_like.py runs this once."""

import functools
import sys
from pathlib import Path

import accelerate
import diffusers
import torch
from torch import distributed

import lora
import rollout
import weightsync
from tests.distributed.on_each_rank import BF16, NARROW, blocks_of, fsdp1, fsdp2, run
from tests.support import tiny
from tests.support.adapters import ATTENTION, with_peft
from tests.support.engines import request

FLOAT = torch.float32


@functools.cache
def folder(name):
    path = Path(sys.argv[1], name)
    if distributed.get_rank() == 0:
        tiny.make(name).save_pretrained(path)
    distributed.barrier()
    return str(path)


def loaded(name, dtype, whole):
    model = diffusers.AutoModel.from_pretrained(folder(name), subfolder="transformer", dtype=dtype)
    return model if whole else with_peft(model, [*ATTENTION, "proj_out"])


def adam(model):
    return torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2, eps=1e-12)


def stepping(model, optimiser=None):
    optimiser = optimiser or adam(model)
    return model, lambda loss: (loss.backward(), optimiser.step(), optimiser.zero_grad())


def sharded(shard=fsdp2, **policy):
    return lambda model: stepping(shard(model, **NARROW | policy))


def wide_outputs(model):
    for module in (*blocks_of(model), model):
        policy = distributed.fsdp.MixedPrecisionPolicy(**NARROW, output_dtype=FLOAT if module is model else None)
        distributed.fsdp.fully_shard(module, mp_policy=policy)
    return stepping(model)


def accelerated(sharding=False):
    def prepare(model):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        if sharding:  # accelerate takes this turn only on an accelerator
            classes = list({type(block).__name__ for block in blocks_of(model)})
            plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=classes
            )
            plugin.set_mixed_precision("bf16")
            accelerator.state.distributed_type, accelerator.state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
        model, optimiser = accelerator.prepare(model, adam(model))
        assert isinstance(model, distributed.fsdp.FSDPModule if sharding else torch.nn.parallel.DistributedDataParallel)
        return stepping(model, optimiser)

    return prepare


def zero(stage, **config):
    def prepare(model):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and this takes a minute to build
        settings = {
            "train_micro_batch_size_per_gpu": 2,
            "zero_optimization": {
                "stage": stage,
                "stage3_param_persistence_threshold": 0,
                "reduce_bucket_size": 1 << 20,
            },
            **(config or {"bf16": {"enabled": True}}),
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=settings)
        return engine, lambda loss: (engine.backward(loss), engine.step())

    return prepare


def halving(model):
    engine, step = zero(2)(model)
    engine._config.float16_config.auto_cast = True  # DeepSpeed refuses a config with fp16 on most CPUs
    return engine, step


def push(engine, model, version, whole):
    if whole:
        engine.update_weights(weightsync.pack_weights(model, version=version))
        return
    with lora.fsdp.summoned(model):
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(model), version=version))


def own_samples(engine, name):
    rank = distributed.get_rank()
    return engine.generate(request(name, guided=False, steps=3, window=(1, 2)), samples=[rank, 3 - rank])


def trained(name, prepare, dtype=FLOAT, whole=False):
    """Two versions with a real step between them, and no option but `like`."""
    model, step = prepare(loaded(name, dtype, whole))
    found = {"gaps": [], "made": []}
    with rollout.Engine(folder(name), like=model) as engine:
        for version in range(2):
            push(engine, model, version, whole)
            batch = own_samples(engine, name)
            log_probs = rollout.replay(model, batch)
            found["gaps"].append((log_probs - batch.log_probs).abs().max().item())
            found["made"].append(batch.final_latents.sum().item())
            step(log_probs.sum())
        with torch.no_grad():
            rollout.replay(model, batch)  # a later epoch, which must not raise
        found["later"] = [cause.partition(":")[0] for cause in rollout.diagnose(model, batch).causes]
        return found | {"shared": engine.status()["shared_bytes"] > 0}


def drifted(prepare):
    """A hook on one rank alone. That rank must be told, with no collective and no false cause."""
    model, _ = prepare(loaded("flux", FLOAT, False))
    with rollout.Engine(folder("flux"), like=model) as engine:
        push(engine, model, 0, False)
        batch = own_samples(engine, "flux")
    if distributed.get_rank():
        model.proj_out.register_forward_hook(lambda *call: call[2] + 1)
    try:
        with torch.no_grad():
            rollout.replay(model, batch)
    except rollout.ReplayMismatch as error:
        return [line for line in str(error).splitlines() if line.startswith("- ")]
    return None


def gathered():
    """What ZeRO-3 packs is what the model held before it was partitioned."""
    digests = []
    for whole in (False, True):
        model = loaded("flux", FLOAT, whole)
        take = functools.partial(weightsync.pack_weights, version=0) if whole else lora.Adapter.from_peft
        before = take(model).digest
        model, _ = zero(3, bf16={"enabled": False})(model)
        digests.append([before, take(model).digest])
        assert not any(weight.numel() for weight in model.parameters())
    return {"digests": digests, "leads": weightsync.weights.packing.source_of(model, None).leads}


def closed():
    """A pipeline that outlives its engine no longer rounds its inputs."""
    pipeline, stock = tiny.make("sd35"), tiny.make("sd35")
    model, _ = sharded()(loaded("sd35", BF16, False))
    found = []
    for given, options in ((pipeline, {"like": model}), (pipeline, {}), (stock, {"dtype": {"transformer": BF16}})):
        with rollout.Engine(given, **options) as engine:
            found.append(own_samples(engine, "sd35").final_latents.sum().item())
    return found


def refusal(prepare, **options):
    model, _ = prepare(loaded("flux", FLOAT, False))
    try:
        rollout.Engine(folder("flux"), like=model, **options)
    except ValueError as error:
        return str(error)


EXACT = {
    "accelerate ddp flux": lambda: trained("flux", accelerated(), BF16),
    "accelerate ddp whole sd35": lambda: trained("sd35", accelerated(), whole=True),
    "accelerate fsdp2 flux": lambda: trained("flux", accelerated(sharding=True), BF16),
    "accelerate fsdp2 qwen": lambda: trained("qwen", accelerated(sharding=True), BF16),
    "accelerate fsdp2 whole wan": lambda: trained("wan", accelerated(sharding=True), BF16, whole=True),
    "fsdp2 sd35": lambda: trained("sd35", sharded()),
    "fsdp2 wan": lambda: trained("wan", sharded(cast_forward_inputs=False), BF16),
    "fsdp2 whole wan": lambda: trained("wan", sharded(cast_forward_inputs=False), whole=True),
    "fsdp2 whole sd35 wide outputs": lambda: trained("sd35", wide_outputs, whole=True),
    "fsdp1 sd35": lambda: trained("sd35", sharded(fsdp1, buffer_dtype=BF16)),
    "zero2 flux": lambda: trained("flux", zero(2), BF16),
    "zero2 whole wan": lambda: trained("wan", zero(2), whole=True),
    "zero2 autocast sd35": lambda: trained("sd35", zero(2, torch_autocast={"enabled": True, "dtype": "bfloat16"})),
    "zero3 qwen": lambda: trained("qwen", zero(3), BF16),
    "zero3 whole sd35": lambda: trained("sd35", zero(3), whole=True),
}
SCENARIOS = {
    **EXACT,
    "fsdp2 drifted": lambda: drifted(sharded()),
    "zero3 drifted": lambda: drifted(zero(3)),
    "fsdp2 closed": closed,
    "zero3 gathered": gathered,
    "zero2 halved inputs": lambda: refusal(halving),
    "zero3 autocast": lambda: refusal(zero(3, torch_autocast={"enabled": True, "dtype": "bfloat16"})),
    "zero2 other autocast": lambda: refusal(zero(2), autocast="bfloat16"),
    "fsdp2 other dtype": lambda: refusal(sharded(), dtype="float32"),
}


if __name__ == "__main__":
    run(SCENARIOS)
