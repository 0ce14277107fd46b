"""A trainer sharded over two ranks with FSDP2, on the same placement group as two engines.

Every rank calls `from_peft`, as that gathers the shards. Rank 0 publishes. Each rank fetches its own samples straight
from the replicas, and the driver sees nothing but rewards.
"""

import argparse
import os
import socket

import ray
import torch
import torch.distributed as distributed
from diffusers import DDPMPipeline
from peft import LoraConfig, get_peft_model
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch.distributed.fsdp import fully_shard

import lora
import rollout
import weightsync

RANKS = 2
SAMPLES = 4  # for each rank


@ray.remote
class Rank:
    def address(self) -> str:
        with socket.create_server((ray.util.get_node_ip_address(), 0)) as free:
            return "tcp://{}:{}".format(*free.getsockname())

    def train(self, rank: int, address: str, model: str, engine: rollout.EngineGroup, iterations: int) -> list[str]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        distributed.init_process_group("nccl" if device == "cuda" else "gloo", address, world_size=RANKS, rank=rank)
        mesh = distributed.init_device_mesh(device, (RANKS,))
        torch.manual_seed(0)
        unet = DDPMPipeline.from_pretrained(model).unet
        get_peft_model(unet, LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_v", "time_emb_proj"]))
        for module in (*unet.down_blocks, *unet.up_blocks, unet):
            fully_shard(module, mesh=mesh)
        optimiser = torch.optim.Adam(
            [weight for weight in unet.parameters() if weight.requires_grad], lr=5e-3, eps=1e-12
        )
        lines = []
        for version in range(iterations):
            adapter = lora.Adapter.from_peft(unet)
            if rank == 0:
                engine.update_lora(weightsync.publish(adapter, version=version))
                engine.wake()
            request = rollout.Request(
                group_size=RANKS * SAMPLES, steps=4, window=(0, 2), seed=version, min_version=version
            )
            batch = engine.generate(request, samples=range(rank * SAMPLES, (rank + 1) * SAMPLES), wait=600)
            own = batch.media[..., 0].float().mean((1, 2)).to(device) / 255  # the reward: how much red
            scores = own.new_empty(RANKS * SAMPLES)
            distributed.all_gather_into_tensor(scores, own)  # and so every rank has its samples before the sleep
            if rank == 0:
                engine.sleep()
            distributed.barrier()

            ratios = (rollout.replay(unet, batch) - batch.log_probs.to(device)).exp()
            (-((own - scores.mean()) / (scores.std() + 1e-6))[:, None] * ratios).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            gap = (ratios - 1).abs().max()
            lines.append(
                f"rank {rank}  version {version}  digest {batch.digest}  reward {own.mean():.3f}  ratio gap {gap:g}"
            )
        distributed.destroy_process_group()
        return lines


def main(model: str, iterations: int) -> None:
    ray.init(os.environ.get("RAY_ADDRESS", "auto"), ignore_reinit_error=True)
    gpu = min(1, ray.cluster_resources().get("GPU", 0))
    bundles = ray.util.placement_group([{"CPU": 1, "GPU": gpu}] * RANKS)
    ranks = [
        Rank.options(
            num_cpus=1, num_gpus=0.9 * gpu, scheduling_strategy=PlacementGroupSchedulingStrategy(bundles, rank)
        ).remote()  # type: ignore[attr-defined]
        for rank in range(RANKS)
    ]
    with rollout.launch(
        model, replicas=RANKS, placement_group=bundles, gpus_per_replica=0.1 * gpu, threads=1
    ) as engine:
        address = ranks[0].address.remote()
        for lines in ray.get(
            [one.train.remote(rank, address, model, engine, iterations) for rank, one in enumerate(ranks)]
        ):
            print("\n".join(lines))
    ray.util.remove_placement_group(bundles)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--iterations", type=int, default=8)
    main(**vars(parser.parse_args()))
