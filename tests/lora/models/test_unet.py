"""What the loaders of Stable Diffusion, SDXL and aMUSEd take."""

import copy
import re

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint
from torch import nn

import lora
from tests.support import tiny
from tests.support.foreign import KOHYA, assert_same_layers, by_diffusers, by_us, merged, real, written

OLDER = ("down.weight", "up.weight")
INSIDE = {
    "norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1", "norm2": "out_layers.0",
    "conv2": "out_layers.3", "conv_shortcut": "skip_connection",
}  # fmt: skip
STEM = {
    "conv_in": "input_blocks.0.0", "conv_norm_out": "out.0", "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0", "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0", "add_embedding.linear_2": "label_emb.0.2",
    "class_embedding.linear_1": "label_emb.0.0", "class_embedding.linear_2": "label_emb.0.2",
}  # fmt: skip


def original(unet, path):
    if path in STEM:
        return STEM[path]
    half, block, kind, place, rest = re.fullmatch(r"(down|mid|up)_blocks?\.?(\d*)\.(\w+)\.(\d)\.(.+)", path).groups()
    rest = INSIDE[rest] if kind == "resnets" else rest
    if half == "mid":
        return f"middle_block.{2 * int(place) if kind == 'resnets' else 1}.{rest}"
    stages = unet.config.layers_per_block + 1
    first = stages * int(block)
    if kind == "downsamplers":
        return f"input_blocks.{first + stages}.0.op"
    if kind == "upsamplers":
        return f"output_blocks.{first + stages - 1}.{1 + hasattr(unet.up_blocks[int(block)], 'attentions')}.conv"
    stage = f"input_blocks.{first + int(place) + 1}" if half == "down" else f"output_blocks.{first + int(place)}"
    return f"{stage}.{int(kind == 'attentions')}.{rest}"


def layers(model, pattern=""):
    found = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return [path for path in found if re.search(pattern, path)]


def flat(prefix, path):
    return prefix + path.replace(".", "_")


def parts_of(pipeline):
    return nn.ModuleDict({name: part for name, part in pipeline.components.items() if re.match("unet|text_enc", name)})


def kohyas_clip(parts, component, prefix):
    paths = layers(parts[component], "layers")
    return {flat(f"{prefix}text_model_", path.removeprefix("text_model.")): f"{component}.{path}" for path in paths}


def test_kohya_for_stable_diffusion():
    parts = parts_of(tiny.sd())
    names = {flat("lora_unet_", path): f"unet.{path}" for path in layers(parts.unet)}
    tensors, _ = written(parts, names | kohyas_clip(parts, "text_encoder", "lora_te_"), KOHYA, alpha=2)
    assert_same_layers(parts, by_us(parts, tensors), by_diffusers("StableDiffusionPipeline", parts, tensors))


def test_kohya_for_sdxl():
    parts = parts_of(tiny.sdxl())
    names = {flat("lora_unet_", original(parts.unet, path)): f"unet.{path}" for path in layers(parts.unet)}
    names |= kohyas_clip(parts, "text_encoder", "lora_te1_") | kohyas_clip(parts, "text_encoder_2", "lora_te2_")
    tensors, _ = written(parts, names, KOHYA, alpha=2)
    assert_same_layers(parts, by_us(parts, tensors), by_diffusers("StableDiffusionXLPipeline", parts, tensors))


def test_original_layers_inside_diffusers_blocks():
    parts = parts_of(tiny.sd())
    names = {"lora_unet_down_blocks_0_downsamplers_0_op": "unet.down_blocks.0.downsamplers.0.conv"}
    for path in layers(parts.unet, "resnets"):
        resnet, _, last = path.rpartition(".")
        names[flat("lora_unet_", f"{resnet}.{INSIDE[last]}")] = f"unet.{path}"
    tensors, _ = written(parts, names, KOHYA, alpha=2)
    assert_same_layers(parts, by_us(parts, tensors), by_diffusers("StableDiffusionPipeline", parts, tensors))


