"""Anima's files, which reach its denoiser and its text conditioner. The two have layers of the same names."""

import json

import pytest
from safetensors.torch import save_file
from torch import nn

import lora
from tests.support import image_models as kit
from tests.support.foreign import assert_same_layers, by_loader, by_us

BLOCK = {
    **{f"self_attn.{part}_proj": f"attn1.to_{part}" for part in "qkv"},
    **{f"cross_attn.{part}_proj": f"attn2.to_{part}" for part in "qkv"},
    "self_attn.output_proj": "attn1.to_out.0",
    "cross_attn.output_proj": "attn2.to_out.0",
    "mlp.layer1": "ff.net.0.proj",
    "mlp.layer2": "ff.net.2",
    **{
        f"adaln_modulation_{part}.{step}": f"norm{number}.linear_{step}"
        for number, part in enumerate(["self_attn", "cross_attn", "mlp"], 1)
        for step in (1, 2)
    },
}
DENOISER = {
    **kit.blocks("blocks", "transformer.transformer_blocks", BLOCK),
    "x_embedder.proj.1": "transformer.patch_embed.proj",
    "t_embedder.1.linear_1": "transformer.time_embed.t_embedder.linear_1",
    "t_embedder.1.linear_2": "transformer.time_embed.t_embedder.linear_2",
    "final_layer.adaln_modulation.1": "transformer.norm_out.linear_1",
    "final_layer.adaln_modulation.2": "transformer.norm_out.linear_2",
    "final_layer.linear": "transformer.proj_out",
}
SHARED_NAMES = {name: paths for name, paths in DENOISER.items() if name.endswith("self_attn.q_proj")}


@pytest.fixture(scope="module")
def parts():
    conditioner = kit.tiny("AnimaTextConditioner", model_dim=16)  # half as wide as the denoiser, as the real one is
    return nn.ModuleDict({"text_conditioner": conditioner, "transformer": kit.tiny("CosmosTransformer3DModel")})


def conditioner_of(parts):
    return {f"llm_adapter.{path}": f"text_conditioner.{path}" for path in kit.linears(parts["text_conditioner"])}


@pytest.mark.parametrize("conditioner", [False, True])
@pytest.mark.parametrize("denoiser", [DENOISER, SHARED_NAMES], ids=["every layer", "names that both have"])
def test_original_names(parts, denoiser, conditioner):
    names = denoiser | conditioner_of(parts) if conditioner else denoiser
    kit.assert_as_loader("Anima", parts, kit.file_of(parts, names, kit.AI_TOOLKIT)[0])


def test_the_conditioner_alone(parts):
    kit.assert_as_loader("Anima", parts, kit.file_of(parts, conditioner_of(parts), kit.AI_TOOLKIT)[0])


def test_flattened_names(parts):
    kit.assert_as_dense(parts, *kit.file_of(parts, DENOISER | conditioner_of(parts), kit.MUSUBI))


def test_the_conditioners_own_names_stay_its_own(parts):
    names = {f"blocks.{n}.self_attn.q_proj": f"text_conditioner.blocks.{n}.self_attn.q_proj" for n in range(2)}
    kit.assert_as_dense(parts, *kit.file_of(parts, names, ("", kit.PEFT, 2)))


def test_diffusers_names_with_an_alpha_for_each_component(parts, tmp_path):
    tensors, _ = kit.file_of(parts, kit.linears(parts), ("", kit.PEFT, None))
    header = {}
    for component, alpha in (("transformer", 2), ("text_conditioner", 12)):
        config = {"r": 4, "lora_alpha": alpha, "target_modules": list(kit.linears(parts[component]))}
        header |= {f"{component}.{field}": value for field, value in config.items()}
    path = str(tmp_path / "adapter.safetensors")
    save_file(tensors, path, {"format": "pt", "lora_adapter_metadata": json.dumps(header)})
    assert_same_layers(parts, by_us(parts, lora.Adapter.load(path)), by_loader("Anima", parts, path))


def test_norms_are_where_a_checkpoint_has_them(parts):
    model = parts["transformer"]
    norms = {
        f"{theirs}.{part}_norm": f"{ours}.norm_{part}"
        for theirs, ours in (("self_attn", "attn1"), ("cross_attn", "attn2"))
        for part in "qk"
    }
    names = kit.blocks("blocks", "transformer_blocks", norms) | {"t_embedding_norm": "time_embed.norm"}
    kit.assert_as_checkpoint("convert_cosmos_transformer_checkpoint_to_diffusers", model, kit.shapes_of(model, names))
