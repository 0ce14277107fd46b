"""MiniMax-H3, which Pika H3 Flex runs too."""

from typing import Any

from lora.models.model import Entry, Model, Rows, qkv, swapped, within

_BLOCK: dict[str, Entry] = {
    "attn.qkv_proj": qkv("attn.to_?"),
    "attn.out_proj": "attn.to_out.0",
    "attn.q_norm": "attn.norm_q",
    "attn.k_norm": "attn.norm_k",
    "mlp.fc1": swapped("ff.net.0.proj"),  # the original has the gate first, and diffusers last
    "mlp.fc2": "ff.net.2",
    "norm1": "norm1",
    "norm2": "norm2",
}


def _head_by_head(model: Any, blocks: str) -> Rows:
    return Rows(qkv(blocks + ".{}.attn.to_?"), groups=model.config.num_attention_heads)


MINIMAX_H3 = Model(
    "MiniMaxH3Transformer3DModel",
    names={
        **within("blocks.{}", "transformer_blocks.{}", _BLOCK | {"adaln_proj.linear": "adaln_proj.linear"}),
        **within("token_refiner.blocks.{}", "token_refiner.refiner_blocks.{}", _BLOCK),
        "video_patch_proj": "proj_in",
        "audio_patch_proj": "audio_proj_in",
        "condition_proj": "context_embedder",
        "time_embedder.proj_in": "time_embedder.linear_1",
        "time_embedder.proj_out": "time_embedder.linear_2",
        "final_layer.norm": "norm_out.norm",
        "final_layer.adaln_proj.linear": "norm_out.linear",
        "final_layer.video_out": "proj_out",
        "final_layer.audio_out": "audio_proj_out",
    },
    # DiffSynth-Studio keeps the checkpoint's order of rows, where other trainers sort them into q, k and v. Only the
    # adapter's name in its keys tells its files apart.
    live_names={
        "blocks.{}.attn.qkv_proj": lambda model, _: _head_by_head(model, "transformer_blocks"),
        "token_refiner.blocks.{}.attn.qkv_proj": lambda model, _: _head_by_head(model, "token_refiner.refiner_blocks"),
    },
)
# vLLM-Omni's class has the original names with sorted rows, so DiffSynth-Studio's are refused rather than misread.
IN_VLLM_OMNI = Model("MiniMaxH3DiTModel", live_names=dict.fromkeys(MINIMAX_H3.live_names, lambda *_: None))
