"""Updates of weights that are not LoRA, through the `load_weights` of vLLM-Omni's own models."""
