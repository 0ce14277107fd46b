"""LTX-Video and LTX-2, whose blocks' linear layers have the same names in Lightricks' code as in diffusers."""

from lora.models.model import Entry, Model, within


def _norms(*attentions: str) -> dict[str, Entry]:
    return {f"{attention}.{part}_norm": f"{attention}.norm_{part}" for attention in attentions for part in "qk"}


_VIDEO: dict[str, Entry] = {
    "patchify_proj": "proj_in",
    "adaln_single.*": "time_embed.*",
    **within("transformer_blocks.{}", "transformer_blocks.{}", _norms("attn1", "attn2")),
}
_AUDIO_BLOCK: dict[str, Entry] = {
    **_norms("audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn"),
    "scale_shift_table_a2v_ca_video": "video_a2v_cross_attn_scale_shift_table",
    "scale_shift_table_a2v_ca_audio": "audio_a2v_cross_attn_scale_shift_table",
}
_CONNECTOR: dict[str, Entry] = {
    **within("transformer_1d_blocks.{}", "transformer_blocks.{}", _norms("attn1") | {"*": "*"}),
    "learnable_registers": "learnable_registers",
}

LTX_VIDEO = Model("LTXVideoTransformer3DModel", names=_VIDEO)
LTX_2 = Model(
    "LTX2VideoTransformer3DModel",
    names={
        **_VIDEO,
        **within("transformer_blocks.{}", "transformer_blocks.{}", _AUDIO_BLOCK),
        "audio_patchify_proj": "audio_proj_in",
        "audio_adaln_single.*": "audio_time_embed.*",
        "prompt_adaln_single.*": "prompt_adaln.*",
        "audio_prompt_adaln_single.*": "audio_prompt_adaln.*",
        "av_ca_video_scale_shift_adaln_single.*": "av_cross_attn_video_scale_shift.*",
        "av_ca_audio_scale_shift_adaln_single.*": "av_cross_attn_audio_scale_shift.*",
        "av_ca_a2v_gate_adaln_single.*": "av_cross_attn_video_a2v_gate.*",
        "av_ca_v2a_gate_adaln_single.*": "av_cross_attn_audio_v2a_gate.*",
    },
)
LTX_2_CONNECTORS = Model(
    "LTX2TextConnectors",
    names={
        "text_embedding_projection.aggregate_embed": "text_proj_in",
        "text_embedding_projection.video_aggregate_embed": "video_text_proj_in",
        "text_embedding_projection.audio_aggregate_embed": "audio_text_proj_in",
        "text_embedding_projection.*": "*",
        **within("video_embeddings_connector", "video_connector", _CONNECTOR),
        **within("audio_embeddings_connector", "audio_connector", _CONNECTOR),
    },
)
