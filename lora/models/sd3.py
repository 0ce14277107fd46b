"""Stable Diffusion 3 and 3.5, in Stability AI's names, which kohya and ComfyUI use."""

from typing import Any

from lora.models.model import Entry, Model, qkv, swapped, within

_BLOCK: dict[str, Entry] = {
    "x_block.adaLN_modulation.1": "norm1.linear",
    "x_block.attn.qkv": qkv("attn.to_?"),
    "x_block.attn.ln_q": "attn.norm_q",
    "x_block.attn.ln_k": "attn.norm_k",
    "x_block.attn.proj": "attn.to_out.0",
    "x_block.attn2.qkv": qkv("attn2.to_?"),
    "x_block.attn2.ln_q": "attn2.norm_q",
    "x_block.attn2.ln_k": "attn2.norm_k",
    "x_block.attn2.proj": "attn2.to_out.0",
    "x_block.mlp.fc1": "ff.net.0.proj",
    "x_block.mlp.fc2": "ff.net.2",
    "context_block.attn.qkv": qkv("attn.add_?_proj"),
    "context_block.attn.ln_q": "attn.norm_added_q",
    "context_block.attn.ln_k": "attn.norm_added_k",
    "context_block.attn.proj": "attn.to_add_out",
    "context_block.mlp.fc1": "ff_context.net.0.proj",
    "context_block.mlp.fc2": "ff_context.net.2",
}
_EMBEDDER = {"mlp.0": "linear_1", "mlp.2": "linear_2"}


def _context_modulation(model: Any, block: int) -> Entry:
    """Return a block's text modulation. The last has only a shift and a scale, swapped as in the final layer."""
    name = f"transformer_blocks.{block}.norm1_context.linear"
    return swapped(name) if block == len(model.transformer_blocks) - 1 else name


SD3 = Model(
    "SD3Transformer2DModel",
    names={
        **within("joint_blocks.{}", "transformer_blocks.{}", _BLOCK),
        "joint_blocks.{}.context_block.adaLN_modulation.1": _context_modulation,
        **within("t_embedder", "time_text_embed.timestep_embedder", _EMBEDDER),
        **within("y_embedder", "time_text_embed.text_embedder", _EMBEDDER),
        "x_embedder.proj": "pos_embed.proj",
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
    },
)
