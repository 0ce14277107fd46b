"""What the machine has, whatever the engine does with it."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rollout.checks.machine.result import NotRun, Result, Verdict, size
from rollout.checks.machine.subject import Subject
from sleepwake import Sleeper, chunk
from sleepwake.shared_memory import room_in
from sleepwake.sleeper import host_copy_of
from sleepwake.transfer import pins

NVIDIA_DRIVER = Path("/dev/nvidiactl")
_PACKAGES = ("lorasync", "torch", "diffusers", "peft", "transformers", "accelerate", "ray", "vllm-omni")


def usable_gpu(subject: Subject, chosen: bool) -> Result:
    """Check that torch can use the machine's GPU, or else every other check would pass on the CPU.

    `chosen` is whether the user asked for this device.
    """
    if subject.device.type != "cpu":
        free, total = torch.accelerator.get_memory_info(subject.device)
        detail = f"{name_of(subject.device)}, with {size(free)} free of {size(total)}"
        return Result(Verdict.PASS, detail, {"free_bytes": free, "total_bytes": total})
    if chosen or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not NVIDIA_DRIVER.exists():
        raise NotRun("this run is on the CPU")
    cause = f"cannot use it with CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return Result(
        Verdict.FAIL, f"there is an NVIDIA driver, but torch {torch.__version__} {cause}; see docs/install.md"
    )


def shared_memory(subject: Subject) -> Result:
    """Check that /dev/shm has room. The weights are really put there, as a running group may have them already."""
    room = room_in(chunk.SHARED_MEMORY)
    with _host_copy(subject) as chunks:
        private = any(part.private for part in chunks)
    ray = f"Ray's object store its {size(room.promised)}" if room.promised else "nothing to Ray, which is not running"
    return Result.judged(
        f"{size(max(room.spare, 0))} to spare for {size(subject.nbytes)} of weights, leaving {ray}",
        {**{f"{name}_bytes": value for name, value in room._asdict().items()}, "weight_bytes": subject.nbytes},
        {"each replica would keep its own host copy, so enlarge it (Docker: --shm-size)": private},
    )


def pinning(subject: Subject) -> Result:
    """Check that the driver pins the weights' host copy."""
    if not pins(subject.device):
        raise NotRun("it needs a CUDA device")
    with _host_copy(subject) as chunks:
        wanted = [part for part in chunks if part.home == subject.device]
        pinned = sum(part.nbytes for part in wanted if part.pinned().is_pinned())
        total = sum(part.nbytes for part in wanted)
    return Result.judged(
        f"{size(pinned)} of {size(total)}",
        {"pinned_bytes": pinned, "host_bytes": total},
        {"the driver refuses to pin the host copy, so waking is slower": pinned < total},
    )


@contextlib.contextmanager
def _host_copy(subject: Subject) -> Iterator[list[chunk.Chunk]]:
    subject.close_engine()
    with contextlib.closing(Sleeper(subject.pipeline, device=subject.device, directory=subject.sleep_dir)) as sleeper:
        sleeper.sleep()
        yield host_copy_of(sleeper)


def name_of(device: torch.device) -> str:
    """Return a device's name, with its model if torch knows that."""
    module = torch.get_device_module(device)
    return f"{module.get_device_name(device)} ({device})" if hasattr(module, "get_device_name") else str(device)


def environment(device: torch.device) -> dict[str, Any]:
    """Describe the machine and its packages for a bug report, naming no host and no user."""
    packages = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    return {
        "device": name_of(device),
        "system": platform.platform(),
        "python": platform.python_version(),
        "cpus": os.cpu_count(),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,
        "allocator": os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF"),
        "packages": packages,
    }
