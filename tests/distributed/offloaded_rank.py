"""FSDP2 with CPU offload on two ranks of the simulated device. As under NCCL, a collective refuses host tensors."""

import pytest
import torch
from torch import distributed
from torch.distributed import fsdp

import lora
import rollout
import weightsync
from sleepwake import Sleeper
from tests.distributed import gathers
from tests.support import devices, engines, simdevice, tiny  # noqa: F401
from tests.support.adapters import with_peft


class DeviceOnly(distributed.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = distributed.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "deviceonly"

    def _all(self, tensor):
        """Every rank's, on the host."""
        if tensor.is_cpu:
            raise RuntimeError("no backend for tensors on the CPU")
        parts = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(self.size())]
        self._gloo.allgather([parts], [tensor.cpu().contiguous()]).wait()
        return torch.stack(parts)

    def _done(self, target, value):
        target.copy_(value.view(target.shape))
        future = torch.futures.Future()
        future.set_result(target)
        return torch._C._distributed_c10d._create_work_from_future(future)

    def _allgather_base(self, output, tensor, options=None):
        return self._done(output, self._all(tensor))

    all_gather_single = _allgather_base

    def allgather_into_tensor_coalesced(self, outputs, tensors, options=None):
        return [self._allgather_base(*pair) for pair in zip(outputs, tensors, strict=True)][-1]

    all_gather_single_coalesced = allgather_into_tensor_coalesced

    def allreduce(self, tensors, options):
        assert options.reduceOp == distributed.ReduceOp.MAX
        return self._done(tensors[0], self._all(tensors[0]).amax(0))

    def _reduce_scatter_base(self, output, tensor, options):
        return self._done(output, self._all(tensor).mean(0).chunk(self.size())[self.rank()])

    reduce_scatter_single = _reduce_scatter_base

    @property
    def group_name(self):
        return distributed.distributed_c10d._world.pg_names[self]


def whole_weights(mesh):
    """Shards on the host pass through the device a bucket at a time."""
    model, updates = gathers.ragged(), []
    expected = gathers.values_of(model, torch.bfloat16)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    fsdp.fully_shard(model, mesh=mesh, mp_policy=policy, offload_policy=fsdp.CPUOffloadPolicy())
    with gathers.small_buckets():
        peak = devices.peak(lambda: updates.append(weightsync.pack_weights(model, version=0)))
    assert 0 < peak <= gathers.BUCKET
    assert gathers.wrong_in(updates[0], expected) == []


def main():
    distributed.Backend.register_backend("deviceonly", DeviceOnly, devices=["sim"])
    distributed.init_process_group("deviceonly")
    model = with_peft(tiny.make("sd3").transformer)
    expected, mesh = lora.Adapter.from_peft(model).digest, distributed.init_device_mesh("sim", (2,))
    for module in (*model.transformer_blocks, model):
        fsdp.fully_shard(module, mesh=mesh, offload_policy=fsdp.CPUOffloadPolicy())
    assert all(weight.is_cpu for weight in model.parameters())
    for buffer in model.buffers():
        buffer.data = buffer.data.cpu()  # so that nothing but FSDP says where the model computes

    adapter = lora.Adapter.from_peft(model)
    assert adapter.digest == expected
    engine = engines.engine("sd3", device="sim:0")
    engine.update_lora(weightsync.pack(adapter, version=0))
    batch = engine.generate(engines.request("sd3", False, steps=2, window=(0, 1)))
    assert rollout.Denoisers(model, ["transformer"]).device.type == "sim"
    for buffer in model.buffers():
        buffer.data = buffer.data.to("sim")
    log_probs = rollout.replay(model, batch)
    log_probs.sum().backward()
    assert torch.equal(log_probs.cpu(), batch.log_probs)
    assert any(weight.grad.to_local().any() for weight in model.parameters() if weight.requires_grad)
    batch.log_probs.add_(1)  # so that diagnosis goes on to gather the base weights
    assert not [cause for cause in rollout.diagnose(model, batch).causes if "other base weights" in cause]
    with pytest.raises(ValueError, match="its own CPU offload"):
        Sleeper(model, keep_trainable=True)
    whole_weights(mesh)
    print("exact", flush=True)


if __name__ == "__main__":
    main()
