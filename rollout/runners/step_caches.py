"""diffusers' step caches: hooks that keep what one step computed, to skip work in a later one."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn


def refuse(denoisers: Mapping[str, nn.Module]) -> None:
    """For a loop whose steps the trainer replays one at a time."""
    for name, denoiser in denoisers.items():
        for _, key, hook in _stateful_hooks(denoiser):
            if getattr(denoiser, "is_cache_enabled", False):
                remedy = f"call pipeline.{name}.disable_cache()"
            else:
                remedy = "load the pipeline without applying it"
            kind = type(hook).__module__.rpartition(".")[2]
            config = getattr(denoiser, "_cache_config", None)
            raise ValueError(
                f"{name} has a step cache ({kind}: {type(config).__name__ if config else key}), which makes a step "
                f"depend on earlier ones, so that no trainer could replay it; {remedy}"
            )


@contextlib.contextmanager
def emptied(components: Mapping[str, nn.Module]) -> Iterator[None]:
    """Before and after a call. A stock pipeline empties them only if it runs to its end."""
    hooks = [found for component in components.values() for found in _stateful_hooks(component)]

    def empty() -> None:
        for module, _, hook in hooks:
            hook.reset_state(module)

    empty()
    try:
        yield
    finally:
        empty()


def _stateful_hooks(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for module in model.modules():
        if registry := vars(module).get("_diffusers_hook"):
            yield from ((module, key, hook) for key, hook in registry.hooks.items() if hook._is_stateful)
