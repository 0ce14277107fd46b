"""From a whole live denoiser to an acknowledged update on a sleeping Ray actor, with verification on."""

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
import threading
import time
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

import rollout
import weightsync
from benchmarks import verl_peer
from benchmarks.timing import Row, Work, interleave
from sleepwake.transfer import return_host_memory
from weightsync.on_ray.connection import connected_ray
from weightsync.weights.buckets import BUCKET_BYTES

_BLOCKS = {"large": 28, "small": 2}


def _denoiser(size: str, device: str) -> Any:
    """Qwen-Image's class at a third of its width, in bf16. The values are one tile of noise, which is quick to make."""
    with init_empty_weights():
        model = diffusers.QwenImageTransformer2DModel(
            num_layers=_BLOCKS[size], num_attention_heads=8, joint_attention_dim=64
        )
    torch.nn.Module.to(model, torch.bfloat16).to_empty(device=device)
    noise = torch.randn(1 << 23, generator=torch.Generator().manual_seed(0)).bfloat16()
    for number, weight in enumerate(model.parameters()):
        weight.data.view(-1).copy_(noise[number : number + weight.numel()])
    return model


def _engine_model(size: str, device: str) -> Any:
    return types.SimpleNamespace(transformer=_denoiser(size, device))


class Peer:
    def __init__(self, device: str) -> None:
        self._model = _denoiser("large", device).requires_grad_(False)
        self._device = torch.device(device)

    def load(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._model.load_state_dict(tensors)

    def receive(self, address: str) -> None:
        """verl's receiver, with each bucket copied straight into the weights."""
        weights = self._model.state_dict()

        def take(bucket: verl_peer.Bucket) -> None:
            for name, tensor in bucket:
                weights[name].copy_(tensor)

        verl_peer.receive(address, self._device, take)


class Pusher:
    def __init__(self, engine: Any, trainer: Any) -> None:
        self.engine, self.trainer = engine, trainer
        self.nbytes = sum(weight.nbytes for weight in trainer.parameters())
        self._versions = itertools.count()

    def __call__(self, *, launcher: bool = True) -> None:
        version = next(self._versions)
        for weight in self.trainer.parameters():  # or a chunk would find its twin in the last version's
            weight.data.view(-1)[0] = version
        refs = weightsync.publish_weights(self.trainer, version=version)
        self.engine.update_weights(refs if launcher else dataclasses.replace(refs, owner="another process"))


def run(device: torch.device) -> Iterator[Row]:
    # Ray would spill early: the sum, an update and the group's copy of it only just fit a small machine's store.
    os.environ.setdefault("RAY_object_spilling_threshold", "1")
    naive = _as_a_state_dict(device)
    with _pushing("large", device) as large:
        yield from _against_peers(large, naive, device)
        with _pushing("small", device) as small:
            yield from _scaling(large, small)
        yield _waking(large)


@contextlib.contextmanager
def _pushing(size: str, device: torch.device) -> Iterator[Pusher]:
    model = functools.partial(_engine_model, size, "cpu")
    with rollout.launch(model, device=device.type, gpus_per_replica=_share(device), asleep=True) as engine:
        yield Pusher(engine, _denoiser(size, device.type))


def _share(device: torch.device) -> float:
    return 0.2 * (device.type == "cuda")


@contextlib.contextmanager
def _peer(device: torch.device) -> Iterator[Any]:
    ray, threads = connected_ray(), {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    peer = ray.remote(num_cpus=0, num_gpus=_share(device), runtime_env={"env_vars": threads})(Peer).remote(device.type)
    try:
        yield peer
    finally:
        ray.kill(peer)


def _as_a_state_dict(device: torch.device) -> list[float]:
    """On its own, as each side holds three times the model: beside an engine, that fills a machine of 24 GB."""
    ray, trainer = connected_ray(), _denoiser("large", device.type)
    with _peer(device) as peer:
        times = _in_turns({"alone": lambda: ray.get(peer.load.remote(ray.put(trainer.state_dict())))}, 7)
    return_host_memory()
    return times["alone"]


def _against_peers(ours: Pusher, naive: list[float], device: torch.device) -> Iterator[Row]:
    trainer = ours.trainer
    contenders: dict[str, Work] = {"ours": ours}
    with _peer(device) as peer, tempfile.TemporaryDirectory() as folder:
        if verl_peer.AVAILABLE:
            contenders["verl"] = lambda: verl_peer.send(peer, trainer.state_dict(), f"ipc://{folder}/weights")
        times = _in_turns(contenders, 7)
    work = f"Weights: {len(trainer.state_dict()):,} tensors, {ours.nbytes / 2**30:.2f} GiB"
    yield Row(work, "a state dict through `ray.put`", times["ours"], naive, 3)
    if "verl" in times:
        yield Row(work, "verl's bucketed transfer", times["ours"], times["verl"])


def _scaling(large: Pusher, small: Pusher) -> Iterator[Row]:
    times = _in_turns({"large": large, "small": small, "other": functools.partial(large, launcher=False)}, 3)
    yield Row("... treated as another process's", "the launcher's", times["other"], times["large"])
    scale = large.nbytes / small.nbytes
    linear = f"{scale:.1f} times a small model's"
    yield Row("Weights: time", linear, times["large"], [scale * one for one in times["small"]], 1)
    own, other, of_small = _peaks(large, launcher=True), _peaks(large, launcher=False), _peaks(small, launcher=True)
    yield Row("Weights: all extra memory", linear, [sum(own.values())], [scale * sum(of_small.values())], 1, "MiB")
    private = max(rise for rises in (own, other) for holder, rise in rises.items() if holder != "shared")
    yield Row("Weights: most in any one process", "three buckets", [private], [3 * BUCKET_BYTES / 2**20], 1, "MiB")


def _in_turns(contenders: Mapping[str, Work], rounds: int) -> dict[str, list[float]]:
    return interleave(contenders, rounds, dict.fromkeys(contenders, _settle), warm=2)


def _settle() -> None:
    """Ray frees objects up to a second late, and would spill the next push for lack of their room."""
    time.sleep(1.2)


def _waking(pusher: Pusher) -> Row:
    engine = pusher.engine

    def sleep(push: bool) -> None:
        engine.sleep(2)
        if push:
            pusher()
        time.sleep(6)  # a virtual machine's host takes back idle pages within seconds, and they then cost more

    before = {"pushed": functools.partial(sleep, push=True), "plain": functools.partial(sleep, push=False)}
    times = interleave(dict.fromkeys(before, engine.wake), 3, before)
    return Row("Wake from level 2 after new weights", "with no push", times["pushed"], times["plain"], 1 / 1.05)


def _peaks(pusher: Pusher, *, launcher: bool) -> dict[str, float]:
    """The rise, in MiB, in each process's private pages; and "shared", in the object store and the host copies."""
    import psutil
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(connected_ray().get_runtime_context().gcs_address)
    own = psutil.Process()
    pids = [own.pid, *(one.pid for one in own.children(recursive=True) if one.name().startswith("ray::"))]

    def used() -> dict[str, int]:
        found = {"shared": get_memory_info_reply(state).store_stats.object_store_bytes_used}
        for path in Path("/dev/shm").glob("lorasync-*"):
            with contextlib.suppress(OSError):
                found["shared"] += path.stat().st_size
        for pid in pids:
            with contextlib.suppress(OSError, StopIteration), open(f"/proc/{pid}/status") as lines:
                found[str(pid)] = next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))
        return found

    _settle()
    readings, thread = [used()], threading.Thread(target=pusher, kwargs={"launcher": launcher})
    thread.start()
    while thread.is_alive():
        readings.append(used())
    return {key: (max(one.get(key, 0) for one in readings) - first) / 2**20 for key, first in readings[0].items()}
