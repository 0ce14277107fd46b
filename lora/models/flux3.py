"""FLUX.3, as Black Forest Labs names its layers. A `*` is a mode, such as "image" or "image_cond"."""

from lora.models.model import Model, swapped, within

_BLOCK = {
    "q_proj": "attn.to_q",
    "k_proj": "attn.to_k",
    "v_proj": "attn.to_v",
    "attn_out": "attn.to_out.0",
    "norm.query_norm": "attn.norm_q",
    "norm.query_norm.scale": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    "norm.key_norm.scale": "attn.norm_k",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}

FLUX_3 = Model(
    "Flux3Transformer2DModel",
    names={
        **within("content_mode_blocks.*.{}", "mode_blocks.*.{}", _BLOCK),
        **within("txt_mode_blocks.{}", "txt_mode_blocks.{}", _BLOCK),
        **within("single_blocks.{}", "single_transformer_blocks.{}", _BLOCK),
        "emb_in.*": "x_embedders.*",
        "txt_in": "context_embedder",
        "time_in.in_layer": "timestep_embedder.linear_1",
        "time_in.out_layer": "timestep_embedder.linear_2",
        "ref_time_in.in_layer": "target_timestep_embedder.linear_1",
        "ref_time_in.out_layer": "target_timestep_embedder.linear_2",
        "early_stream_modulations.*.lin": "early_stream_modulations.*.linear",
        "single_stream_modulations.*.lin": "single_stream_modulations.*.linear",
        "final_layer.image.adaLN_modulation.1": swapped("norm_out.linear"),
        "final_layer.image.linear": "proj_out",
        # diffusers also takes names that are half its own.
        **within("mode_blocks.*.{}", "mode_blocks.*.{}", _BLOCK),
        **within("single_transformer_blocks.{}", "single_transformer_blocks.{}", _BLOCK),
        "content_mode_blocks.*": "mode_blocks.*",
        "single_blocks.{}.attn.*": "single_transformer_blocks.{}.attn.*",
        "single_blocks.{}.ff.*": "single_transformer_blocks.{}.ff.*",
    },
)
