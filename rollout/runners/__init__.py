"""What turns requests into samples with a diffusers pipeline."""
