"""MiniMax's names for H3's layers, and its two denoisers."""

import pytest
import torch
from torch import nn

import lora
from tests.support.foreign import KOHYA, PEFT, assert_same_layers, by_loader, by_us, real, written
from tests.support.respelling import check, differences, layers, with_halves_swapped

pytestmark = pytest.mark.filterwarnings("ignore:these PEFT tensors come without their config")

ORIGINAL = {
    "(transformer|refiner)_blocks": "blocks", "to_[qkv]": "qkv_proj", "to_out.0": "out_proj", "norm_([qk])": r"\1_norm",
    "ff.net.0.proj": "mlp.fc1", "ff.net.2": "mlp.fc2", "^proj_in": "video_patch_proj",
    "^audio_proj_in": "audio_patch_proj", "context_embedder": "condition_proj", "linear_1": "proj_in",
    "linear_2": "proj_out", "norm_out.linear": "final_layer.adaln_proj.linear", "norm_out.norm": "final_layer.norm",
    "^proj_out": "final_layer.video_out", "^audio_proj_out": "final_layer.audio_out",
}  # fmt: skip
LIVE = ("lora_A.default.weight", "lora_B.default.weight")


def h3(heads=2, width=128):
    """The loader takes heads to be 128 wide."""
    torch.manual_seed(0)
    return real("MiniMaxH3Transformer3DModel")(
        num_attention_heads=heads, attention_head_dim=width, hidden_size=24, num_layers=2, num_refiner_layers=1,
        ffn_dim=32, in_channels=4, audio_in_channels=6, text_dim=8, freq_dim=8, time_embed_hidden_dim=24,
        time_embed_dim=16, rope_freq_dim=2,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("prefix", "suffixes", "alpha"), [("diffusion_model.", PEFT, None), ("", PEFT, 3), ("lora_unet_", KOHYA, 3)]
)
def test_original_names(prefix, suffixes, alpha):
    model = h3()
    tensors, changes = written(model, layers(model, ORIGINAL, prefix, flattened="unet" in prefix), suffixes, alpha)
    check(model, tensors, with_halves_swapped(changes, "ff.net.0"), "MiniMaxH3")


def test_changes_to_norms():
    check(model := h3(), *differences(model, ORIGINAL, r"norm\w*\.weight"))


@pytest.mark.parametrize(("heads", "width", "loader"), [(2, 128, "MiniMaxH3"), (3, 16, None)])
def test_diffsynth_has_q_k_and_v_head_by_head(heads, width, loader):
    model = h3(heads, width)
    tensors, changes = written(model, layers(model, ORIGINAL), LIVE)
    for key, tensor in tensors.items():
        if "qkv_proj.lora_B" in key:
            tensors[key] = tensor.view(3, heads, width, -1).transpose(0, 1).flatten(0, 2)
    check(model, tensors, with_halves_swapped(changes, "ff.net.0"), loader)


@pytest.mark.parametrize("loader", ["MiniMaxH3", "PikaH3Flex"])
def test_a_peft_dump_of_diffusers_names(loader):
    check(model := h3(), *written(model, layers(model, {}), LIVE), loader)


def test_the_reference_denoiser_beside_the_other():
    parts = nn.ModuleDict({"transformer": h3(), "transformer_ref": h3()})
    for only in ("to_q", "_ref.*to_q"):
        check(parts, *written(parts, layers(parts, {}, only=only)), "MiniMaxH3")
    tensors, _ = written(parts.transformer, layers(parts.transformer, ORIGINAL, "diffusion_model."))
    got = by_us(parts, lora.Adapter.from_state_dict(tensors, component="transformer_ref"))
    assert_same_layers(parts, got, by_loader("MiniMaxH3", parts, tensors, load_into_transformer_ref=True))


@pytest.mark.parametrize(("prefix", "rules"), [("diffusion_model.", ORIGINAL), ("transformer.", {})])
def test_the_reference_denoiser_alone(prefix, rules):
    parts = nn.ModuleDict({"transformer_ref": h3()})
    tensors, _ = written(parts.transformer_ref, layers(parts.transformer_ref, rules, prefix))
    assert_same_layers(parts, by_us(parts, tensors), by_loader("MiniMaxH3", parts, tensors))


def test_an_alpha_for_each_denoiser(tmp_path):
    parts = nn.ModuleDict({"transformer": h3(), "transformer_ref": h3()})
    options = {}
    for (component, model), alpha in zip(parts.items(), (2, 12), strict=True):
        options[f"{component}_lora_layers"], _ = written(model, layers(model, {}, only="to_q"))
        options[f"{component}_lora_adapter_metadata"] = {"r": 4, "lora_alpha": alpha, "target_modules": ["to_q"]}
    real("MiniMaxH3LoraLoaderMixin").save_lora_weights(tmp_path, **options)
    wanted = by_loader("MiniMaxH3", parts, str(tmp_path), weight_name="pytorch_lora_weights.safetensors")
    assert_same_layers(parts, by_us(parts, lora.Adapter.load(tmp_path)), wanted)
