"""Trainers on two ranks. test_ranks.py runs this once, and reads what each scenario found on each rank."""

import contextlib
import datetime
import functools
import gc
import json
import sys
import types
import warnings
from pathlib import Path

import peft
import torch
from torch import distributed
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.nn.parallel import DistributedDataParallel

import lora
import rollout
import weightsync
from tests.distributed import gathers
from tests.support import engines, tiny
from tests.support.adapters import ATTENTION, trainer_for, with_peft
from tests.support.engines import request
from tests.support.trainers import MODES, denoisers, distance, pair, trained

BF16 = torch.bfloat16


def blocks_of(model):
    names = ("transformer_blocks", "single_transformer_blocks", "blocks", "down_blocks", "up_blocks")
    return [block for name in names for block in getattr(model, name, ())]


def ddp(model):
    return DistributedDataParallel(model)


def fsdp2(model, **policy):
    mesh, inner = distributed.init_device_mesh("cpu", (2,)), getattr(model, "get_base_model", lambda: model)()
    for module in (*blocks_of(inner), model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(**policy))
    return model


def fsdp1(model, **policy):
    units = set(blocks_of(model))
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.CustomPolicy(units.__contains__),
        device_id=torch.device("cpu"),
        use_orig_params=True,
        mixed_precision=fsdp.MixedPrecision(**policy),
    )


def by_hand(model):
    """A policy under which an engine with a plain `dtype` is exact too."""
    mesh, policy = (
        distributed.init_device_mesh("cpu", (2,)),
        fsdp.MixedPrecisionPolicy(**NARROW, cast_forward_inputs=False),
    )
    kept = {weight for weight in model.parameters() if weight.dtype == torch.float32 and not weight.requires_grad}
    for module in (*blocks_of(model), model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=kept)
    return model


def wrapped(trainer, wrap):
    return types.SimpleNamespace(**{name: wrap(model) for name, model in vars(trainer).items()})


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shuffled(name, wrap, mode="float32", invariant=True, checkpointing=None):
    """The ranks draw from other batches, other denoisers, and steps with nothing to score."""
    engine, trainer = pair(name, max_batch_size=3, **MODES[mode] | ({} if invariant else {"fused_lora": True}))
    _, alone = pair(name, **MODES[mode])
    asks = [{"group_size": 4 if name == "ddpm" else 2, "shared_noise": True}, {"window": (2, 3), "seed": 1}]
    pool = rollout.Rollout.concat([engine.generate(request(name, **ask)) for ask in asks])
    for model in vars(trainer).values():
        if checkpointing == "diffusers":
            model.enable_gradient_checkpointing()
        elif checkpointing:
            apply_activation_checkpointing(model, check_fn=set(blocks_of(model)).__contains__)
    trainer, gaps = wrapped(trainer, wrap), []
    draws = [
        [([0, 1, 2], [0, 0, 0]), ([3, 4, 0], [3, 0, 1])],
        [([5, 4], [2, 3]), ([1, 3], [2, 2])],
    ]
    for both in draws:
        rows, steps = both[distributed.get_rank()]
        steps = torch.tensor(steps)[:, None]
        log_probs = rollout.replay(trainer, pool, samples=rows, steps=steps, guidance="detached")
        log_probs.sum().backward()
        gaps.append((log_probs - pool.log_probs[rows].gather(1, steps)).abs().max().item())
        for rows, steps in both:
            steps = torch.tensor(steps)[:, None]
            own = rollout.replay(alone, pool, samples=rows, steps=steps, guidance="detached")
            (own.sum() / 2).backward()
    found, expected = (torch.cat([whole(one.grad).flatten() for one in trained(each)]) for each in (trainer, alone))
    own = pool[[0, 3, 4]] if distributed.get_rank() else pool[[1, 2]]
    sigma = 0.95 if distributed.get_rank() else 0.1
    rollout.predict(trainer, own, own.final_latents, sigma).sum().backward()
    return {"gap": max(gaps), "gradient": distance(found, expected), "diagnosed": rollout.diagnose(trainer, own).gap}


