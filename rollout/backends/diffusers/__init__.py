"""The default back end: a diffusers pipeline in this process."""
