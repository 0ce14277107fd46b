"""The casts that a trainer's mixed-precision policy makes at a module, repeated on an engine's unsharded model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


class Casts(NamedTuple):
    """The dtypes to which a module's parameters, inputs and outputs are cast. None leaves them as they are."""

    parameters: torch.dtype | None = None  # an engine stores its base weights so, and casts only adapters
    inputs: torch.dtype | None = None
    outputs: torch.dtype | None = None

    def install(self, module: nn.Module) -> None:
        """Make every later call of the module cast in this way."""
        hooks = [module.register_forward_pre_hook(self._cast_inputs, with_kwargs=True)] if self.inputs else []
        hooks += [module.register_forward_hook(self._cast_outputs)] if self.outputs else []
        vars(module).update(_lorasync_casts=self, _lorasync_cast_hooks=hooks)

    def _cast_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return _cast((args, kwargs), self.inputs)

    def _cast_outputs(self, module: nn.Module, args: Any, output: Any) -> Any:
        return _cast(output, self.outputs)


NO_CASTS = Casts()


def installed_on(module: nn.Module) -> Casts:
    """Return the casts that `install` has put on this module."""
    return vars(module).get("_lorasync_casts", NO_CASTS)


def uninstall(model: nn.Module) -> None:
    """Undo `install` on all of a model's modules."""
    for module in model.modules():
        vars(module).pop("_lorasync_casts", None)
        for hook in vars(module).pop("_lorasync_cast_hooks", ()):
            hook.remove()


def _cast(values: Any, dtype: torch.dtype | None) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values)
