"""Wan's original names, on every denoiser whose pipeline takes them."""

import pytest
import torch
from torch import nn

import lora
from tests.support.foreign import KOHYA, PEFT, assert_same_layers, by_diffusers, by_loader, by_us, merged, real, written
from tests.support.respelling import check, differences, layers

ATTENTION = {r"add_([kv])_proj": r"\1_img", "norm_added_k": "norm_k_img", "to_out.0": "o", "attn.to_": "attn."}
ORIGINAL = {
    "attn1": "self_attn", "attn2": "cross_attn", **ATTENTION, r"(ffn|fps_projection)\.net\.(\d)(\.proj)?": r"\1.\2",
    r"(blocks\.\d)\.norm2": r"\1.norm3", r"^(norm_out\.)?scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation", "^proj_out": "head.head", r"\.proj_in": ".before_proj",
    r"\.proj_out": ".after_proj", "^condition_embedder.": "", "time_proj": "time_projection.1",
    "(time|text)_embedder.linear_1": r"\1_embedding.0", "(time|text)_embedder.linear_2": r"\1_embedding.2",
    "image_embedder.norm1": "img_emb.proj.0", "image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "image_embedder.ff.net.2": "img_emb.proj.3", "image_embedder.norm2": "img_emb.proj.4",
    "image_embedder.pos_embed": "img_emb.emb_pos",
    r"face_adapter\.(\d)\.to_q": r"face_adapter.\1.linear1_q", r"(adapter\.\d)\.to_[kv]": r"\1.linear1_kv",
    r"(adapter\.\d)\.to_out": r"\1.linear2", r"(adapter\.\d)\.norm_([qk])": r"\1.\2_norm",
    "face_adapter": "face_adapter.fuser_blocks", r"(face_encoder\.conv\w+)": r"\1.conv",
}  # fmt: skip
SIZES = {
    "num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "text_dim": 16,
    "freq_dim": 8, "ffn_dim": 32, "num_layers": 2,
}  # fmt: skip
IMAGE = {"image_dim": 8, "added_kv_proj_dim": 24}
ANIMATE = {
    "in_channels": 12, "latent_channels": 4, "motion_encoder_channel_sizes": {"4": 4, "8": 4, "16": 4},
    "motion_encoder_size": 16, "motion_style_dim": 8, "motion_dim": 4, "motion_encoder_dim": 8,
    "face_encoder_hidden_dim": 8, "face_encoder_num_heads": 2, "inject_face_latents_blocks": 2,
}  # fmt: skip
# denoiser: its loader, and its options
KINDS = {
    "Wan": ("Wan", IMAGE),
    "WanVACE": ("Wan", {"vace_layers": [0, 1], "vace_in_channels": 12}),
    "WanAnimate": ("Wan", IMAGE | ANIMATE),
    "ChronoEdit": ("Wan", IMAGE),
    "AnyFlow": ("Wan", {}),
    "AnyFlowFAR": ("Wan", {}),
    "SkyReelsV2": ("SkyReelsV2", IMAGE | {"inject_sample_info": True}),
    "Helios": ("Helios", {"rope_dim": (4, 4, 4), "has_multi_term_memory_patch": False}),
}
CONVERTED = r"^(blocks|condition_embedder\.(time|text|image)|proj_out)"  # the layers that diffusers' converter knows


def wan(kind="Wan", **options):
    torch.manual_seed(0)
    return real(f"{kind}Transformer3DModel")(**SIZES | options).eval()


@torch.no_grad()
def output(model, **inputs):
    torch.manual_seed(0)
    if getattr(model.config, "image_dim", None):
        inputs["encoder_hidden_states_image"] = torch.randn(2, 2, 8)
    latents, text = torch.randn(1, 4, 1, 4, 4), torch.randn(1, 512, 16)
    return model(latents, torch.tensor([500]), text, **inputs).sample


@pytest.mark.parametrize("kind", KINDS)
def test_original_and_musubi_names_as_the_loader_takes_them(kind):
    loader, options = KINDS[kind]
    model = wan(kind, **options)
    check(model, *written(model, layers(model, ORIGINAL, "diffusion_model.", CONVERTED), PEFT), loader)
    flattened = layers(model, ORIGINAL, "lora_unet_", "^blocks", flattened=True)
    check(model, *written(model, flattened, KOHYA, alpha=3), loader)


@pytest.mark.parametrize("kind", ["Wan", "WanVACE", "WanAnimate", "SkyReelsV2"])
@pytest.mark.parametrize("prefix", ["diffusion_model.", "lora_unet_"])
def test_layers_that_the_loader_does_not_know(kind, prefix):
    model = wan(kind, **KINDS[kind][1])
    check(model, *written(model, layers(model, ORIGINAL, prefix, flattened="." not in prefix), KOHYA, alpha=3))
    check(model, *differences(model, ORIGINAL, r"norm\w*\.(weight|bias)$"))


