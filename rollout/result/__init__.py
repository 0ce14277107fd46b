"""What `generate` returns: a `Rollout`, the labels that say what made it, and its file."""
