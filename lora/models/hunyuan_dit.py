"""HunyuanDiT, whose pooler hands its layers' weights to one fused attention call."""

from lora.models.model import Model

HUNYUAN_DIT = Model(
    "HunyuanDiT2D(ControlNet)?Model",
    unadapted=tuple(f"time_extra_emb.pooler.{part}_proj" for part in "qkvc"),
)
