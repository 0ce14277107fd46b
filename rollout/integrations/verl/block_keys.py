"""A patch that lets VeRL-Omni collect its LoRA under PEFT 0.21 and later. It alone uses VeRL-Omni's internals.

With FSDP2 or `layered_summon` it asks PEFT for the adapter's part of one block's state dict, whose keys start at that
block. PEFT used to pick keys by name. It now picks them by their path from the model's root, and so finds none.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

StateDict = Mapping[str, Tensor]

_COLLECTOR = "verl_omni.utils.fsdp_utils"


def patch_collector() -> None:
    """Patch VeRL-Omni's collector, if this process has imported it. PEFT itself stays as it is."""
    collector: Any = sys.modules.get(_COLLECTOR)
    select = getattr(collector, "get_peft_model_state_dict", None)
    if select is not None and getattr(select, "func", None) is not _adapter_state:
        collector.get_peft_model_state_dict = functools.partial(_adapter_state, select)


def _adapter_state(
    select: Callable[..., StateDict], model: Any, state_dict: StateDict | None = None, adapter_name: str = "default"
) -> StateDict:
    """Return the tensors that PEFT selects, or if there are none, the adapter's tensors by their names."""
    selected = select(model, state_dict=state_dict, adapter_name=adapter_name)
    if selected or state_dict is None:
        return selected
    by_name = {}
    for key, tensor in state_dict.items():
        parts = key.split(".")
        for index, part in enumerate(parts[:-1]):
            if part.startswith("lora_") and parts[index + 1] == adapter_name:
                by_name[".".join(parts[: index + 1] + parts[index + 2 :])] = tensor
    return by_name
