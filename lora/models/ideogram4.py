"""Ideogram 4 and 4.6, whose original code base differs from diffusers only in its attention."""

from lora.models.model import Model, qkv, within

IDEOGRAM_4 = Model(
    "Ideogram46?Transformer2DModel",
    names=within("layers.{}.attention", "layers.{}.attention", {"qkv": qkv("to_?"), "o": "to_out.0"}),
)
