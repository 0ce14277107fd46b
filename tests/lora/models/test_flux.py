"""Every dialect that FluxLoraLoaderMixin takes."""

import re

import diffusers
import pytest
import torch
from torch import nn

import lora
from tests.support import tiny
from tests.support.foreign import KOHYA, PEFT, assert_same_layers, by_diffusers, by_us, merged, real, written

SIZES = {
    "in_channels": 16, "num_layers": 2, "num_single_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2,
    "joint_attention_dim": 32, "axes_dims_rope": (2, 2, 4),
}  # fmt: skip
WIDTH = 16
STEM = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_text_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_text_embed.timestep_embedder.linear_2",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "guidance_in.in_layer": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
BLOCKS, NORMS = {}, {}
for number in range(2):
    theirs, ours = f"double_blocks.{number}", f"transformer_blocks.{number}"
    BLOCKS |= {
        f"{theirs}.img_attn.qkv": [f"{ours}.attn.to_{part}" for part in "qkv"],
        f"{theirs}.txt_attn.qkv": [f"{ours}.attn.add_{part}_proj" for part in "qkv"],
        f"{theirs}.img_attn.proj": f"{ours}.attn.to_out.0",
        f"{theirs}.txt_attn.proj": f"{ours}.attn.to_add_out",
    }
    for side, context, added in (("img", "", ""), ("txt", "_context", "added_")):
        BLOCKS[f"{theirs}.{side}_mod.lin"] = f"{ours}.norm1{context}.linear"
        BLOCKS[f"{theirs}.{side}_mlp.0"] = f"{ours}.ff{context}.net.0.proj"
        BLOCKS[f"{theirs}.{side}_mlp.2"] = f"{ours}.ff{context}.net.2"
        NORMS |= {f"{theirs}.{side}_attn.norm.{of}_norm": f"{ours}.attn.norm_{added}{of[0]}" for of in ("query", "key")}
    theirs, ours = f"single_blocks.{number}", f"single_transformer_blocks.{number}"
    BLOCKS |= {
        f"{theirs}.linear1": [*(f"{ours}.attn.to_{part}" for part in "qkv"), f"{ours}.proj_mlp"],
        f"{theirs}.linear2": f"{ours}.proj_out",
        f"{theirs}.modulation.lin": f"{ours}.norm.linear",
    }
    NORMS |= {f"{theirs}.norm.{of}_norm": f"{ours}.attn.norm_{of[0]}" for of in ("query", "key")}


def flux(**options):
    model = diffusers.FluxTransformer2DModel(**SIZES | options, pooled_projection_dim=16, guidance_embeds=True)
    for path in NORMS.values():
        nn.init.normal_(model.get_submodule(path).weight)
    return model


def with_encoders():
    pipeline = tiny.flux()
    return nn.ModuleDict({name: getattr(pipeline, name) for name in ("transformer", "text_encoder", "text_encoder_2")})


def kohya(name):
    return f"lora_unet_{name.replace('.', '_')}"


def spelt(spelling, names):
    return {spelling(name): paths for name, paths in names.items()}


def linears(model, pattern=""):
    return [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear) and re.search(pattern, path)]


def converted(model, tensors):
    """What diffusers makes of `tensors`. It wants the real depth and width, so we pad them, and then cut it back."""
    padded = {}
    for key, tensor in tensors.items():
        if re.search(r"linear1\.lora_(B|up)", key):
            pieces = zip(tensor.split([WIDTH] * 3 + [4 * WIDTH]), [3072] * 3 + [12288], strict=True)
            tensor = torch.cat(
                [torch.cat([rows, rows.new_zeros(n - len(rows), *rows.shape[1:])]) for rows, n in pieces]
            )
        padded[key] = tensor
        if first := re.search(r"(double|single)_blocks\.0\.", key):
            for number in range(2, 19 if first[1] == "double" else 38):
                padded[key.replace("blocks.0.", f"blocks.{number}.")] = tensor
    kept = {}
    for key, tensor in diffusers.FluxPipeline.lora_state_dict(padded).items():
        if not re.search(r"blocks\.([2-9]|\d\d)\.", key):
            path, is_up, _ = key.removeprefix("transformer.").partition(".lora_B")
            kept[key] = tensor[: model.get_submodule(path).out_features] if is_up else tensor
    return kept


@pytest.mark.parametrize("spelling", [kohya, "diffusion_model.{}".format], ids=["kohya", "comfyui"])
def test_blocks_in_original_names(spelling):
    model = flux()
    tensors, _ = written(model, spelt(spelling, BLOCKS), KOHYA, alpha=2)
    assert_same_layers(model, by_us(model, tensors), by_diffusers("FluxPipeline", model, converted(model, tensors)))


