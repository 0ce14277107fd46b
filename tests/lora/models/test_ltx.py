"""Lightricks' names for the layers of LTX-Video and LTX-2."""

import diffusers
import pytest
import torch
from diffusers.pipelines import ltx2 as ltx2_parts
from torch import nn

import lora
from tests.support.foreign import KOHYA, assert_same_layers, by_loader, by_us, merged, real, written
from tests.support.respelling import check, differences, layers

ORIGINAL = {
    "^(transformer|connectors)[.]": "", "^(audio_)?proj_in": r"\1patchify_proj",
    "^(audio_)?time_embed": r"\1adaln_single", "prompt_adaln": "prompt_adaln_single", "norm_([qk])": r"\1_norm",
    "av_cross_attn_(video|audio)_scale_shift": r"av_ca_\1_scale_shift_adaln_single",
    "av_cross_attn_(video|audio)_(a2v|v2a)_gate": r"av_ca_\2_gate_adaln_single",
    "(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
    "text_proj_in": "aggregate_embed", "_connector": "_embeddings_connector",
    "connector.transformer_blocks": "connector.transformer_1d_blocks",
}  # fmt: skip
SIZES = {
    "in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16,
    "num_layers": 1, "caption_channels": 12,
}  # fmt: skip


def ltx2(later=True):
    """LTX-2.3, or LTX-2.0."""
    torch.manual_seed(0)
    transformer = real("LTX2VideoTransformer3DModel")(
        **SIZES, audio_in_channels=6, audio_out_channels=6, audio_num_attention_heads=2, audio_attention_head_dim=4,
        audio_cross_attention_dim=8, gated_attn=later, cross_attn_mod=later, audio_cross_attn_mod=later,
    )  # fmt: skip
    sizes = {"connector_num_attention_heads": 2, "connector_attention_head_dim": 6, "connector_num_layers": 1}
    sizes = {f"{stream}_{name}": size for stream in ("video", "audio") for name, size in sizes.items()}
    connectors = (getattr(diffusers, "LTX2TextConnectors", None) or ltx2_parts.LTX2TextConnectors)(
        12, 2, per_modality_projections=later, video_hidden_dim=12, audio_hidden_dim=12, **sizes
    )
    return nn.ModuleDict({"transformer": transformer, "connectors": connectors})


def test_ltx_video():
    model = real("LTXVideoTransformer3DModel")(**SIZES)
    # The loader drops the layers whose names differ.
    check(model, *written(model, layers(model, ORIGINAL, "diffusion_model.", "^(?!proj_in|time_embed)")), "LTXVideo")
    check(model, *written(model, layers(model, ORIGINAL, "diffusion_model."), KOHYA, alpha=3))
    check(model, *differences(model, ORIGINAL, "norm_[qk]"))


@pytest.mark.parametrize("later", [False, True])
def test_ltx2_as_the_loader_takes_it(later):
    parts = ltx2(later)
    names = layers(parts, ORIGINAL, "diffusion_model.", "^transformer")
    names |= layers(parts, ORIGINAL, "text_embedding_projection.", "text_proj_in")
    names |= layers(parts, {"^connectors.": ""}, "text_embedding_projection.", "video_connector")
    check(parts, *written(parts, names), "LTX2")


@pytest.mark.parametrize("prefix", ["diffusion_model.", "lora_unet_"])
def test_the_connectors_that_the_original_keeps_in_its_denoiser(prefix):
    parts = ltx2()
    names = layers(parts, ORIGINAL, prefix, "^transformer|_connector", flattened="." not in prefix)
    check(parts, *written(parts, names, KOHYA, alpha=3))


def test_changes_to_norms_and_tables():
    parts = ltx2()
    check(parts, *differences(parts, ORIGINAL, "norm_[qk]"))
    tensors, changes = differences(parts, ORIGINAL, "scale_shift_table|learnable_registers")
    outputs = []
    for loaded in (by_us(parts, tensors), merged(parts, changes)):
        torch.manual_seed(0)
        mask, times = torch.arange(128)[None] > 99, torch.tensor([500.0])
        video, audio = loaded.transformer(
            torch.randn(1, 4, 4), torch.randn(1, 3, 6), torch.randn(1, 5, 12), torch.randn(1, 5, 12), times,
            sigma=times, num_frames=1, height=2, width=2, audio_num_frames=3, return_dict=False,
        )  # fmt: skip
        outputs.append((video, audio, loaded.connectors(torch.randn(1, 128, 24), mask.long())))
    torch.testing.assert_close(*outputs)


def test_a_connector_without_its_component_is_refused():
    parts = ltx2(later=False)
    names = layers(parts, ORIGINAL, "diffusion_model.", "attn2")
    tensors, _ = written(parts, names | layers(parts, ORIGINAL, "text_embedding_projection.", "text_proj_in"))
    with pytest.raises(lora.AdapterError, match=r"text_embedding_projection\.aggregate_embed"):
        by_us(parts.transformer, tensors)


def test_diffusers_names_with_an_alpha_for_each_component(tmp_path):
    parts = ltx2()
    tensors, metadata = {}, {}
    for (component, model), alpha in zip(parts.items(), (2, 12), strict=True):
        tensors[component], _ = written(model, layers(model, {}, only="to_q"))
        metadata[component] = {"r": 4, "lora_alpha": alpha, "target_modules": ["to_q"]}
    real("LTX2LoraLoaderMixin")._save_lora_weights(tmp_path, lora_layers=tensors, lora_metadata=metadata)
    wanted = by_loader("LTX2", parts, str(tmp_path), weight_name="pytorch_lora_weights.safetensors")
    assert_same_layers(parts, by_us(parts, lora.Adapter.load(tmp_path)), wanted)
