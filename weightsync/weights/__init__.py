"""Updates of weights that are not LoRA: any of a model's tensors, by name, in buckets."""
