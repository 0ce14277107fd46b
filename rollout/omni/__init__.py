"""Adapter pushes, sleep and rollouts for a vLLM-Omni that you start yourself. Importing this does not import vLLM.

Attributes:
    WORKER_EXTENSION: The import path of lorasync's worker extension. Pass it to `Omni` as `worker_extension_cls`, and
        then wrap that `Omni` in `Workers`.
"""

from rollout.omni.rpc import WORKER_EXTENSION
from rollout.omni.workers import Workers

__all__ = ["WORKER_EXTENSION", "Workers"]
