"""Fails when diffusers gains a LoRA loader or a converter that the tests in this folder have not gone through."""

import inspect
import re
from pathlib import Path

import diffusers
from diffusers.loaders import lora_conversion_utils

ADVICE = "read them, give their models' names a file in lora/models and a test in this folder, and list them here"
# Without "LoraLoaderMixin". The class of just that name is an old name for Stable Diffusion's.
LOADERS = """
    AceStep Amused Anima AuraFlow BriaFibo2 CogVideoX CogView4 Cosmos ErnieImage Flux Flux2 Flux3 Helios
    HiDreamImage HunyuanVideo Ideogram4 Ideogram46 Kandinsky Krea2 LTX2 LTXVideo Lumina2 MiniMaxH3 Mochi1 PikaH3Flex
    QwenImage RFD4Proteina SD3 Sana SkyReelsV2 StableDiffusion StableDiffusionXL Wan ZImage
"""
# Every function of lora_conversion_utils, as a converter's name follows no rule.
FUNCTIONS = """
    _bake_lokr_alpha_ _convert_bfl_flux_control_lora_to_diffusers _convert_fal_kontext_lora_to_diffusers
    _convert_hunyuan_video_lora_to_diffusers _convert_kohya_flux2_lora_to_diffusers
    _convert_kohya_flux_lora_to_diffusers _convert_lycoris_flux2_lokr_to_diffusers
    _convert_musubi_hunyuan_video_lora_to_diffusers
    _convert_musubi_wan_lora_to_diffusers _convert_non_diffusers_ace_step_lora_to_diffusers
    _convert_non_diffusers_anima_lora_to_diffusers _convert_non_diffusers_flux2_lokr_to_diffusers
    _convert_non_diffusers_flux2_lora_to_diffusers _convert_non_diffusers_flux3_lora_to_diffusers
    _convert_non_diffusers_hidream_lora_to_diffusers _convert_non_diffusers_ideogram4_lora_to_diffusers
    _convert_non_diffusers_krea2_lora_to_diffusers _convert_non_diffusers_lokr_to_diffusers
    _convert_non_diffusers_lora_to_diffusers _convert_non_diffusers_ltx2_lora_to_diffusers
    _convert_non_diffusers_ltxv_lora_to_diffusers _convert_non_diffusers_lumina2_lora_to_diffusers
    _convert_non_diffusers_minimax_h3_lora_to_diffusers _convert_non_diffusers_qwen_lora_to_diffusers
    _convert_non_diffusers_wan_lora_to_diffusers _convert_non_diffusers_z_image_lora_to_diffusers
    _convert_text_encoder_lora_key _convert_unet_lora_key _convert_xlabs_flux_lora_to_diffusers _custom_replace
    _get_alpha_name _maybe_map_sgm_blocks_to_diffusers swap_scale_shift
"""


def test_every_loader_is_known():
    """It reads the source, because a pipeline's file can define a loader, and importing them all is slow."""
    found = set()
    for path in Path(diffusers.__file__).parent.rglob("*.py"):
        found.update(re.findall(r"^class (\w+)LoraLoaderMixin\b", path.read_text(encoding="utf-8"), re.MULTILINE))
    assert "Flux" in found
    unknown = sorted(found - set(LOADERS.split()))
    assert not unknown, f"diffusers has new loaders, {unknown}: {ADVICE}"


def test_every_converter_is_known():
    functions = inspect.getmembers(lora_conversion_utils, inspect.isfunction)
    found = {name for name, function in functions if function.__module__ == lora_conversion_utils.__name__}
    assert "_convert_kohya_flux_lora_to_diffusers" in found
    unknown = sorted(found - set(FUNCTIONS.split()))
    assert not unknown, f"diffusers has new converters, {unknown}: {ADVICE}"
