"""Qwen-Image, whose names are diffusers' everywhere, but for one layer of version 2.1 that ComfyUI fuses."""

from lora.models.model import Model, within

QWEN_IMAGE_21 = Model(
    "QwenImage21Transformer2DModel",
    names=within("transformer_blocks.{}.img_mlp", "transformer_blocks.{}.img_mlp", {"gate_up": ("gate_layer", "proj")}),
)
