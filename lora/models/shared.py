"""Names that are a layer's own in one of diffusers' models, and that binding reads as another layer's in another.

An export knows no model, so it goes by the adapter's other names. Each such name has its signs: layers that no model
has which would read the name differently.
"""

_QWEN_IMAGE = ("transformer_blocks.{}.img_m*", "transformer_blocks.{}.txt_m*")
_KREA_2 = ("text_fusion.*", "transformer_blocks.{}.attn.to_gate", "transformer_blocks.{}.ff.gate")
_HIDREAM = ("double_stream_blocks.*", "single_stream_blocks.*")
_IDEOGRAM_4 = ("input_proj", "llm_cond_proj", "adaln_proj")
_Z_IMAGE = ("*.{}.attention.to_*",)  # and Ideogram 4. Lumina 2 calls it `attn`
_WAN_ANIMATE_2 = ("blocks.{}.self_attn.to_*", "blocks.{}.cross_attn.to_*")
_SINGLE_BLOCK = "single_transformer_blocks.{}.attn"

# Those that are another code base's names too.
SHARED = {
    "x_embedder": ("*transformer_blocks.{}.*", "*.{}.attn.to_*"),  # the original's name in Z-Image
    "x_embedder.proj": ("single_transformer_blocks.*", "context_embedder.*", "layers.{}.*", *_HIDREAM),  # and in SD3
    "img_in": _QWEN_IMAGE + _KREA_2,
    "txt_in": _QWEN_IMAGE,
    "final_layer.linear": _KREA_2 + _IDEOGRAM_4 + _HIDREAM,
    "final_layer.adaLN_modulation.1": _HIDREAM,
    "time_in.in_layer": (),
    "time_in.out_layer": (),
    "*.{}.feed_forward.w{}": _Z_IMAGE,
    "t_embedder.mlp.{}": _Z_IMAGE,
    "cap_embedder.1": _Z_IMAGE,
    "adaln_single.*": (),  # PixArt
    "proj_out_1": (),  # DiT
    "blocks.{}.ffn.{}": _WAN_ANIMATE_2,
    "head.head": _WAN_ANIMATE_2,
    "img_emb.proj.{}": _WAN_ANIMATE_2,
    "text_embedding.{}": _WAN_ANIMATE_2,
    "time_embedding.{}": _WAN_ANIMATE_2,
    "time_projection.1": _WAN_ANIMATE_2,
}

# `to_out` is a list in most models and the layer itself in a few, and binding takes either name for either.
OUTPUTS = {
    f"{_SINGLE_BLOCK}.to_out": (f"{_SINGLE_BLOCK}.to_qkv_mlp_proj",),  # Flux 2
    f"{_SINGLE_BLOCK}.to_out.0": tuple(f"{_SINGLE_BLOCK}.to_{part}" for part in "qkv"),  # AuraFlow, Flux 3
}
# Where it is the layer itself in every model.
BARE_OUTPUTS = dict.fromkeys(
    (
        "single_stream_blocks.*.to_out",  # HiDream
        "double_stream_blocks.*.to_out",
        "face_adapter.{}.to_out",  # Wan-Animate
        "perceiver_cross_attention.{}.to_out",  # ConsisID
        "local_facial_extractor.*.to_out",
        "time_embed.pooler.to_out",  # Mochi
        "*.mha.to_out",  # RFD4
    ),
    "",
)
