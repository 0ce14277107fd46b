"""verl on a CPU, with the options that VeRL-Omni adds to its config. Importing it chooses verl's platform."""

import dataclasses
import types

from omegaconf import OmegaConf
from verl.base_config import BaseConfig
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.workers.config import RolloutConfig


class Cpu(PlatformCUDA):
    """It places work as on CUDA."""

    device_name = "cpu"
    device_module = types.SimpleNamespace(
        **dict.fromkeys(("set_device", "synchronize", "empty_cache"), lambda *_: None)
    )

    def current_device(self):
        return 0

    def is_ipc_supported(self):
        return False


set_platform(Cpu())


@dataclasses.dataclass
class Rollout(RolloutConfig):
    rollout_attn_backend: str = "TORCH_SDPA"
    step_execution: bool = False
    pipeline: dict | None = None
    algo: dict | None = None


@dataclasses.dataclass
class Model(BaseConfig):
    local_path: str = ""
    architecture: str = ""
    algorithm: str = "flow_grpo"
    lora_rank: int = 4
    lora: dict | None = None
    extra_tokenizers: dict | None = None


def configured(folder, architecture, pipeline, algo, *overrides):
    """A trainer's config. `overrides` are as on its command line, under actor_rollout_ref."""
    sampling = {"pipeline": pipeline, "algo": algo}
    rollout = {
        "_target_": f"{__name__}.Rollout", "name": "lorasync", "dtype": "float32", "load_format": "safetensors",
        "tensor_model_parallel_size": 1, "data_parallel_size": 1, "pipeline_model_parallel_size": 1,
        "n_gpus_per_node": 2, "disaggregation": {"enabled": False}, "prometheus": {"enable": False},
        "disable_log_stats": True, "val_kwargs": sampling, **sampling,
    }  # fmt: skip
    model = {"_target_": f"{__name__}.Model", "local_path": folder, "architecture": architecture}
    both = OmegaConf.merge({"rollout": rollout, "model": model}, OmegaConf.from_dotlist(list(overrides)))
    return OmegaConf.create({"actor_rollout_ref": both})
