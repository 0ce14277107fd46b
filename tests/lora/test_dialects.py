"""Each dialect is written here from a PEFT model by renaming, and must give that model's output back."""

import copy
import re

import peft
import pytest
import torch
from safetensors.torch import save_file

import lora
from tests.support import tiny
from tests.support.adapters import ATTENTION, call, denoiser_and_inputs, serving, with_peft


def layers_of(model):
    tensors = peft.get_peft_model_state_dict(model)
    names = [key.removesuffix(".lora_A.weight") for key in tensors if "lora_A" in key]
    return {
        name.removeprefix("base_model.model."): (tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"])
        for name in names
    }


def written(layers, down, up, alpha=None, rename=str):
    tensors = {}
    for name, pair in layers.items():
        tensors |= {pattern.format(rename(name)): one.clone() for pattern, one in zip((down, up), pair, strict=True)}
        if alpha:
            tensors[alpha.format(rename(name))] = torch.tensor(6.0)
    return tensors


def kohya(layers, prefix, rename=str):
    keys = (f"{prefix}{{}}.{suffix}" for suffix in ("lora_down.weight", "lora_up.weight", "alpha"))
    return written(layers, *keys, rename=lambda name: rename(name).replace(".", "_"))


def renamer(table):
    def rename(name):
        for old, new in table.items():
            name = re.sub(old, new, name)
        return name

    return rename


def check(tmp_path, name, tensors, reference):
    save_file(tensors, tmp_path / "adapter.safetensors")
    pipeline, (_, inputs) = tiny.make(name), denoiser_and_inputs(name)
    serving(pipeline, lora.Adapter.load(tmp_path / "adapter.safetensors"))
    torch.testing.assert_close(
        call(pipeline.unet if name == "sd" else pipeline.transformer, **inputs), call(reference, **inputs)
    )
    return pipeline


@pytest.mark.parametrize(
    "down",
    [
        "transformer.{}.lora_A.weight",
        "{}.lora_A.weight",
        "diffusion_model.{}.lora_A.weight",
        "conditional_transformer.{}.lora_A.weight",
        "pipe.dit.{}.lora_A.default.weight",
        "module._orig_mod.{}._checkpoint_wrapped_module.lora_A.weight",
        "transformer.module._fsdp_wrapped_module.{}.lora_A.weight",
    ],
)
@pytest.mark.parametrize("name", ["flux", "qwen"])
def test_prefixes_and_wrappers_over_diffusers_names(tmp_path, name, down):
    reference = with_peft(denoiser_and_inputs(name)[0], lora_alpha=4)
    check(tmp_path, name, written(layers_of(reference), down, down.replace("lora_A", "lora_B")), reference)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("flux", "lora_transformer_"),
        ("flux", "lycoris_"),
        ("qwen", "lora_unet_"),
        ("qwen", "lora_unet__"),
        ("sd", "lora_unet_"),
    ],
)
def test_kohya_over_diffusers_names(tmp_path, name, prefix):
    reference = with_peft(denoiser_and_inputs(name)[0], [*ATTENTION, "proj_out"])
    check(tmp_path, name, kohya(layers_of(reference), prefix), reference)


@pytest.mark.parametrize("adapter_name", ["", ".default"])
def test_kohyas_suffixes_with_a_bias_and_pefts_adapter_name(tmp_path, adapter_name):
    reference = with_peft(denoiser_and_inputs("flux")[0], lora_alpha=4, lora_bias=True)
    rename = renamer({
        "^base_model.model": "transformer", "lora_A": f"lora_down{adapter_name}", "lora_B": f"lora_up{adapter_name}",
    })  # fmt: skip
    tensors = {rename(key): tensor for key, tensor in peft.get_peft_model_state_dict(reference).items()}
    check(tmp_path, "flux", tensors, reference)


def test_kohya_with_original_unet_names_and_a_text_encoder(tmp_path):
    trainer, tokens = tiny.make("sd"), torch.tensor([[0, 5, 6, 1]])
    unet, encoder = with_peft(trainer.unet, [*ATTENTION, "proj_in"]), with_peft(trainer.text_encoder, ["q_proj", "fc1"])
    rename = renamer({
        r"down_blocks.1.attentions.0": "input_blocks.3.1",
        r"mid_block.attentions.0": "middle_block.1",
        r"up_blocks.0.attentions.(\d)": r"output_blocks.\1.1",
    })  # fmt: skip
    tensors = kohya(layers_of(unet), "lora_unet_", rename)
    tensors = {
        key: value.flatten(1) if value.dim() == 4 else value for key, value in tensors.items()
    }  # 1 × 1 as linear
    tensors |= kohya(layers_of(encoder), "lora_te1_", lambda name: "text_model." + name.removeprefix("text_model."))
    pipeline = check(tmp_path, "sd", tensors, unet)
    torch.testing.assert_close(call(pipeline.text_encoder, tokens), call(encoder, tokens))


@pytest.mark.parametrize("style", ["lora", "processor"])
def test_older_diffusers(tmp_path, style):
    reference = with_peft(denoiser_and_inputs("sd")[0], lora_alpha=4)
    down = "unet.{}.lora.down.weight" if style == "lora" else "unet.{}_lora.down.weight"
    rename = str if style == "lora" else renamer({r"\.0$": "", r"\.to_": ".processor.to_"})
    check(tmp_path, "sd", written(layers_of(reference), down, down.replace("down", "up"), rename=rename), reference)


