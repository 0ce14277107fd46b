"""lorasync inside vLLM-Omni. Importing this does not import vLLM."""

from rollout.omni.workers import WORKER_EXTENSION, Workers

__all__ = ["WORKER_EXTENSION", "Workers"]