def test_the_layers_outside_the_blocks_which_diffusers_drops_from_kohyas_files():
    model = flux()
    tensors, changes = written(model, spelt(kohya, STEM), KOHYA, alpha=2)
    changes["norm_out.linear.weight"] = changes["norm_out.linear.weight"].roll(WIDTH, 0)
    assert_same_layers(model, by_us(model, tensors), merged(model, changes))


@pytest.mark.parametrize("prefix", ["", "diffusion_model."])
def test_xlabs(prefix):
    model, names = flux(), {}
    for number in range(2):
        for part in ("qkv", "proj"):
            for stream, side in ((1, "img"), (2, "txt")):
                block = f"double_blocks.{number}"
                names[f"{prefix}{block}.processor.{part}_lora{stream}"] = BLOCKS[f"{block}.{side}_attn.{part}"]
        block, ending = f"single_blocks.{number}", ("", "1")[number]
        names[f"{prefix}{block}.processor.qkv_lora{ending}"] = BLOCKS[f"{block}.linear1"][:3]
        names[f"{prefix}{block}.processor.proj_lora{ending}"] = BLOCKS[f"{block}.linear2"]
    tensors, _ = written(model, names, ("down.weight", "up.weight"))
    assert_same_layers(model, by_us(model, tensors), by_diffusers("FluxPipeline", model, tensors))


@pytest.mark.filterwarnings("ignore:these PEFT tensors")
def test_fal_kontext():
    model = flux()
    tensors, _ = written(model, spelt("base_model.model.{}".format, BLOCKS | {"final_layer.linear": "proj_out"}))
    wanted = by_diffusers("FluxKontextPipeline", model, converted(model, tensors))
    assert_same_layers(model, by_us(model, tensors), wanted)


def control_lora(model):
    tensors, _ = written(model, BLOCKS | STEM)
    for name in BLOCKS | STEM:
        tensors[f"{name}.lora_B.bias"] = torch.randn(len(tensors[f"{name}.lora_B.weight"]))
    return tensors | {f"{name}.scale": torch.randn(8) for name in NORMS}


@pytest.mark.parametrize("channels", [16, 32])
def test_control_lora_with_its_norms_biases_and_wider_input(channels):
    model, wide = flux(), flux(in_channels=channels, out_channels=16)
    tensors = control_lora(wide)
    reference = converted(model, tensors)
    # diffusers swaps the halves of this A along its rank, as well as B's rows, and so pairs them wrongly.
    reference["transformer.norm_out.linear.lora_A.weight"] = tensors["final_layer.adaLN_modulation.1.lora_A.weight"]
    wanted = by_diffusers("FluxControlPipeline", model, reference)
    inputs = {
        "hidden_states": torch.randn(1, 4, channels), "encoder_hidden_states": torch.randn(1, 3, 32),
        "pooled_projections": torch.randn(1, 16), "timestep": torch.ones(1), "guidance": torch.ones(1),
        "img_ids": torch.rand(4, 3), "txt_ids": torch.zeros(3, 3),
    }  # fmt: skip
    for source in (tensors, reference):
        with torch.no_grad():
            got = by_us(model, source)(**inputs).sample
            torch.testing.assert_close(got, wanted(**inputs).sample, rtol=1e-4, atol=1e-3)


def test_norms_alone():
    model = flux()
    tensors = {f"transformer.{path}.weight": torch.randn(8) for path in NORMS.values()}
    assert_same_layers(model, by_us(model, tensors), by_diffusers("FluxPipeline", model, tensors))


@pytest.mark.parametrize("stray", ["norm_out.norm.weight", "attn.norm_q.bias", "norm.scale", "ff.down.weight"])
def test_no_other_whole_weight_is_taken(stray):
    tensors, _ = written(flux(), {"transformer.proj_out": "proj_out"})
    with pytest.raises(lora.AdapterError, match=f"would be lost:.*\n?.*{stray}"):
        lora.Adapter.from_state_dict(tensors | {f"transformer.{stray}": torch.ones(8)})


def test_a_file_for_the_plain_model_on_fill():
    fill = flux(in_channels=40, out_channels=16)
    tensors, _ = written(flux(), {f"transformer.{path}": path for path in ("x_embedder", "proj_out")})
    assert_same_layers(fill, by_us(fill, tensors), by_diffusers("FluxFillPipeline", fill, tensors))


def clip_names(parts, spelling):
    paths = linears(parts.text_encoder)
    return {spelling(f"text_model.{path.removeprefix('text_model.')}"): f"text_encoder.{path}" for path in paths}


def test_flattened_diffusers_names_with_clip():
    parts = with_encoders()
    paths = linears(parts.transformer, r"attn|embed|^norm_out|^proj_out")
    names = {f"lora_transformer_{path.replace('.', '_')}": f"transformer.{path}" for path in paths}
    names |= clip_names(parts, lambda path: f"lora_te1_{path.replace('.', '_')}")
    tensors, _ = written(parts, names, KOHYA, alpha=2)
    assert_same_layers(parts, by_us(parts, tensors), by_diffusers("FluxPipeline", parts, tensors))


