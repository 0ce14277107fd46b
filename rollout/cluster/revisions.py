"""Keeping a group on one commit of a hub id, whose branch may move while the group lives."""

import contextlib
import dataclasses
import os
from pathlib import Path

from rollout.config import EngineConfig


def cached_commit(config: EngineConfig) -> str | None:
    """The commit of the model that has just been loaded, or None if it did not come from the hub."""
    import huggingface_hub

    if not isinstance(config.model, str | os.PathLike) or os.path.exists(config.model):
        return None
    revision = config.backend_options.get("revision")
    with contextlib.suppress(huggingface_hub.errors.HFValidationError):  # such as a URI, which vLLM-Omni takes
        index = huggingface_hub.try_to_load_from_cache(os.fspath(config.model), "model_index.json", revision=revision)
        if isinstance(index, str):
            return Path(index).parent.name
    return None


def at_commit(config: EngineConfig, commit: str) -> EngineConfig:
    """`config` with its hub id replaced by that commit's folder, which holds the files that its back end fetches."""
    import huggingface_hub
    from diffusers import DiffusionPipeline

    download = DiffusionPipeline.download if config.backend == "diffusers" else huggingface_hub.snapshot_download
    return dataclasses.replace(config, model=download(os.fspath(config.model), revision=commit))