@pytest.mark.parametrize("flattened", [True, False], ids=["lycoris", "comfyui"])
def test_every_parameter_goes_where_a_checkpoints_does(flattened):
    """At Stable Diffusion 1.5's depth, where the first block on the way up has no attention."""
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8, 16, 16), norm_num_groups=4, cross_attention_dim=16, attention_head_dim=2,
        class_embed_type="projection", projection_class_embeddings_input_dim=8,
    )  # fmt: skip
    tensors, checkpoint = {}, {}
    for name, parameter in unet.named_parameters():
        path, _, kind = name.rpartition(".")
        theirs = original(unet, path)
        key = flat("lora_unet_", theirs) if flattened else f"diffusion_model.{theirs}"
        change = torch.randn_like(parameter) / 8
        tensors[f"{key}.{'diff' if kind == 'weight' else 'diff_b'}"] = change
        checkpoint[f"model.diffusion_model.{theirs}.{kind}"] = change
    changes = convert_ldm_unet_checkpoint(checkpoint, unet.config)
    assert changes.keys() == dict(unet.named_parameters()).keys()
    got, wanted = by_us(unet, tensors), merged(unet, changes)
    inputs = torch.randn(1, 4, 16, 16), 1, torch.randn(1, 3, 16), torch.randn(1, 8)
    with torch.no_grad():
        torch.testing.assert_close(got(*inputs).sample, wanted(*inputs).sample, rtol=1e-4, atol=1e-4)


def test_a_stage_that_the_unet_lacks_is_named():
    unet = tiny.sd().unet
    tensors, _ = written(unet, {"lora_unet_input_blocks_9_0_in_layers_2": "conv_in"}, KOHYA)
    with pytest.raises(lora.AdapterError, match="input_blocks_9_0_in_layers_2: the model has no such layer"):
        by_us(unet, tensors)


def test_original_names_on_animatediffs_unet():
    unet = tiny.sd().unet
    motion = diffusers.UNetMotionModel.from_unet2d(unet)
    names = {flat("lora_unet_", original(unet, path)): path for path in layers(unet)}
    tensors, changes = written(unet, names, KOHYA, alpha=2)
    assert_same_layers(unet, by_us(motion, tensors), merged(motion, changes))


@pytest.mark.parametrize("level", ["text_model.", ""])
@pytest.mark.parametrize("style", ["processors", "linear_layers"])
def test_older_diffusers(style, level):
    parts, names = parts_of(tiny.sd()), {}
    for path in layers(parts.unet, r"attn\d"):
        on_processor = re.sub(r"(to_[a-z]+)(\.0)?$", r"processor.\1_lora", path)
        names[f"unet.{on_processor if style == 'processors' else f'{path}.lora'}"] = f"unet.{path}"
    if not level and hasattr(parts.text_encoder, "text_model"):
        pytest.skip("diffusers needs the level where transformers has it")
    for path in layers(parts.text_encoder):
        name = f"{path.removeprefix('text_model.')}.lora_linear_layer"
        if style == "processors":
            name = re.sub(r"(\w+)_proj\.lora_linear_layer", r"to_\1_lora", name)
        names[f"text_encoder.{level}{name}"] = f"text_encoder.{path}"
    tensors, _ = written(parts, names, OLDER)
    assert_same_layers(parts, by_us(parts, tensors), by_diffusers("StableDiffusionPipeline", parts, tensors))


def test_older_names_on_t5_and_on_a_clip_with_a_projection():
    pipeline = tiny.sd3()
    parts = nn.ModuleDict({"text_encoder": pipeline.text_encoder_3, "text_encoder_2": pipeline.text_encoder_2})
    names = {f"{path}.lora_linear_layer": path for path in layers(parts, r"^text_encoder\.")}
    names |= {re.sub(r"(\w+)_proj$", r"to_\1_lora", path): path for path in layers(parts, "self_attn")}
    names["text_encoder_2.text_projection.lora"] = "text_encoder_2.text_projection"
    tensors, changes = written(parts, names, OLDER)
    assert_same_layers(parts, by_us(parts, tensors), merged(parts, changes))


def test_amused():
    model = real("UVit2DModel")(
        hidden_size=8, cond_embed_dim=8, micro_cond_encode_dim=2, micro_cond_embed_dim=10, encoder_hidden_size=8,
        vocab_size=8, codebook_size=8, in_channels=8, block_out_channels=8, num_res_blocks=1, block_num_heads=1,
        num_hidden_layers=1, num_attention_heads=1, intermediate_size=8,
    )  # fmt: skip
    tensors, _ = written(model, {f"transformer.{path}": path for path in layers(model, r"attn\d")})
    wanted = copy.deepcopy(model)
    real("AmusedLoraLoaderMixin").load_lora_into_transformer(dict(tensors), None, wanted)
    got = by_us(model, tensors)
    assert_same_layers(model.transformer_layers, got.transformer_layers, wanted.transformer_layers)
    assert_same_layers(model.up_block.attention_blocks, got.up_block.attention_blocks, wanted.up_block.attention_blocks)