def sized(wrap):
    """One request has input images of two sizes. One rank draws both kinds, and the other only one."""
    (engine, trainer), (_, alone) = pair("flux_kontext"), pair("flux_kontext")
    batch = engine.generate(request("flux_kontext", inputs={"image": [tiny.image(0, 12, 8), tiny.image(1, 8, 12)]}))
    trainer, draws = wrapped(trainer, wrap), [[3, 0], [1, 0]]
    rows = draws[distributed.get_rank()]
    log_probs = rollout.replay(trainer, batch, samples=rows, steps=0)
    log_probs.sum().backward()
    (rollout.replay(alone, batch, samples=[*draws[0], *draws[1]], steps=0).sum() / 2).backward()
    found, expected = (torch.cat([whole(one.grad).flatten() for one in trained(each)]) for each in (trainer, alone))
    gap, own = (log_probs - batch.log_probs[rows, :1]).abs().max().item(), batch[rows]
    predicted, wanted = (rollout.predict(each, own, own.final_latents, 0.5) for each in (trainer, alone))
    predicted.sum().backward()
    assert torch.equal(predicted, wanted)
    return {"gap": gap, "gradient": distance(found, expected), "diagnosed": rollout.diagnose(trainer, own).gap}


def mixed(name, wrap, stored=torch.float32, pushed=BF16, change=None):
    """A bf16 engine, and a trainer with float32 masters. Two versions, each with a later epoch."""
    engine, trainer = engines.engine(name, dtype=BF16), denoisers(name, stored)
    trainer_for(trainer, [*ATTENTION, "proj_out"])
    if change:
        change(trainer.transformer)
    trainer = wrapped(trainer, wrap)
    optimiser, found = torch.optim.Adam(trained(trainer), lr=1e-2), {"gaps": [], "warnings": []}
    for version in range(2):
        with contextlib.ExitStack() as stack:
            if isinstance(trainer.transformer, fsdp.FullyShardedDataParallel):
                stack.enter_context(fsdp.FullyShardedDataParallel.summon_full_params(trainer.transformer))
            engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer, dtype=pushed), version=version))
        rank = distributed.get_rank()
        batch = engine.generate(request(name, steps=3), samples=range(2 * rank, 2 * rank + 2))
        if version == 0:
            found["causes"] = rollout.diagnose(trainer, batch).causes
        for epoch in range(2):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                log_probs = rollout.replay(trainer, batch, on_mismatch="warn")
            found["warnings"].append([str(one.message) for one in caught if one.category is rollout.ReplayMismatch])
            found["gaps"] += [] if epoch else [(log_probs - batch.log_probs).abs().max().item()]
            log_probs.sum().backward()
            optimiser.step()
            optimiser.zero_grad()
    found["later"] = rollout.diagnose(trainer, batch).causes
    return found


@contextlib.contextmanager
def no_collectives_but_fsdps():
    with torch.profiler.profile() as profile:
        yield
    collectives = [event for event in profile.events() if event.name.startswith(("c10d::", "_c10d_functional::"))]
    assert collectives
    for event in collectives:
        while event and not event.name.startswith("FSDP::"):
            event = event.cpu_parent
        assert event, "a collective outside FSDP's own"


def off_policy_first(wrap):
    """A mismatch that must not be reported while the weights are off the snapshot, and must be once they are back."""
    engine, trainer = pair("sd35")
    trainer.transformer.proj_out.bias.data += 0.1
    trainer = wrapped(trainer, wrap)
    engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=0))
    batch, weights, counts = engine.generate(request("sd35", steps=2)), trained(trainer), []
    for factor in (0.5, 2):
        with torch.no_grad(), warnings.catch_warnings(record=True) as caught, no_collectives_but_fsdps():
            warnings.simplefilter("always")
            weights[-1].mul_(factor)
            rollout.replay(trainer, batch, on_mismatch="warn")
        counts.append(sum(one.category is rollout.ReplayMismatch for one in caught))
    return counts


