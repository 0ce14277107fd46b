"""CLIP's text encoder, whose projections older diffusers named as it names its own."""

from lora.models.model import Model, within

_ATTENTION = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out": "out_proj"}

CLIP = Model(
    "CLIPTextModel(WithProjection)?",
    names={
        **within("text_model.encoder.layers.{}.self_attn", "encoder.layers.{}.self_attn", _ATTENTION),
        **within("encoder.layers.{}.self_attn", "encoder.layers.{}.self_attn", _ATTENTION),
    },
)
