"""Packing weights that are sharded in awkward ways. The scenarios run in on_each_rank.py's launch."""

import functools
from unittest import mock

import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import weightsync
from weightsync.weights import buckets
from weightsync.weights.manifest import WeightsManifest
from weightsync.weights.packing import source_of
from weightsync.weights.update import Reader

BF16 = torch.bfloat16
BUCKET = 4096


def small_buckets(size=BUCKET):
    return mock.patch.object(buckets, "BUCKET_BYTES", size)


def refusal(work):
    try:
        work()
    except weightsync.UpdateError as error:
        return str(error)


class Collectives(TorchDispatchMode):
    """Notes the bytes of the largest tensor in each."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so that what it does to its shards comes here
        result = operation(*args, **kwargs or {})
        if "c10d" in operation.namespace:
            self.sizes.append(max(one.nbytes for one in tree_leaves((args, result)) if isinstance(one, torch.Tensor)))
        return result


def ragged():
    """Many buckets in one tensor, odd numbers of rows, too few rows for the second rank, a tie, and a buffer."""
    torch.manual_seed(0)
    small = [nn.Linear(3, 3) for _ in range(12)]
    small[1].weight = small[0].weight
    small[2].register_buffer("counts", torch.arange(3))
    return nn.Sequential(nn.Linear(67, 201), nn.Linear(201, 1), nn.Linear(1, 3), *small)


def values_of(model, dtype=torch.float32):
    parameters = model.named_parameters(remove_duplicate=False)
    buffers = {name: tensor.clone() for name, tensor in model.named_buffers()}
    return {name: tensor.detach().to(dtype, copy=True) for name, tensor in parameters} | buffers


def wrong_in(update, expected):
    manifest = WeightsManifest.decode(update.manifest)
    reader = Reader(manifest, update.buckets)
    found = {entry.name: reader.tensor(entry) for entry in manifest.entries}
    alike = {name for name in found if found[name].dtype == expected[name].dtype and found[name].equal(expected[name])}
    return sorted(expected.keys() - alike)


def packed(source, expected):
    with small_buckets(), Collectives() as collectives:
        update = weightsync.pack_weights(source, version=0)
    sizes = [tensor.nbytes for tensor in expected.values()]
    return {
        "wrong": wrong_in(update, expected),
        "leads": source_of(source, None).leads,
        "gathers": collectives.sizes,
        "tensors": len(sizes),
        "nbytes": sum(sizes),
        "largest tensor": max(sizes),
    }


def mesh_of(*shape):
    return distributed.init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])


def sharded(shape=(2,), dtype=torch.float32, **options):
    model = ragged()
    expected = values_of(model, dtype)
    for module in (model[1], model):
        fsdp.fully_shard(module, mesh=mesh_of(*shape), mp_policy=fsdp.MixedPrecisionPolicy(dtype), **options)
    return model, expected


def left_unsharded():
    """After a pass with no backward the root holds gathered copies, which a step leaves stale."""
    model, expected = sharded(dtype=BF16)
    shards = list(model.parameters())
    with torch.no_grad():
        model(torch.ones(1, 67))
        assert not isinstance(model[0].weight, DTensor)
        for shard in shards:
            shard.mul_(2)
    return packed(model, {name: 2 * tensor for name, tensor in expected.items()} | dict(model.named_buffers()))


def state_dict():
    model, expected = sharded()
    return packed(model.state_dict(), expected)


def every_placement():
    torch.manual_seed(0)
    mesh, other, values = mesh_of(2), mesh_of(1, 2), torch.randn(5, 7)
    cases = {
        "flags": (values > 0, mesh, [Shard(0)]),
        "columns": (values, mesh, [Shard(1)]),
        "another mesh": (values.half(), other, [Replicate(), Shard(0)]),
        "counts": ((100 * values).long(), mesh, [Shard(0)]),
        "both ways": (values, other, [Shard(0), Shard(1)]),
        "replicated": (values, mesh, [Replicate()]),
        "scalar": (values[0, 0], mesh, [Replicate()]),
        "empty": (values[:0], mesh, [Shard(0)]),
    }
    source = {name: distribute_tensor(*case, src_data_rank=None) for name, case in cases.items()}
    source |= {
        "plain": values,
        "strided": source["columns"].T,
        "partial": DTensor.from_local(values, mesh, [Partial()]),
    }
    expected = {name: case[0] for name, case in cases.items()}
    return packed(source, expected | {"plain": values, "strided": values.T, "partial": 2 * values})


def refusals():
    model, _ = sharded()
    weight = model[1].bias.detach()
    sources = [
        {"w": weight, "v": torch.empty(2, device="meta")},
        {"w": weight, "module.w": weight + 1},  # which differ only on the first rank
        model.requires_grad_(False),
    ]
    with Collectives() as collectives:
        messages = [refusal(functools.partial(weightsync.pack_weights, one, version=0)) for one in sources]
    return {"messages": messages, "gathers": collectives.sizes}


def first_fsdp(use_orig_params):
    model = ragged()
    expected = values_of(model, BF16)
    model = fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.CustomPolicy({model[1]}.__contains__),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
        mixed_precision=fsdp.MixedPrecision(BF16),
    )
    pack = functools.partial(weightsync.pack_weights, model, version=0)
    found = {"outside": refusal(pack)}
    with model.summon_full_params(model, writeback=False, rank0_only=True):
        found["summoned to the first"] = refusal(pack)
    with model.summon_full_params(model, writeback=False):
        update = pack()
    return found | {"wrong": wrong_in(update, expected)}


LAYOUTS = {
    "rows": lambda: packed(*sharded()),
    "rows in bf16": lambda: packed(*sharded(dtype=BF16)),
    "hsdp": lambda: packed(*sharded((1, 2))),
    "hsdp of two replicas": lambda: packed(*sharded((2, 1))),
    "left unsharded": left_unsharded,
    "state dict": state_dict,
    "every placement": every_placement,
}
SCENARIOS = {
    **LAYOUTS,
    "refusals": refusals,
    "fsdp1 original parameters": lambda: first_fsdp(True),
    "fsdp1 flat parameters": lambda: first_fsdp(False),
}
