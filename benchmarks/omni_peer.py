"""vLLM-Omni's LoRA manager on its own full-size Qwen-Image transformer."""

import contextlib
import importlib.util
import itertools
import json
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
from safetensors.torch import save_file
from torch import nn

from benchmarks import models, verl_peer

AVAILABLE = importlib.util.find_spec("vllm_omni") is not None
WARM_UP = "vllm_omni.diffusion.diffusion_engine.DiffusionEngine.run_startup_warmup"  # too large for small models


def for_omni(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """It refuses PEFT's `to_out.0`, so its users rename that."""
    return {key.replace("to_out.0", "to_out"): tensor for key, tensor in tensors.items()}


class OmniPeer:
    def __init__(self, device: Any) -> None:
        from vllm_omni.diffusion.lora.manager import DiffusionLoRAManager
        from vllm_omni.diffusion.models.qwen_image.qwen_image_transformer import QwenImageTransformer2DModel

        from tests.support import omni

        self._context = contextlib.ExitStack()
        config = self._context.enter_context(omni.joined(0, 1, omni.free_port()))
        pipeline: Any = nn.Module()
        with torch.device("meta"):
            pipeline.transformer = QwenImageTransformer2DModel(config)
        pipeline.transformer.load_weights([])  # declares its packing
        models.hollow(pipeline, device)
        self._manager = DiffusionLoRAManager(pipeline, torch.device(device), torch.bfloat16, max_cached_adapters=2)
        self._ids = itertools.count(1)
        self._device = torch.device(device)

    def load(self, folder: str) -> None:
        self.activate(folder, next(self._ids))  # under an old id it would serve the old weights

    def receive(self, address: str, config: dict[str, Any]) -> None:
        """As under VeRL-Omni, the manager is given the tensors that arrive in the place of a file's."""
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.peft_helper import PEFTHelper

        tensors: dict[str, torch.Tensor] = {}
        verl_peer.receive(address, self._device, lambda bucket: tensors.update((k, v.clone()) for k, v in bucket))
        number, helper = next(self._ids), PEFTHelper.from_dict(config)
        adapter = LoRAModel.from_lora_tensors(number, tensors, helper, device="cpu", dtype=torch.bfloat16)
        for layer in adapter.loras.values():
            layer.optimize()
        with mock.patch.object(self._manager, "_load_adapter", return_value=(adapter, helper)):
            self.activate("in memory", number)

    def activate(self, folder: str, number: int) -> None:
        from vllm.lora.request import LoRARequest

        self._manager.set_active_adapter(LoRARequest(str(number), number, folder))


def save(trainer: Any, folder: str) -> str:
    save_file(for_omni(peft.get_peft_model_state_dict(trainer)), f"{folder}/adapter_model.safetensors")
    Path(folder, "adapter_config.json").write_text(json.dumps(_config(trainer)))
    return folder


def send(peer: Any, trainer: Any, address: str) -> None:
    """PEFT's own function spends seconds on the names of a model this large, so it is spared that."""
    tensors = {name.replace(".default", ""): one.data for name, one in trainer.named_parameters() if "lora_" in name}
    verl_peer.send(peer, for_omni(tensors), address, _config(trainer))


def _config(trainer: Any) -> dict[str, Any]:
    config = trainer.peft_config["default"]
    targets = [name.replace("to_out.0", "to_out") for name in config.target_modules]
    return {"r": config.r, "lora_alpha": config.lora_alpha, "target_modules": targets}
