"""Flux, and the models that take its adapters. The names are those of Black Forest Labs' code, and of XLabs'."""

from lora.models.model import Entry, Model, qkv, swapped, within


def _norms(theirs: str, ours: str) -> dict[str, Entry]:
    """Name a norm with and without `.scale`, the original's name for its weight, which ComfyUI can keep in a key."""
    return {theirs: ours, f"{theirs}.scale": ours}


def _embedder(theirs: str, ours: str) -> dict[str, Entry]:
    return within(theirs, ours, {"in_layer": "linear_1", "out_layer": "linear_2"})


_DOUBLE_BLOCK: dict[str, Entry] = {
    "img_mod.lin": "norm1.linear",
    "img_attn.qkv": qkv("attn.to_?"),
    "img_attn.proj": "attn.to_out.0",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_attn.qkv": qkv("attn.add_?_proj"),
    "txt_attn.proj": "attn.to_add_out",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    **_norms("img_attn.norm.query_norm", "attn.norm_q"),
    **_norms("img_attn.norm.key_norm", "attn.norm_k"),
    **_norms("txt_attn.norm.query_norm", "attn.norm_added_q"),
    **_norms("txt_attn.norm.key_norm", "attn.norm_added_k"),
    # XLabs numbers the image's stream 1 and the text's 2.
    "qkv_lora1": qkv("attn.to_?"),
    "proj_lora1": "attn.to_out.0",
    "qkv_lora2": qkv("attn.add_?_proj"),
    "proj_lora2": "attn.to_add_out",
}
_SINGLE_BLOCK: dict[str, Entry] = {
    "modulation.lin": "norm.linear",
    "linear1": (*qkv("attn.to_?"), "proj_mlp"),
    "linear2": "proj_out",
    **_norms("norm.query_norm", "attn.norm_q"),
    **_norms("norm.key_norm", "attn.norm_k"),
    # XLabs. A `_lora` with no number is part of the key's suffix.
    **dict.fromkeys(("qkv", "qkv_lora1", "qkv_lora2"), qkv("attn.to_?")),
    **dict.fromkeys(("proj", "proj_lora1", "proj_lora2"), "proj_out"),
}

FLUX = Model(
    r"\w*FluxTransformer(2DModel)?|(Chroma|Bria|BriaFibo)Transformer2DModel",
    names={
        **within("double_blocks.{}", "transformer_blocks.{}", _DOUBLE_BLOCK),
        **within("single_blocks.{}", "single_transformer_blocks.{}", _SINGLE_BLOCK),
        **_embedder("time_in", "time_text_embed.timestep_embedder"),
        **_embedder("vector_in", "time_text_embed.text_embedder"),
        **_embedder("guidance_in", "time_text_embed.guidance_embedder"),
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
    },
    input_layer="x_embedder",
)

CHROMA = Model(
    "ChromaTransformer2DModel",
    names={
        **_embedder("distilled_guidance_layer.layers.{}", "distilled_guidance_layer.layers.{}"),
        "distilled_guidance_layer.norms.{}.scale": "distilled_guidance_layer.norms.{}",
    },
)
