"""Which layers a push leaves out. The trainer goes on training them, so its policy drifts from the engine's."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

_SELECTORS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")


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
    return [name for name in modules if name and name not in present and check_target_module_exists(config, name)]