def state_dicts():
    """The usual export from FSDP2, a gathered state dict: with no config, partial, with another alpha, and right."""
    engine, trainer = pair("sd35")
    model = fsdp2(trainer.transformer)
    tensors = {name: whole(one) for name, one in peft.get_peft_model_state_dict(model).items()}
    partial = {name: one for name, one in tensors.items() if "to_v" not in name}
    config, said = model.peft_config["default"].to_dict(), []
    pushes = [(tensors, None), (partial, config), (tensors, config | {"lora_alpha": 3}), (tensors, config)]
    for version, push in enumerate(pushes, 1):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*alpha = rank")
            engine.update_lora(weightsync.pack(lora.Adapter.from_state_dict(*push), version=version))
        try:
            rollout.replay(model, engine.generate(request("sd35", steps=2)))
            said.append(None)
        except rollout.ReplayMismatch as error:
            said.append(str(error).splitlines()[1].partition(":")[0])
    return said


def retrained(wrap, dtype=torch.float32, head_only=False):
    """Real steps on the whole denoiser, or on a head beside a LoRA, each pushed and replayed."""
    engine, trainer = engines.engine("sd35", dtype=dtype), denoisers("sd35")
    trainer.transformer.requires_grad_(True)
    for buffer in trainer.transformer.buffers():
        buffer.data = buffer.data.to(dtype)  # as FSDP casts only parameters
    if head_only:
        trainer.transformer = with_peft(trainer.transformer, modules_to_save=["proj_out"])
    trainer, rank = wrapped(trainer, wrap), distributed.get_rank()
    optimiser, found = torch.optim.Adam(trained(trainer), lr=1e-3), {"gaps": [], "bases": []}
    for version in range(3):
        with gathers.small_buckets(1 << 16):
            engine.update_weights(weightsync.pack_weights(trainer, version=version))
        if head_only:
            engine.update_lora(weightsync.pack(lora.Adapter.from_peft(trainer), version=version))
        batch = engine.generate(request("sd35", steps=2), samples=[2 * rank])
        log_probs = rollout.replay(trainer, batch)
        found["gaps"].append((log_probs - batch.log_probs).abs().max().item())
        found["bases"].append(batch.base)
        if version < 2:
            (log_probs.sum() * (rank + 1)).backward()
            with torch.no_grad():
                rollout.replay(trainer, batch)  # which leaves FSDP2's root gathered through the step
            optimiser.step()
            optimiser.zero_grad()
    state = {name: whole(tensor) for name, tensor in trainer.transformer.state_dict().items()}
    fresh = tiny.make("sd35")
    if head_only:
        head = {name: state[f"base_model.model.proj_out.modules_to_save.default.{name}"] for name in ("weight", "bias")}
        fresh.transformer.proj_out.load_state_dict(head)
    else:
        fresh.transformer.load_state_dict({name.removeprefix("module."): one for name, one in state.items()})
    with rollout.Engine(fresh, dtype=dtype, device="cpu") as other:
        return found | {"fresh": other.generate(request("sd35", steps=2), samples=[0]).base}


def second_ranks_refs():
    model = fsdp2(denoisers("sd35").transformer.requires_grad_(True))
    if distributed.get_rank() == 0:
        return {"digest": weightsync.pack_weights(model, version=0).digest}
    refs = weightsync.publish_weights(model, version=0)
    with engines.engine("sd35") as engine:
        refusal = gathers.refusal(lambda: engine.update_weights(refs))
    return {
        "digest": refs.digest,
        "refusal": refusal,
        "ray": "ray" in sys.modules and sys.modules["ray"].is_initialized(),
    }


def weights_off_policy_first(dtype, source=lambda model: model):
    """As `off_policy_first`, for a whole denoiser with no adapter."""
    engine, model = engines.engine("sd35", dtype=dtype), fsdp2(denoisers("sd35").transformer.requires_grad_(True))
    weight, counts = model.transformer_blocks[0].attn.to_v.weight, []
    model.proj_out.register_forward_hook(lambda *call: call[2] + 0.1)
    engine.update_weights(weightsync.pack_weights(source(model), version=0))
    batch = engine.generate(request("sd35", steps=2))
    for factor in (0.5, 2):
        with torch.no_grad(), warnings.catch_warnings(record=True) as caught, no_collectives_but_fsdps():
            warnings.simplefilter("always")
            weight.mul_(factor)
            rollout.replay(model, batch, on_mismatch="warn")
        counts.append(sum(one.category is rollout.ReplayMismatch for one in caught))
    return counts


