"""Read LoRA adapters, bind them to a model's layers, and keep their buffers on the execution device."""

from lora.adapter import Adapter
from lora.compare import Difference, first_difference
from lora.errors import AdapterError
from lora.kinds import LayerKind, register_kind
from lora.manager import Manager
from lora.packing import Packing

__all__ = [
    "Adapter",
    "AdapterError",
    "Difference",
    "LayerKind",
    "Manager",
    "Packing",
    "first_difference",
    "register_kind",
]
