"""From the GPUs that Ray has assigned to a replica to the device that it computes on.

Nothing here makes a CUDA context, as a replica that starts asleep may find its card full.
"""

import dataclasses
import os
from collections.abc import Sequence

import torch

from rollout.backends import executor
from rollout.config import EngineConfig
from weightsync.environment import visibility_variable

GpuIds = Sequence[int | str]  # as `ray.get_gpu_ids` gives them: the node's own names for its cards


def on_assigned_gpu(config: EngineConfig, assigned: GpuIds) -> EngineConfig:
    """Return `config` with its device settled, or raise if torch cannot use the GPU that it is meant to have."""
    kind, _, index = ("" if config.device is None else str(config.device)).partition(":")
    if kind not in ("", "cuda"):
        return config
    by_visibility = config.backend == "vllm-omni"
    if by_visibility and assigned:
        _show_only(assigned, config.ranks)
    if not torch.cuda.is_available():
        if kind or (assigned and not torch.accelerator.is_available()):  # Ray calls Intel's and Apple's GPUs too
            raise RuntimeError(_why_unusable(config, assigned))
        return config
    if index:
        _check_seen(int(index), f"device={str(config.device)!r}")
        return config
    if assigned:
        first = torch_indices(assigned, os.environ.get(visibility_variable()))[0]
        _check_seen(first, f"Ray's GPU {_listed(assigned)}")
    else:
        first = 0
        if not kind or torch.cuda.device_count() > 1:
            executor.warn(
                "Ray gave a replica no GPU, so it takes the first that its node shows, whoever else is using that. "
                "Reserve a share with gpus_per_replica, such as 0.1, or say where it computes with device="
            )
    return config if by_visibility else dataclasses.replace(config, device=torch.device("cuda", first))


def make_current(device: torch.device | str | None) -> None:
    """Make `device` this thread's own. Torch ends many calls by going back to that, which makes a context there."""
    kind, _, index = str(device).partition(":")
    accelerator = torch.accelerator.current_accelerator()
    if index and accelerator is not None and kind == accelerator.type:
        torch._C._accelerator_maybeExchangeDevice(int(index))  # the public way would make a context at once


def torch_indices(assigned: GpuIds, visible: str | None) -> list[int]:
    """Return torch's numbers for Ray's ids, in order. `visible` is CUDA_VISIBLE_DEVICES, narrowed by Ray or not."""
    ids = [str(gpu).strip() for gpu in assigned]
    if visible is None and all(gpu.isdecimal() for gpu in ids):
        return sorted(map(int, ids))
    shown = [gpu.strip() for gpu in (visible or "").split(",")]
    if not set(ids) <= set(shown):
        raise RuntimeError(
            f"Ray gave this replica GPU {_listed(assigned)}, but its {visibility_variable()} is {visible!r}; "
            "set that before Ray starts on the node, and do not change it in a worker"
        )
    return sorted(map(shown.index, ids))


def _show_only(assigned: GpuIds, ranks: int) -> None:
    """Hide all but the assigned GPUs, as vLLM-Omni's workers take the first cards that they see."""
    if ranks > len(assigned):
        raise ValueError(
            f"the parallel sizes need {ranks} GPUs, but Ray gave this replica {len(assigned)}; "
            f"pass gpus_per_replica={ranks}"
        )
    visible = os.environ.get(visibility_variable())
    indices = torch_indices(assigned, visible)
    cards = indices if visible is None else [visible.split(",")[index].strip() for index in indices]
    os.environ[visibility_variable()] = _listed(cards)


def _check_seen(index: int, what: str) -> None:
    count = torch.cuda.device_count()
    if index >= count:
        raise RuntimeError(
            f"{what} is cuda:{index}, but this replica's torch sees {count} GPU(s), with {visibility_variable()}="
            f"{os.environ.get(visibility_variable())!r}. Leave the device's index out to use the card "
            "that Ray assigns, and give Ray no more GPUs than the node has"
        )


def _why_unusable(config: EngineConfig, assigned: GpuIds) -> str:
    wanted = f"Ray gave this replica GPU {_listed(assigned)}" if assigned else f"device is {str(config.device)!r}"
    if not (torch.version.cuda or torch.version.hip):
        cause = f"its torch {torch.__version__} is a CPU build. Install a CUDA build on that node"
    elif not assigned and os.environ.get(visibility_variable()) == "":
        cause = "Ray gave this replica no GPU, and its node shows it none. Pass gpus_per_replica, such as 0.1"
    else:
        cause = (
            f"its torch {torch.__version__} cannot use it: {_cuda_error()}. If the node's driver is missing or too "
            f"old for CUDA {torch.version.cuda or torch.version.hip}, update it or install a torch built for it"
        )
    return f'{wanted}, but {cause}, or pass device="cpu" to sample on the CPU'


def _cuda_error() -> str:
    """Return why CUDA cannot start, which `is_available` does not say."""
    try:
        torch.cuda.init()
    except Exception as error:
        return f"{error}".rstrip(". \n")
    return "it finds no device"


def _listed(ids: GpuIds) -> str:
    return ",".join(map(str, ids))
