"""FLUX.2 and its Klein models, as Black Forest Labs names their layers."""

from lora.models.model import Entry, Model, qkv, swapped, within


def _norms(theirs: str, query: str, key: str) -> dict[str, Entry]:
    """Name the norms of queries and keys with and without `.scale`, their weight, which a file's key may include."""
    norms = {f"{theirs}.query_norm": query, f"{theirs}.key_norm": key}
    return {f"{name}{ending}": ours for name, ours in norms.items() for ending in ("", ".scale")}


_DOUBLE_BLOCK: dict[str, Entry] = {
    "img_attn.qkv": qkv("attn.to_?"),
    "img_attn.proj": "attn.to_out.0",
    **_norms("img_attn.norm", "attn.norm_q", "attn.norm_k"),
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_attn.qkv": qkv("attn.add_?_proj"),
    "txt_attn.proj": "attn.to_add_out",
    **_norms("txt_attn.norm", "attn.norm_added_q", "attn.norm_added_k"),
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_SINGLE_BLOCK: dict[str, Entry] = {
    "linear1": "attn.to_qkv_mlp_proj",
    "linear2": "attn.to_out",
    **_norms("norm", "attn.norm_q", "attn.norm_k"),
}

FLUX_2 = Model(
    "Flux2Transformer2DModel",
    names={
        **within("double_blocks.{}", "transformer_blocks.{}", _DOUBLE_BLOCK),
        **within("single_blocks.{}", "single_transformer_blocks.{}", _SINGLE_BLOCK),
        "sformer_blocks.{}.*": "transformer_blocks.{}.*",  # from exporters that cut off too long a prefix
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
        "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
        "guidance_in.in_layer": "time_guidance_embed.guidance_embedder.linear_1",
        "guidance_in.out_layer": "time_guidance_embed.guidance_embedder.linear_2",
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
        # diffusers swaps these halves in a checkpoint, but not in an adapter, whose shift then changes the scale.
        "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
        "final_layer.linear": "proj_out",
    },
)