@pytest.mark.parametrize(
    ("clip", "denoiser"),
    [("text_encoders.clip_l.transformer.", "diffusion_model."), ("lora_te_", "lora_unet_")],
    ids=["comfyui", "kohya"],
)
def test_dotted_names_with_clip(clip, denoiser):
    parts = with_encoders()
    names = clip_names(parts, f"{clip}{{}}".format)
    names[f"{denoiser}double_blocks.0.img_mlp.2"] = "transformer.transformer_blocks.0.ff.net.2"
    tensors, _ = written(parts, names, KOHYA, alpha=2)
    assert_same_layers(parts, by_us(parts, tensors), by_diffusers("FluxPipeline", parts, tensors))


@pytest.mark.parametrize("other", ["transformer.proj_out", "lora_transformer_proj_out"])
def test_a_mixture_of_dialects_loses_neither_names_nor_alphas(other):
    model = flux()
    tensors, changes = written(model, spelt(kohya, BLOCKS) | {other: "proj_out"}, KOHYA, alpha=2)
    assert_same_layers(model, by_us(model, tensors), merged(model, changes))


@pytest.mark.parametrize("ending", ["diff", "scale.diff"])
def test_what_diffusers_drops_from_comfyuis_extractions(ending):
    parts = with_encoders()
    names = {f"text_encoders.t5xxl.transformer.{p}": f"text_encoder_2.{p}" for p in linears(parts.text_encoder_2)}
    tensors, changes = written(parts, names, KOHYA)
    for name, path in NORMS.items():
        tensors[f"diffusion_model.{name}.{ending}"] = changes[f"transformer.{path}.weight"] = torch.randn(8)
    tensors["diffusion_model.final_layer.adaLN_modulation.1.diff_b"] = bias = torch.randn(2 * WIDTH)
    changes["transformer.norm_out.linear.bias"] = bias.roll(WIDTH)
    assert_same_layers(parts, by_us(parts, tensors), merged(parts, changes))


def test_what_has_no_place_in_the_model_is_refused_by_name():
    parts = with_encoders()
    tensors, _ = written(parts, {"text_encoders.clip_l.transformer.text_projection": "transformer.proj_out"}, KOHYA)
    with pytest.raises(lora.AdapterError, match="text_projection: the model has no such layer"):
        by_us(parts, tensors)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Chroma", {"approximator_num_channels": 8, "approximator_hidden_dim": 8, "approximator_layers": 1}),
        ("Bria", {}),
        ("BriaFibo", {"text_encoder_dim": 8}),
    ],
)
def test_other_models_that_have_this_loader(name, options):
    model = real(f"{name}Transformer2DModel")(**SIZES, **options)
    names = {theirs: ours for theirs, ours in BLOCKS.items() if name != "Chroma" or not theirs.endswith(".lin")}
    tensors, _ = written(model, spelt(kohya, names), KOHYA, alpha=2)
    assert_same_layers(model, by_us(model, tensors), by_diffusers("FluxPipeline", model, converted(model, tensors)))


def test_chromas_approximator():
    model = diffusers.ChromaTransformer2DModel(**SIZES, approximator_hidden_dim=8, approximator_layers=2)
    names = {"in_proj": "in_proj", "layers.1.in_layer": "layers.1.linear_1", "layers.1.out_layer": "layers.1.linear_2"}
    stem = "distilled_guidance_layer"
    tensors, changes = written(model, {f"diffusion_model.{stem}.{k}": f"{stem}.{v}" for k, v in names.items()}, PEFT)
    tensors[f"diffusion_model.{stem}.norms.1.scale.diff"] = changes[f"{stem}.norms.1.weight"] = torch.randn(8)
    assert_same_layers(model, by_us(model, tensors), merged(model, changes))


def test_t5_where_it_is_the_only_text_encoder_as_in_chroma():
    parts = nn.ModuleDict({"transformer": flux(), "text_encoder": with_encoders().text_encoder_2})
    names = {f"lora_te3_{path.replace('.', '_')}": f"text_encoder.{path}" for path in linears(parts.text_encoder)}
    tensors, changes = written(parts, names, KOHYA, alpha=2)
    assert_same_layers(parts, by_us(parts, tensors), merged(parts, changes))


def test_the_config_asks_for_a_control_loras_channels_only_while_it_is_active():
    model, wide = flux(), flux(in_channels=32, out_channels=16)
    tensors, _ = written(wide, {"transformer.x_embedder": "x_embedder"})
    manager = lora.Manager(model)
    manager.add("control", lora.Adapter.from_state_dict(tensors))
    assert model.config.in_channels == 16
    manager.activate("control")
    assert model.config.in_channels == by_diffusers("FluxControlPipeline", flux(), tensors).config.in_channels == 32
    manager.deactivate()
    assert model.config.in_channels == 16
