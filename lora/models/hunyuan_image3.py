"""HunyuanImage-3 and its vision encoder, whose checkpoints fuse and order layers differently from vLLM-Omni."""

from lora.models.model import InVllm, Model, qkv
from lora.packing import Packing

_QKV = list(qkv("?_proj"))

HUNYUAN_IMAGE_3 = Model(
    "HunyuanImage3Model",
    in_vllm=InVllm(
        members={"qkv_proj": _QKV, "gate_up_proj": ["gate_proj", "up_proj"]},
        layers=lambda model: (
            Packing("qkv_proj", _QKV, groups=model.config.num_key_value_heads),
            Packing("gate_and_up_proj", ["up_proj", "gate_proj"]),
            Packing("gate.wg", ["gate"]),
        ),
        prefix="model",
    ),
)
SIGLIP_2 = Model("Siglip2VisionTransformer", in_vllm=InVllm(members={"qkv_proj": _QKV}))
