"""Lumina-Image 2.0, as its original code base names its layers."""

from lora.models.model import Entry, Model, qkv, within

_BLOCK: dict[str, Entry] = {
    "attention.qkv": qkv("attn.to_?"),
    "attention.out": "attn.to_out.0",
    "attention.q_norm": "attn.norm_q",
    "attention.k_norm": "attn.norm_k",
    "attention_norm1": "norm1",
    "attention_norm2": "norm2",
    "feed_forward.w1": "feed_forward.linear_1",
    "feed_forward.w2": "feed_forward.linear_2",
    "feed_forward.w3": "feed_forward.linear_3",
}
_MODULATED_BLOCK = _BLOCK | {"attention_norm1": "norm1.norm", "adaLN_modulation.1": "norm1.linear"}

LUMINA_2 = Model(
    "Lumina2Transformer2DModel",
    names={
        **within("layers.{}", "layers.{}", _MODULATED_BLOCK),
        **within("noise_refiner.{}", "noise_refiner.{}", _MODULATED_BLOCK),
        **within("context_refiner.{}", "context_refiner.{}", _BLOCK),
        "cap_embedder.{}": "time_caption_embed.caption_embedder.{}",
        "t_embedder.mlp.0": "time_caption_embed.timestep_embedder.linear_1",
        "t_embedder.mlp.2": "time_caption_embed.timestep_embedder.linear_2",
        "final_layer.adaLN_modulation.1": "norm_out.linear_1",
        "final_layer.linear": "norm_out.linear_2",
    },
)
