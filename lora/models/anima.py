"""Anima, and Cosmos-Predict2 whose denoiser it has, as the original code base names their layers."""

from lora.models.model import Model, within

_ATTENTION = {
    "q_proj": "to_q",
    "k_proj": "to_k",
    "v_proj": "to_v",
    "output_proj": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}
_MODULATION = {"1": "linear_1", "2": "linear_2"}
_BLOCK = {
    **within("self_attn", "attn1", _ATTENTION),
    **within("cross_attn", "attn2", _ATTENTION),
    **within("mlp", "ff", {"layer1": "net.0.proj", "layer2": "net.2"}),
    **within("adaln_modulation_self_attn", "norm1", _MODULATION),
    **within("adaln_modulation_cross_attn", "norm2", _MODULATION),
    **within("adaln_modulation_mlp", "norm3", _MODULATION),
}

ANIMA = Model(
    "(Cosmos|Anima)Transformer3DModel",
    names={
        **within("blocks.{}", "transformer_blocks.{}", _BLOCK),
        "x_embedder.proj.1": "patch_embed.proj",
        "t_embedder.1.linear_{}": "time_embed.t_embedder.linear_{}",
        "t_embedding_norm": "time_embed.norm",
        **within("final_layer.adaln_modulation", "norm_out", _MODULATION),
        "final_layer.linear": "proj_out",
    },
)
# It is a part of the original's denoiser, and a component of its own in diffusers.
ANIMA_TEXT_CONDITIONER = Model("AnimaTextConditioner", names={"llm_adapter.*": "*"})
