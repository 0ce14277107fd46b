"""Wan, and the models derived from it."""

from lora.models.model import Entry, InVllm, Model, within
from lora.packing import Packing

_ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
}
_CROSS_ATTENTION = _ATTENTION | {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_BLOCK: dict[str, Entry] = {
    **within("self_attn", "attn1", _ATTENTION),
    **within("cross_attn", "attn2", _CROSS_ATTENTION),
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
}

WAN = Model(
    r"\w*WanTransformer\w*|(WanVACE|WanAnimate|SkyReelsV2|Helios|ChronoEdit|AnyFlow|AnyFlowFAR)Transformer3DModel",
    names={
        **within("blocks.{}", "blocks.{}", _BLOCK),
        "text_embedding.0": "condition_embedder.text_embedder.linear_1",
        "text_embedding.2": "condition_embedder.text_embedder.linear_2",
        "time_embedding.0": "condition_embedder.time_embedder.linear_1",
        "time_embedding.2": "condition_embedder.time_embedder.linear_2",
        "time_projection.1": "condition_embedder.time_proj",
        "img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
        "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
        "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
        "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
        "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
        "head.head": "proj_out",
        "head.modulation": "scale_shift_table",
    },
)
IN_VLLM = Model(
    "(Wan|Helios)Transformer3DModel",
    names={"head.modulation": "output_scale_shift_prepare.scale_shift_table"},
    in_vllm=InVllm(layers=lambda model: (Packing("net.0.proj", ["net_0.proj"]), Packing("net.2", ["net_2"]))),
)

HELIOS = Model("HeliosTransformer3DModel", names={"head.modulation": "norm_out.scale_shift_table"})
SKYREELS_V2 = Model(
    "SkyReelsV2Transformer3DModel",
    names={"fps_projection.0": "fps_projection.net.0.proj", "fps_projection.2": "fps_projection.net.2"},
)
VACE = Model(
    "WanVACETransformer3DModel",
    names=within("vace_blocks.{}", "vace_blocks.{}", _BLOCK | {"before_proj": "proj_in", "after_proj": "proj_out"}),
)

_FACE_BLOCK: dict[str, Entry] = {
    "linear1_q": "to_q",
    "linear1_kv": ("to_k", "to_v"),
    "linear2": "to_out",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}
_MOTION = "motion_encoder.enc.net_app.convs"  # the first convolution, the residual blocks and the last, in one list
ANIMATE = Model(
    "WanAnimateTransformer3DModel",
    names={
        **within("face_adapter.fuser_blocks.{}", "face_adapter.{}", _FACE_BLOCK),
        "face_encoder.conv1_local.conv": "face_encoder.conv1_local",
        "face_encoder.conv{}.conv": "face_encoder.conv{}",
        "motion_encoder.enc.fc.{}": "motion_encoder.motion_network.{}",
        "motion_encoder.dec.direction": "motion_encoder.motion_synthesis_weight",
        _MOTION + ".0.0": "motion_encoder.conv_in",
        _MOTION + ".{}.conv1.0": lambda model, number: f"motion_encoder.res_blocks.{number - 1}.conv1",
        _MOTION + ".{}.conv2.1": lambda model, number: f"motion_encoder.res_blocks.{number - 1}.conv2",
        _MOTION + ".{}.skip.1": lambda model, number: f"motion_encoder.res_blocks.{number - 1}.conv_skip",
        _MOTION + ".8": "motion_encoder.conv_out",
    },
)

# diffusers keeps the original names here, except in attention. The checkpoint wraps each block in another.
_ANIMATE_2_BLOCK = within("self_attn", "self_attn", _ATTENTION) | within("cross_attn", "cross_attn", _CROSS_ATTENTION)
ANIMATE_2 = Model(
    "WanAnimate2Transformer3DModel",
    names={
        **within("blocks.{}", "blocks.{}", _ANIMATE_2_BLOCK),
        **within("blocks.{}.block", "blocks.{}", _ANIMATE_2_BLOCK),
        "blocks.{}.block.ffn.{}": "blocks.{}.ffn.{}",
        "blocks.{}.block.norm3": "blocks.{}.norm3",
        "blocks.{}.block.modulation": "blocks.{}.modulation",
    },
)
