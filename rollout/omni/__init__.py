"""Adapter pushes, sleep and rollouts for a vLLM-Omni that you start yourself. Importing this does not import vLLM."""

from rollout.omni.rpc import WORKER_EXTENSION
from rollout.omni.workers import Workers

__all__ = ["WORKER_EXTENSION", "Workers"]
