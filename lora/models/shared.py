"""Names that are one model's in another code base, and also a different model's own in diffusers."""

SHARED = dict.fromkeys(
    (
        "x_embedder",  # Flux and many more
        "x_embedder.proj",
        "img_in",  # Qwen-Image
        "txt_in",
        "final_layer.linear",  # Krea 2, PRX
        "final_layer.adaLN_modulation.1",
        "time_in.in_layer",
        "time_in.out_layer",
        "*.{}.feed_forward.w{}",  # Z-Image
        "t_embedder.mlp.{}",
        "cap_embedder.1",
        "adaln_single.*",  # PixArt
        "proj_out_1",  # DiT
        "blocks.{}.ffn.{}",  # Wan-Animate 2
        "head.head",
        "img_emb.proj.{}",
        "text_embedding.{}",
        "time_embedding.{}",
        "time_projection.1",
    ),
    "",
)

# Attention whose `to_out` is the layer itself in diffusers, rather than a list that starts with it.
BARE_OUTPUTS = dict.fromkeys(
    (
        "single_*.to_out",  # Flux 2, HiDream
        "double_stream_blocks.*.to_out",  # HiDream
        "face_adapter.{}.to_out",  # Wan-Animate
        "perceiver_cross_attention.{}.to_out",  # ConsisID
        "local_facial_extractor.*.to_out",
    ),
    "",
)