def test_a_text_to_video_file_on_an_image_to_video_model():
    names = layers(wan(), ORIGINAL, "diffusion_model.", "^blocks")
    check(model := wan(**IMAGE), *written(model, names, KOHYA, alpha=3), "Wan")


def test_the_double_underscore_of_wan_fun():
    names = layers(model := wan(), ORIGINAL, "lora_unet__", flattened=True)
    check(model, *written(model, names, KOHYA, alpha=3))


def test_an_image_to_video_file_on_a_text_to_video_model_is_refused():
    tensors, _ = written(model := wan(**IMAGE), layers(model, ORIGINAL, "diffusion_model.", "^blocks"))
    with pytest.raises(lora.AdapterError, match=r"blocks\.0\.cross_attn\.k_img: the model has no such layer"):
        by_us(wan(), tensors)


@pytest.mark.parametrize("head", ["factors", "difference"])
def test_changes_to_biases_and_the_head_as_the_loader_takes_them(head):
    model = wan(**IMAGE)
    tensors, changes = written(model, layers(model, ORIGINAL, "diffusion_model.", CONVERTED), KOHYA)
    dense = [name.replace(".weight", ".bias") for name in changes]
    if head == "difference":
        tensors = {key: tensor for key, tensor in tensors.items() if "head.head" not in key}
        dense.append("proj_out.weight")
    more_tensors, more_changes = differences(model, ORIGINAL, f"^({'|'.join(dense)})$")
    check(model, tensors | more_tensors, changes | more_changes, "Wan")


@pytest.mark.parametrize("modulation", ["modulation.diff", "diff_m"])
def test_a_change_to_every_parameter(modulation):
    model = wan(**IMAGE, pos_embed_seq_len=4)
    tensors, changes = differences(model, ORIGINAL, "")
    tensors = {key.replace("modulation.diff", modulation): tensor for key, tensor in tensors.items()}
    torch.testing.assert_close(output(by_us(model, tensors)), output(merged(model, changes)), rtol=0, atol=1e-4)


def test_the_modulation_of_helios_head():
    model = wan("Helios", **KINDS["Helios"][1])
    tensors, changes = differences(model, ORIGINAL, "^norm_out")
    inputs = torch.randn(1, 3, 24), torch.randn(1, 3, 24), 3
    torch.testing.assert_close(by_us(model, tensors).norm_out(*inputs), merged(model, changes).norm_out(*inputs))


def test_changes_to_the_motion_encoder_of_animate():
    model = wan("WanAnimate", **KINDS["WanAnimate"][1])
    rules = {
        "motion_synthesis_weight": "dec.direction", "motion_network": "enc.fc", "conv_in": "convs.0.0",
        "conv_out": "convs.8", "res_blocks.1": "convs.2", "res_blocks.0": "convs.1", "conv1": "conv1.0",
        "conv2": "conv2.1", "conv_skip": "skip.1", "convs": "enc.net_app.convs",
    }  # fmt: skip
    tensors, changes = differences(model, rules, "^motion_encoder.*weight$")
    face = torch.randn(1, 3, 16, 16)
    torch.testing.assert_close(by_us(model, tensors).motion_encoder(face), merged(model, changes).motion_encoder(face))


@pytest.mark.parametrize("block", [r"\1", r"\1.block"])
def test_animate_2(block):
    model = real("WanAnimate2Transformer3DModel")(dim=24, ffn_dim=32, freq_dim=8, text_dim=8, num_heads=2, num_layers=1)
    rules = ATTENTION | {r"^(blocks\.\d)": block}
    check(model, *written(model, layers(model, rules, "diffusion_model."), KOHYA, alpha=3))
    check(model, *differences(model, rules, "^blocks.*norm"))


def test_the_second_denoiser():
    parts = nn.ModuleDict({"transformer": wan(), "transformer_2": wan()})
    tensors, _ = written(parts.transformer, layers(parts.transformer, ORIGINAL, "diffusion_model.", "^blocks"), alpha=3)
    got = by_us(parts, lora.Adapter.from_state_dict(tensors, component="transformer_2"))
    assert_same_layers(parts, got, by_diffusers("WanPipeline", parts, tensors, load_into_transformer_2=True))
    got = by_us(parts, lora.Adapter.from_state_dict(tensors, component="transformer"))
    assert_same_layers(parts, got, by_loader("Wan", parts, tensors))
    with pytest.raises(lora.AdapterError, match="component="):
        by_us(parts, tensors)
