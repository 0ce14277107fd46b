"""HunyuanVideo, FramePack and HunyuanVideo 1.5. Where a layer has two rows, Tencent's name is before ComfyUI's."""

from lora.models.model import Entry, Model, qkv, swapped, within


def _feed_forward(theirs: str, ours: str) -> dict[str, Entry]:
    return within(theirs, ours, {"fc1": "net.0.proj", "0": "net.0.proj", "fc2": "net.2", "2": "net.2"})


def _embedder(theirs: str, ours: str) -> dict[str, Entry]:
    layers = {"mlp.0": "linear_1", "in_layer": "linear_1", "mlp.2": "linear_2", "out_layer": "linear_2"}
    return within(theirs, ours, layers)


def _norms(query: str, key: str) -> dict[str, Entry]:
    return {"q_norm": query, "norm.query_norm": query, "k_norm": key, "norm.key_norm": key}


_DOUBLE_BLOCK: dict[str, Entry] = {
    "img_attn.qkv": qkv("attn.to_?"),
    "txt_attn.qkv": qkv("attn.add_?_proj"),
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    **within("img_attn", "attn", _norms("norm_q", "norm_k")),
    **within("txt_attn", "attn", _norms("norm_added_q", "norm_added_k")),
    **_feed_forward("img_mlp", "ff"),
    **_feed_forward("txt_mlp", "ff_context"),
    "img_mod.linear": "norm1.linear",
    "img_mod.lin": "norm1.linear",
    "txt_mod.linear": "norm1_context.linear",
    "txt_mod.lin": "norm1_context.linear",
}
_SINGLE_BLOCK: dict[str, Entry] = {
    "linear1": (*qkv("attn.to_?"), "proj_mlp"),
    "linear2": "proj_out",
    **_norms("attn.norm_q", "attn.norm_k"),
    "modulation.linear": "norm.linear",
    "modulation.lin": "norm.linear",
}
_REFINER_BLOCK: dict[str, Entry] = {
    "self_attn.qkv": qkv("attn.to_?"),
    "self_attn.proj": "attn.to_out.0",
    **_feed_forward("mlp", "ff"),
    "adaLN_modulation.1": "norm_out.linear",
    "norm1": "norm1",
    "norm2": "norm2",
}
_REFINER: dict[str, Entry] = {
    "input_embedder": "proj_in",
    **_embedder("t_embedder", "time_text_embed.timestep_embedder"),
    "c_embedder.linear_1": "time_text_embed.text_embedder.linear_1",
    "c_embedder.in_layer": "time_text_embed.text_embedder.linear_1",
    "c_embedder.linear_2": "time_text_embed.text_embedder.linear_2",
    "c_embedder.out_layer": "time_text_embed.text_embedder.linear_2",
    **within("individual_token_refiner.blocks.{}", "token_refiner.refiner_blocks.{}", _REFINER_BLOCK),
}
_SHARED: dict[str, Entry] = {
    "img_in.proj": "x_embedder.proj",
    **within("txt_in", "context_embedder", _REFINER),
    **within("double_blocks.{}", "transformer_blocks.{}", _DOUBLE_BLOCK),
    "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
    "final_layer.linear": "proj_out",
}

HUNYUAN_VIDEO = Model(
    "HunyuanVideo(Framepack)?Transformer3DModel",
    names={
        **_SHARED,
        **within("single_blocks.{}", "single_transformer_blocks.{}", _SINGLE_BLOCK),
        **_embedder("time_in", "time_text_embed.timestep_embedder"),
        **_embedder("guidance_in", "time_text_embed.guidance_embedder"),
        **_embedder("vector_in", "time_text_embed.text_embedder"),
    },
)
HUNYUAN_VIDEO_15 = Model(
    "HunyuanVideo15Transformer3DModel",
    names={
        **_SHARED,
        **dict(zip(qkv("double_blocks.{}.img_attn.?"), qkv("transformer_blocks.{}.attn.to_?"), strict=True)),
        **dict(zip(qkv("double_blocks.{}.txt_attn.?"), qkv("transformer_blocks.{}.attn.add_?_proj"), strict=True)),
        **_embedder("time_in", "time_embed.timestep_embedder"),
        **_embedder("time_r_in", "time_embed.timestep_embedder_r"),
        "byt5_in.layernorm": "context_embedder_2.norm",
        "byt5_in.fc{}": "context_embedder_2.linear_{}",
        "vision_in.proj.0": "image_embedder.norm_in",
        "vision_in.proj.1": "image_embedder.linear_1",
        "vision_in.proj.3": "image_embedder.linear_2",
        "vision_in.proj.4": "image_embedder.norm_out",
        "cond_type_embedding": "cond_type_embed",
    },
)
