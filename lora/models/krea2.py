"""Krea 2, as its original code base names its layers."""

from lora.models.model import Model, within


def _norm(theirs: str, ours: str) -> dict[str, str]:
    """Name a norm with and without `.scale`, its weight, which a file's key may include."""
    return {theirs: ours, f"{theirs}.scale": ours}


_BLOCK = {
    "attn.wq": "attn.to_q",
    "attn.wk": "attn.to_k",
    "attn.wv": "attn.to_v",
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    "mlp.gate": "ff.gate",
    "mlp.up": "ff.up",
    "mlp.down": "ff.down",
    **_norm("attn.qknorm.qnorm", "attn.norm_q"),
    **_norm("attn.qknorm.knorm", "attn.norm_k"),
    **_norm("prenorm", "norm1"),
    **_norm("postnorm", "norm2"),
}

KREA_2 = Model(
    "Krea2Transformer2DModel",
    names={
        **within("blocks.{}", "transformer_blocks.{}", _BLOCK | {"mod.lin": "scale_shift_table"}),
        **within("txtfusion.layerwise_blocks.{}", "text_fusion.layerwise_blocks.{}", _BLOCK),
        **within("txtfusion.refiner_blocks.{}", "text_fusion.refiner_blocks.{}", _BLOCK),
        "txtfusion.projector": "text_fusion.projector",
        "first": "img_in",
        "tmlp.0": "time_embed.linear_1",
        "tmlp.2": "time_embed.linear_2",
        "tproj.1": "time_mod_proj",
        **_norm("txtmlp.0", "txt_in.norm"),
        "txtmlp.1": "txt_in.linear_1",
        "txtmlp.3": "txt_in.linear_2",
        **_norm("last.norm", "final_layer.norm"),
        "last.modulation.lin": "final_layer.scale_shift_table",
        "last.linear": "final_layer.linear",
    },
)
