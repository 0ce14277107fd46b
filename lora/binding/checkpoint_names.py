"""vLLM-Omni models whose checkpoints, and so their adapters, name or order layers otherwise than the model does.

Each has that knowledge only inside its `load_weights`, where nothing can ask for it. A new model is a row of `_MODELS`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from lora.packing import Packing


class CheckpointNames(NamedTuple):
    members: Mapping[str, list[str]] = {}  # of the model's fused layers, in the model's order
    # Given the model: the checkpoint's layers, as packings of the model's. One with a single member is a new name.
    layers: Callable[[Any], tuple[Packing, ...]] = lambda model: ()
    prefix: str = ""  # the model's place in the checkpoint


_QKV = ["q_proj", "k_proj", "v_proj"]
_MODELS = {
    "HunyuanImage3Model": CheckpointNames(
        members={"qkv_proj": _QKV, "gate_up_proj": ["gate_proj", "up_proj"]},
        layers=lambda model: (
            Packing("qkv_proj", _QKV, groups=model.config.num_key_value_heads),
            Packing("gate_and_up_proj", ["up_proj", "gate_proj"]),
            Packing("gate.wg", ["gate"]),
        ),
        prefix="model",
    ),
    "WanTransformer3DModel": CheckpointNames(
        layers=lambda model: (Packing("net.0.proj", ["net_0.proj"]), Packing("net.2", ["net_2"]))
    ),
    "Siglip2VisionTransformer": CheckpointNames(members={"qkv_proj": _QKV}),
}
_NONE = CheckpointNames()


def names_of(model: nn.Module) -> CheckpointNames:
    for cls in type(model).__mro__:
        # A trainer's class can have the same name, and it is laid out as the checkpoint is.
        if cls.__name__ in _MODELS and cls.__module__.startswith("vllm_omni."):
            return _MODELS[cls.__name__]
    return _NONE


def models_in(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, CheckpointNames]]:
    """The path of each module that has a row, with the row."""
    for path, module in modules.items():
        if (names := names_of(module)) is not _NONE:
            yield path, names
