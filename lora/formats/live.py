"""Moved to `lora.peft`."""

from lora.names import chosen_components as roots_of
from lora.peft.layers import lora_factors as factors_of
from lora.peft.layers import lora_layers as layers_with

__all__ = ["factors_of", "layers_with", "roots_of"]