def nudge(model):
    model.proj_out.base_layer.weight.data[-1, -1] += 1  # on the second rank's shard


NARROW = {"param_dtype": BF16, "reduce_dtype": torch.float32}
RIGHT = functools.partial(fsdp2, **NARROW, cast_forward_inputs=False)
SHUFFLED = {
    "ddp sizes": lambda: sized(ddp),
    "fsdp2 sizes": lambda: sized(fsdp2),
    "ddp ddpm": lambda: shuffled("ddpm", ddp),
    "ddp wan22": lambda: shuffled("wan22", ddp, checkpointing="diffusers"),
    "ddp sd35 autocast": lambda: shuffled("sd35", ddp, "autocast", checkpointing="torch"),
    "ddp wan22 inexact": lambda: shuffled("wan22", ddp, invariant=False),
    "fsdp2 sdxl": lambda: shuffled("sdxl", fsdp2),
    "fsdp2 qwen": lambda: shuffled("qwen", fsdp2, checkpointing="diffusers"),
    "fsdp2 qwen autocast": lambda: shuffled("qwen", fsdp2, "autocast", checkpointing="torch"),
    "fsdp2 flux": lambda: shuffled("flux", fsdp2, checkpointing="torch"),
    "fsdp2 wan22": lambda: shuffled("wan22", fsdp2, checkpointing="torch"),
    "fsdp2 wan22 inexact": lambda: shuffled("wan22", fsdp2, invariant=False),
}
RETRAINED = {
    "ddp whole": lambda: retrained(ddp),
    "fsdp2 whole": lambda: retrained(fsdp2),
    "fsdp2 whole bf16": lambda: retrained(RIGHT, BF16),
    "fsdp2 head": lambda: retrained(fsdp2, head_only=True),
}
SCENARIOS = {
    **SHUFFLED,
    **RETRAINED,
    **gathers.SCENARIOS,
    "second rank's refs": second_ranks_refs,
    **{f"recipe {name}": functools.partial(mixed, name, by_hand, BF16) for name in ("sd35", "flux", "qwen", "wan22")},
    "fsdp2 default": lambda: mixed("flux", functools.partial(fsdp2, **NARROW)),
    "fsdp2 norms": lambda: mixed("wan", RIGHT),
    "fsdp2 masters pushed": lambda: mixed("flux", RIGHT, pushed=None),
    "fsdp2 other base": lambda: mixed("flux", RIGHT, change=nudge),
    "fsdp1 masters": lambda: mixed("sd35", functools.partial(fsdp1, **NARROW, buffer_dtype=BF16)),
    "fsdp1 uncast": lambda: mixed(
        "sd35", functools.partial(fsdp1, **NARROW, buffer_dtype=BF16, cast_root_forward_inputs=False)
    ),
    "fsdp2 state dicts": state_dicts,
    "fsdp2 off policy": lambda: off_policy_first(fsdp2),
    "fsdp2 weights off policy": lambda: weights_off_policy_first(torch.float32),
    "fsdp2 cast state off policy": lambda: weights_off_policy_first(BF16, lambda model: model.state_dict()),
}


def run(scenarios):
    """Write what each scenario finds on this rank, in the folder that the command line names."""
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    warnings.simplefilter("error", rollout.ReplayMismatch)
    results = {name: scenarios[name]() for name in scenarios}
    Path(sys.argv[1], f"{distributed.get_rank()}.json").write_text(json.dumps(results))
    gc.collect()  # DDP can deadlock if it outlives its gloo group
    distributed.destroy_process_group()


if __name__ == "__main__":
    run(SCENARIOS)
