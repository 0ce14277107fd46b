"""From a live PEFT model to an acknowledged update on a Ray actor, with verification on."""

import dataclasses
import functools
import itertools
import tempfile
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

import peft
import torch

import lora
import rollout
import weightsync
from benchmarks import models, omni_peer, verl_peer
from benchmarks.timing import Row, Work, interleave
from lora.buffer import flat
from weightsync.on_ray.connection import connected_ray
from weightsync.update import unpack

_PARTS = {"snapshot": "`from_peft`", "publish": "`publish`", "verify": "verifying", "verb": "a call that does nothing"}


def _engine_model(layout: str, device: str, layers: int | None = None) -> Any:
    return types.SimpleNamespace(transformer=models.published(layout, device, layers))


class PeftPeer:
    def __init__(self, layout: str, device: str) -> None:
        self._model = models.with_peft(models.published(layout, device), *models.LAYOUTS[layout])

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        peft.set_peft_model_state_dict(self._model, tensors)


def _pusher(engine: Any, trainer: Any, name: str = "policy", *, launcher: bool = True) -> Work:
    versions, weight = itertools.count(), next(weight for weight in trainer.parameters() if weight.requires_grad)

    def push() -> None:
        weight.data[0, 0] = (version := next(versions)) % 2  # new weights each time
        refs = weightsync.publish(lora.Adapter.from_peft(trainer), version=version, name=name)
        engine.update_lora(refs if launcher else dataclasses.replace(refs, owner=None))

    return push


def run(device: torch.device) -> Iterator[Row]:
    for layout in models.LAYOUTS:
        yield from _against_peers(layout, device)
    yield from _scaling(device)


def _against_peers(layout: str, device: torch.device) -> Iterator[Row]:
    ray, share = connected_ray(), 0.2 * (device.type == "cuda")
    actor = ray.remote(
        num_cpus=0, num_gpus=share, runtime_env={"env_vars": {"OMP_NUM_THREADS": str(torch.get_num_threads())}}
    )
    trainer = models.with_peft(models.published(layout, device), *models.LAYOUTS[layout])
    adapter, large = lora.Adapter.from_peft(trainer), layout == "Qwen-Image"
    source, target = (torch.ones(adapter.nbytes, dtype=torch.uint8) for _ in range(2))
    theirs = actor(PeftPeer).remote(layout, device.type)
    model = functools.partial(_engine_model, layout, device.type)
    with (
        rollout.launch(model, device=device.type, gpus_per_replica=share) as engine,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):
        contenders = {
            "ours": _pusher(engine, trainer),
            "elsewhere": _pusher(engine, trainer, "other", launcher=False),
            "peft": lambda: ray.get(theirs.load.remote(ray.put(peft.get_peft_model_state_dict(trainer)))),
            "copy": lambda: target.copy_(source),
            "snapshot": lambda: lora.Adapter.from_peft(trainer),
            "publish": lambda: weightsync.publish(adapter, version=0),
            "verify": lambda: unpack(weightsync.pack(adapter, version=0)),
            "verb": engine.wake,
        }
        if large and omni_peer.AVAILABLE:
            omni = actor(omni_peer.OmniPeer).remote(device.type)
            contenders["omni"] = lambda: ray.get(omni.load.remote(omni_peer.save(trainer, folder)))
            if verl_peer.AVAILABLE:
                contenders["verl"] = lambda: omni_peer.send(omni, trainer, f"ipc://{folder}/adapter")
        # Each starts as its own last push would have left it: with a snapshot's buffer to reuse, or without.
        before = dict.fromkeys(("ours", "snapshot"), contenders["snapshot"]) | {"elsewhere": flat.free_spare}
        times = interleave(contenders, 11 if large else 31, before, warm=3)
    work = f"Update, {layout}: {2 * len(adapter.ranks):,} tensors, {adapter.nbytes / 2**20:.0f} MiB"
    yield Row(work, "PEFT's state dict through `ray.put`", times["ours"], times["peft"], 10)
    if "omni" in times:
        yield Row(work, "a file in memory, and vLLM-Omni's manager", times["ours"], times["omni"], 6)
    if "verl" in times:
        yield Row(work, "verl's bucketed transfer into that manager", times["ours"], times["verl"], 5)
    yield Row(work, "one memory copy", times["ours"], times["copy"], 1 / 4.5 if large else 1 / 7)
    if large:
        yield Row("... treated as another process's", "one memory copy", times["elsewhere"], times["copy"], 1 / 8)
    for part, name in _PARTS.items():
        yield Row(f"... of which {name}", "one memory copy", times[part], times["copy"])


def _scaling(device: torch.device) -> Iterator[Row]:
    targets = models.LAYOUTS["Qwen-Image"][1]
    sizes = {"small": (6, 24), "tensors": (60, 24), "bytes": (6, 240)}
    trainers = {
        name: models.with_peft(models.published("Qwen-Image", device, layers), rank, targets)
        for name, (layers, rank) in sizes.items()
    }
    with rollout.launch(functools.partial(_engine_model, "Qwen-Image", device.type), device=device.type) as engine:
        pushers = {name: _pusher(engine, trainer, name) for name, trainer in trainers.items()}
        times = interleave(pushers, 9, warm=4)
        for name in ("tensors", "bytes"):
            yield Row(
                f"Update with ten times the {name}",
                "ten of the small one",
                times[name],
                [10 * one for one in times["small"]],
                1,
            )
        size = lora.Adapter.from_peft(trainers["bytes"]).nbytes / 2**20
        pid = engine.status()["replicas"][0]["pid"]
        elsewhere = _pusher(engine, trainers["bytes"], "other", launcher=False)
        elsewhere()
        for work, push, most in (
            ("Peak extra host memory in an update", pushers["bytes"], 2),
            ("... treated as another process's", elsewhere, 2.1),
        ):
            flat.free_spare()
            yield Row(work, "the adapter's size", [_peak(push, pid)], [size], 1 / most, "MiB")


def _peak(work: Work, replica: int) -> float:
    """The rise in both processes' private memory, plus that in the object store's live bytes."""
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    state = get_state_from_address(connected_ray().get_runtime_context().gcs_address)

    def used() -> float:
        private = 0
        for pid in ("self", replica):
            with open(f"/proc/{pid}/status") as lines:
                private += next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))
        return (private + get_memory_info_reply(state).store_stats.object_store_bytes_used) / 2**20

    time.sleep(1)
    readings, thread = [used()], threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        readings.append(used())
    return max(readings) - readings[0]
