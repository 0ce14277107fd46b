"""Refusing a push that leaves out trained layers, as the trainer's policy would drift from the engine's."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from weightsync import UpdateError

_SELECTORS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_BLOCK = re.compile(r"^(transformer\.)?(transformer_blocks\.\d+\.)?")


def check_layers(transformer: nn.Module, peft_config: Mapping[str, Any], pushed: Collection[str]) -> None:
    """Raise `UpdateError` if the paths `pushed` lack a layer that PEFT adapts under this config."""
    if missing := missing_layers(transformer, peft_config, pushed):
        targets = ",".join(sorted({_BLOCK.sub("", path) for path in pushed}))
        raise UpdateError(
            f"the push is refused: it has {len(pushed)} layers, and lacks {len(missing)} that its config trains, such "
            f"as {missing[:3]}. With FSDP2 or layered_summon, VeRL-Omni sends only the layers inside the blocks. "
            f"To train just those that it sent, set actor_rollout_ref.model.target_modules=[{targets}]"
        )


def missing_layers(transformer: nn.Module, peft_config: Mapping[str, Any], pushed: Collection[str]) -> list[str]:
    """The modules that PEFT adapts under this config, less those among the paths `pushed`."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    selectors = {name: peft_config[name] for name in _SELECTORS if peft_config.get(name) is not None}
    if not selectors.get("target_modules"):
        return []
    modules = dict(transformer.named_modules())
    if selectors["target_modules"] == "all-linear":
        selectors["target_modules"] = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    config = LoraConfig(**selectors)
    present = {path.removeprefix("transformer.") for path in pushed}
    if not present <= modules.keys():  # it is for another model, which the engine will say
        return []
    return [name for name in modules if name and name not in present and check_target_module_exists(config, name)]
