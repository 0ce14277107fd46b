"""What does the work that a scheduler hands out. The vLLM-Omni back end is in `rollout.omni`."""
