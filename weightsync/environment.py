"""The environment variables that matter when one process of a training job starts another."""

import os
import re

import torch

_LAUNCHERS = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE|CROSS)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|(TORCHELASTIC|ACCELERATE|FSDP|PARALLELISM_CONFIG|PMI|PMIX|OMPI_COMM_WORLD|MV2_COMM_WORLD)_.*"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS|NPROCS)"
)


def launcher_variables() -> list[str]:
    """Return the variables' names with which torchrun, accelerate, DeepSpeed, MPI or Slurm made this process a rank."""
    return [name for name in os.environ if _LAUNCHERS.fullmatch(name)]


def visibility_variable() -> str:
    """Return the name of the variable that says which cards this process sees."""
    if torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ:
        return "HIP_VISIBLE_DEVICES"
    return "CUDA_VISIBLE_DEVICES"
