"""Tencent's and ComfyUI's names for HunyuanVideo's layers."""

import pytest
import torch
from diffusers.loaders import lora_conversion_utils

from tests.support.foreign import KOHYA, real, written
from tests.support.respelling import check, differences, layers, with_halves_swapped

TENCENT = {
    r"(refiner_blocks.\d).attn.to_[qkv]": r"\1.self_attn_qkv",
    r"(refiner_blocks.\d).attn.to_out.0": r"\1.self_attn_proj",
    r"(refiner_blocks.\d).ff": r"\1.mlp", r"(refiner_blocks.\d).norm_out.linear": r"\1.adaLN_modulation.1",
    "token_refiner.refiner_blocks": "individual_token_refiner.blocks", "embedder.proj_in": "embedder.input_embedder",
    r"\.time_text_embed.timestep_embedder": ".t_embedder", r"\.time_text_embed.text_embedder": ".c_embedder",
    r"^context_embedder\.": "txt_in.", "^x_embedder": "img_in", r"^time_\w*embed.timestep_embedder": "time_in",
    "^time_in_r": "time_r_in", "^time_text_embed.guidance_embedder": "guidance_in",
    "^time_text_embed.text_embedder.linear_1": "vector_in.in_layer",
    "^time_text_embed.text_embedder.linear_2": "vector_in.out_layer",
    r"(_in|\.t_embedder).linear_1": r"\1.mlp.0", r"(_in|\.t_embedder).linear_2": r"\1.mlp.2",
    r"single_transformer_blocks.(\d).(attn.to_[qkv]|proj_mlp)": r"single_blocks.\1.linear1",
    r"single_transformer_blocks.(\d).proj_out": r"single_blocks.\1.linear2",
    r"single_transformer_blocks.(\d).norm.linear": r"single_blocks.\1.modulation.linear",
    r"single_transformer_blocks.(\d).attn.norm_([qk])": r"single_blocks.\1.\2_norm",
    "transformer_blocks": "double_blocks", "attn.to_[qkv]": "img_attn_qkv", "attn.add_[qkv]_proj": "txt_attn_qkv",
    "attn.to_out.0": "img_attn_proj", "attn.to_add_out": "txt_attn_proj", "attn.norm_([qk])": r"img_attn_\1_norm",
    "attn.norm_added_([qk])": r"txt_attn_\1_norm", "norm1.linear": "img_mod.linear",
    "norm1_context.linear": "txt_mod.linear", r"\.ff\.": ".img_mlp.", "ff_context": "txt_mlp", "net.0.proj": "fc1",
    "net.2": "fc2", "^norm_out.linear": "final_layer.adaLN_modulation.1", "^proj_out": "final_layer.linear",
    "context_embedder_2.norm": "byt5_in.layernorm", "context_embedder_2.linear_": "byt5_in.fc",
    "image_embedder.norm_in": "vision_in.proj.0", "image_embedder.linear_1": "vision_in.proj.1",
    "image_embedder.linear_2": "vision_in.proj.3", "image_embedder.norm_out": "vision_in.proj.4",
    "cond_type_embed": "cond_type_embedding",
}  # fmt: skip
COMFYUI = TENCENT | {
    r"mlp\.0|linear_1": "in_layer", r"mlp\.2|linear_2": "out_layer", "mlp.fc1": "mlp.0", "mlp.fc2": "mlp.2",
    "(_mod|modulation).linear": r"\1.lin", "_attn_": "_attn.", "q_norm": "norm.query_norm", "k_norm": "norm.key_norm",
}  # fmt: skip
SIZES = {
    "in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2,
    "num_refiner_layers": 1, "mlp_ratio": 2.0, "text_embed_dim": 12, "rope_axes_dim": (2, 2, 4),
}  # fmt: skip
NORMS = r"norm\w*\.(weight|bias)$"


def hunyuan_video(kind=""):
    torch.manual_seed(0)
    return real(f"HunyuanVideo{kind}Transformer3DModel")(**SIZES, num_single_layers=2, pooled_projection_dim=8)


def check_every_layer(model, rules, prefix):
    tensors, changes = written(model, layers(model, rules, prefix, flattened="." not in prefix), KOHYA, alpha=3)
    check(model, tensors, with_halves_swapped(changes, "^norm_out"))
    check(model, *differences(model, rules, NORMS))


@pytest.mark.parametrize("kind", ["", "Framepack"])
@pytest.mark.parametrize("prefix", ["", "transformer.", "diffusion_model."])
def test_original_names_as_the_loader_takes_them(kind, prefix):
    model = hunyuan_video(kind)
    # The loader has the real width for linear1, and treats lora_A as it does lora_B in the other two.
    names = layers(model, TENCENT, prefix)
    names = {name: paths for name, paths in names.items() if not name.endswith(("self_attn_qkv", "linear1"))}
    del names[f"{prefix}final_layer.adaLN_modulation.1"]
    check(model, *written(model, names), "HunyuanVideo")


@pytest.mark.skipif(
    not hasattr(lora_conversion_utils, "_convert_musubi_hunyuan_video_lora_to_diffusers"),
    reason="this diffusers cannot read musubi-tuner's HunyuanVideo files",
)
@pytest.mark.parametrize("kind", ["", "Framepack"])
def test_musubi_tuners_names_as_the_loader_takes_them(kind):
    model = hunyuan_video(kind)
    # The loader takes only the blocks, and has the real width for linear1.
    names = layers(model, TENCENT, "lora_unet_", "^(single_)?transformer_blocks", flattened=True)
    names = {name: paths for name, paths in names.items() if not name.endswith("linear1")}
    check(model, *written(model, names, KOHYA, alpha=3), "HunyuanVideo")


@pytest.mark.parametrize("rules", [TENCENT, COMFYUI], ids=["tencent", "comfyui"])
@pytest.mark.parametrize("prefix", ["diffusion_model.", "lora_unet_"])
def test_every_layer(rules, prefix):
    check_every_layer(hunyuan_video(), rules, prefix)


def test_the_biases_of_fused_and_swapped_layers():
    model = hunyuan_video()
    names = layers(model, TENCENT, "diffusion_model.", "^(single|norm_out)")
    tensors, changes = written(model, names)
    for name, paths in names.items():
        for path in paths:
            changes[f"{path}.bias"] = torch.randn_like(model.get_submodule(path).bias)
        tensors[f"{name}.lora_B.bias"] = torch.cat([changes[f"{path}.bias"] for path in paths])
    check(model, tensors, with_halves_swapped(changes, "^norm_out"))


@pytest.mark.parametrize("fused", [False, True])
def test_version_1_5(fused):
    model = real("HunyuanVideo15Transformer3DModel")(**SIZES, text_embed_2_dim=8, image_embed_dim=8, use_meanflow=True)
    model.context_embedder_2 = type(model.context_embedder_2)(8, 12, 16)  # no option narrows it
    apart = {r"^(transformer_blocks.\d).attn.to_([qkv])": r"\1.img_attn_\2", "attn.add_([qkv])_proj": r"txt_attn_\1"}
    rules = COMFYUI if fused else apart | TENCENT
    check_every_layer(model, rules, "diffusion_model.")
    check(model, *differences(model, rules, "cond_type_embed"))