def test_kohya_with_original_flux_names(tmp_path):
    """The original fuses q, k, v and the MLP, and orders the last layer's scale and shift the other way."""
    model, generator = denoiser_and_inputs("flux")[0], torch.Generator().manual_seed(0)
    dense, layers = copy.deepcopy(model), {}
    double, single = "transformer_blocks.1", "single_transformer_blocks.0"
    for theirs, ours in {
        "double_blocks.1.img_attn.qkv": [f"{double}.attn.to_{part}" for part in "qkv"],
        "double_blocks.1.txt_attn.qkv": [f"{double}.attn.add_{part}_proj" for part in "qkv"],
        "double_blocks.1.img_mlp.0": [f"{double}.ff.net.0.proj"],
        "single_blocks.0.linear1": [*(f"{single}.attn.to_{part}" for part in "qkv"), f"{single}.proj_mlp"],
        "final_layer.linear": ["proj_out"],
        "final_layer.adaLN_modulation.1": ["norm_out.linear"],
        "img_in": ["x_embedder"],
    }.items():
        weights = [dense.get_submodule(name).weight for name in ours]
        down = torch.randn(3, weights[0].shape[1], generator=generator) / 8
        up = torch.randn(sum(map(len, weights)), 3, generator=generator) / 8
        layers[theirs] = down, up
        delta = 6 / 3 * up @ down
        if "adaLN" in theirs:
            delta = torch.cat(delta.chunk(2)[::-1])
        for weight, rows in zip(weights, delta.split(list(map(len, weights))), strict=True):
            weight += rows
    check(tmp_path, "flux", kohya(layers, "lora_unet_"), dense)
    check(
        tmp_path,
        "flux",
        written(layers, *(f"diffusion_model.{{}}.{end}" for end in ("lora_A.weight", "lora_B.weight", "alpha"))),
        dense,
    )


WAN = renamer({
    "attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": "", "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "^proj_out": "head.head", "condition_embedder.time_proj": "time_projection.1", r"\.norm2": ".norm3",
})  # fmt: skip


def test_original_wan_names(tmp_path):
    reference = with_peft(denoiser_and_inputs("wan")[0], [*ATTENTION, "ffn.net.0.proj", "proj_out", "time_proj"], r=6)
    layers = layers_of(reference)
    check(tmp_path, "wan", kohya(layers, "lora_unet_", WAN), reference)
    for prefix in ("", "pipe.dit."):
        keys = (f"{prefix}{{}}.lora_{side}.default.weight" for side in "AB")
        with pytest.warns(UserWarning, match="alpha = rank") if not prefix else torch.no_grad():
            check(tmp_path, "wan", written(layers, *keys, rename=WAN), reference)


def test_wan_distillation_differences(tmp_path):
    reference = with_peft(denoiser_and_inputs("wan")[0])
    keys = (f"diffusion_model.{{}}.{end}" for end in ("lora_down.weight", "lora_up.weight", "alpha"))
    tensors = written(layers_of(reference), *keys, rename=WAN)
    for path, parameter in [
        ("blocks.0.attn1.to_q", "bias"), ("blocks.1.attn2.norm_k", "weight"), ("blocks.0.norm2", "weight"),
        ("blocks.0.norm2", "bias"), ("patch_embedding", "weight"), ("proj_out", "weight"),
    ]:  # fmt: skip
        weight = getattr(reference.base_model.model.get_submodule(path), parameter)
        weight += (change := torch.randn_like(weight) / 4)
        tensors[f"diffusion_model.{WAN(path)}.{'diff' if parameter == 'weight' else 'diff_b'}"] = change
    pipeline = check(tmp_path, "wan", tensors, reference)
    torch.testing.assert_close(
        pipeline.transformer.state_dict(), tiny.make("wan").transformer.state_dict(), rtol=0, atol=0
    )
    with pytest.raises(lora.AdapterError, match=r"\.diff"):
        lora.Adapter.from_state_dict(tensors).save(tmp_path / "peft")


def test_an_original_name_that_nothing_translates_is_named():
    layers = {"double_blocks.0.img_attn.qvk": (torch.ones(2, 16), torch.ones(48, 2))}
    with pytest.raises(lora.AdapterError, match="double_blocks_0_img_attn_qvk: the model has no such layer"):
        serving(tiny.make("flux"), lora.Adapter.from_state_dict(kohya(layers, "lora_unet_")))


def test_an_ambiguous_flattened_name_is_refused():
    model = torch.nn.ModuleDict({"a_b": torch.nn.Linear(2, 2), "a": torch.nn.ModuleDict({"b": torch.nn.Linear(2, 2)})})
    with pytest.raises(lora.AdapterError, match="could be any of"):
        serving(model, lora.Adapter.from_state_dict(kohya({"a.b": (torch.ones(1, 2), torch.ones(2, 1))}, "lora_unet_")))


@pytest.mark.parametrize("component", ["transformer_ref", "connectors", "text_conditioner"])
def test_each_component_that_diffusers_loads_has_its_own_alpha_in_the_header(component):
    tensors = written(
        {"proj": (torch.ones(2, 4), torch.ones(4, 2))}, *(f"{component}.{{}}.lora_{x}.weight" for x in "AB")
    )
    adapter = lora.Adapter.from_state_dict(tensors, {f"{component}.r": 2, f"{component}.lora_alpha": 6})
    assert list(adapter.scales.values()) == [3]
