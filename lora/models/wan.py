"""Wan, and the models derived from it."""

from lora.models.model import InVllm, Model
from lora.packing import Packing

WAN = Model(
    "WanTransformer3DModel",
    in_vllm=InVllm(layers=lambda model: (Packing("net.0.proj", ["net_0.proj"]), Packing("net.2", ["net_2"]))),
)
