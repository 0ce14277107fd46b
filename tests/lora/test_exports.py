"""What `save` and `save_diffusers` write loads in PEFT and in diffusers, or is refused before anything is written."""

import contextlib
import copy
import re

import peft
import pytest
import torch
from torch import nn

import lora
import weightsync
from lora import models
from lora.adapter import layout_in
from lora.binding.components import locate
from lora.binding.index import Index
from lora.buffer.layout import Layer
from tests.support import image_models, tiny
from tests.support.adapters import denoiser_and_inputs, with_peft
from tests.support.foreign import PEFT, assert_same_layers, by_diffusers, by_loader, merged, written
from weightsync.update import unpack

FILE = "pytorch_lora_weights.safetensors"
PATTERNS = {"rank_pattern": {"to_q": 2, "q_proj": 2}, "alpha_pattern": {"to_k": 9, "k_proj": 9}}


def parts_of(name, *components):
    pipeline = tiny.make(name)
    return nn.ModuleDict({component: getattr(pipeline, component) for component in components})


def by_peft(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder, torch_device="cpu").base_model.model


def through_diffusers(name, parts, adapter, folder):
    adapter.save_diffusers(folder)
    (pipeline := tiny.make(name)).load_lora_weights(folder, weight_name=FILE)
    return nn.ModuleDict({component: getattr(pipeline, component) for component in parts})


@pytest.mark.filterwarnings("ignore:The following .* keys did not match")
@pytest.mark.parametrize(
    "options", [PATTERNS, {"use_dora": True}, {"lora_bias": True}], ids=["patterns", "dora", "bias"]
)
@pytest.mark.parametrize(
    ("name", "components"),
    [("sdxl", ("unet", "text_encoder", "text_encoder_2")), ("flux", ("transformer", "text_encoder"))],
)
def test_a_trainers_adapter_loads_in_both(tmp_path, name, components, options):
    parts = parts_of(name, *components)
    targets = r".*(to_[qk]|[qk]_proj|to_out\.0|fc1|conv1)|x_embedder"
    trainers = {component: with_peft(copy.deepcopy(model), targets, **options) for component, model in parts.items()}
    wanted = nn.ModuleDict({component: trainer.base_model.model for component, trainer in trainers.items()})
    adapter = lora.Adapter.from_peft(trainers)
    assert_same_layers(parts, through_diffusers(name, parts, adapter, tmp_path), wanted)
    adapter.save(tmp_path / "peft")
    loaded = nn.ModuleDict({one: by_peft(model, tmp_path / "peft" / one) for one, model in parts.items()})
    assert_same_layers(parts, loaded, wanted)


def test_legacy_names_load_in_both(tmp_path):
    parts, block = parts_of("sd", "unet"), "unet.mid_block.attentions.0.transformer_blocks.0.attn1"
    names = {f"{block}.processor.to_q_lora": f"{block}.to_q", f"{block}.processor.to_out_lora": f"{block}.to_out.0"}
    tensors, changes = written(parts, names, ("down.weight", "up.weight"), alpha=3)
    adapter, wanted = lora.Adapter.from_state_dict(tensors), merged(parts, changes)
    assert_same_layers(parts, through_diffusers("sd", parts, adapter, tmp_path), wanted)
    adapter.save(tmp_path)
    assert_same_layers(parts.unet, by_peft(parts.unet, tmp_path), wanted.unet)


def test_clips_names_from_before_it_was_flattened_load_in_diffusers(tmp_path):
    parts = parts_of("sd", "text_encoder")
    paths = [path for path, _ in parts.named_modules() if path.endswith(("q_proj", "fc1"))]
    names = {"text_encoder.text_model." + path[path.index("encoder.layers") :]: path for path in paths}
    tensors, changes = written(parts, names, alpha=3)
    other = dict([names.popitem()])
    for table, more in zip((tensors, changes), written(parts, other, alpha=5, rank=2), strict=True):
        table |= more
    adapter = lora.Adapter.from_state_dict(tensors)
    assert_same_layers(parts, through_diffusers("sd", parts, adapter, tmp_path), merged(parts, changes))
    with pytest.raises(lora.AdapterError, match=r"(?s)PEFT would not find.*text_model"):
        lora.Adapter.from_state_dict(tensors | factors("unet.conv_in")).save(tmp_path / "peft")


def test_sd3s_first_clip_loads_in_peft(tmp_path):
    parts, path = parts_of("sd3", "text_encoder"), "text_encoder.text_model.encoder.layers.0.self_attn.q_proj"
    tensors, changes = written(parts, {path: path}, alpha=3)
    lora.Adapter.from_state_dict(tensors).save(tmp_path)
    assert_same_layers(parts.text_encoder, by_peft(parts.text_encoder, tmp_path), merged(parts, changes).text_encoder)


def test_clip_with_no_adapted_attention_loads_in_diffusers(tmp_path):
    parts = parts_of("sd", "text_encoder")
    trainer = with_peft(copy.deepcopy(parts.text_encoder), ["fc1", "fc2"])
    adapter = lora.Adapter.from_peft(trainer, component="text_encoder")
    loaded = through_diffusers("sd", parts, adapter, tmp_path)
    assert_same_layers(parts.text_encoder, loaded.text_encoder, trainer.base_model.model)
    assert lora.Adapter.load(tmp_path).digest == adapter.digest


def test_hidreams_output_layer_loads_in_both(tmp_path):
    model, path = image_models.tiny("HiDreamImageTransformer2DModel"), "double_stream_blocks.0.block.attn1.to_out"
    tensors, changes = written(model, {f"transformer.{path}": path}, alpha=3)
    (adapter := lora.Adapter.from_state_dict(tensors)).save_diffusers(tmp_path)
    assert_same_layers(model, by_loader("HiDreamImage", model, tmp_path, weight_name=FILE), merged(model, changes))
    adapter.save(tmp_path)
    assert_same_layers(model, by_peft(model, tmp_path), merged(model, changes))


def test_a_name_that_another_model_translates_is_exported_beside_one_that_shows_the_model(tmp_path):
    model = tiny.qwen_transformer()
    names = {f"diffusion_model.{name}": name for name in ("img_in", "transformer_blocks.0.img_mlp.net.2")}
    tensors, changes = written(model, names, alpha=3)
    lora.Adapter.from_state_dict(tensors).save_diffusers(tmp_path, component="transformer")
    loaded = by_diffusers("QwenImagePipeline", model, tmp_path, weight_name=FILE)
    assert_same_layers(model, loaded, merged(model, changes))


MODELS = [
    *(
        "AuraFlowTransformer2DModel",
        "BriaFibo2Transformer2DModel",
        "CosmosTransformer3DModel",
        "Flux2Transformer2DModel",
    ),
    *("Flux3Transformer2DModel", "HiDreamImageTransformer2DModel", "Ideogram4Transformer2DModel", "flux", "sd3", "wan"),
    *(
        "Krea2Transformer2DModel",
        "Lumina2Transformer2DModel",
        "QwenImageTransformer2DModel",
        "ZImageTransformer2DModel",
    ),
]


@pytest.mark.parametrize("name", MODELS)
def test_no_name_that_binding_reads_as_another_layers_is_exported(name):
    """PEFT and diffusers take names literally. The adapter has all the model's own layers too, as signs."""
    model = denoiser_and_inputs(name)[0] if name.islower() else image_models.tiny(name)
    own, index = image_models.linears(model), Index(model, ())
    keys = [key for described in models.describing(model) for key in described.names]
    others = {key.replace("{}", number).replace("*", "image") for key in keys for number in "012"}
    others |= {path.removesuffix(".0") if path.endswith(".0") else f"{path}.0" for path in own if "to_out" in path}
    others |= {*index.fused}
    misread = [other for other in others - own.keys() if locate(index, Layer("", other, 1, ()), "")]
    assert misread
    adapter = lora.Adapter.from_state_dict(factors(*(f"transformer.{one}" for one in (*own, *misread))), {"r": 2})
    flagged = {
        layer.name for layer in layout_in(adapter).layers if layer.foreign_to_peft and layer.foreign_to_diffusers
    }
    assert flagged >= set(misread)
    if "Bria" not in name:  # which has no layer that tells it from Z-Image
        assert flagged == set(misread)


def test_a_snapshot_of_a_fused_model_or_of_an_original_is_refused_for_diffusers(tmp_path):
    fused = denoiser_and_inputs("flux")[0]
    fused.fuse_qkv_projections()
    original = nn.ModuleDict({"single_blocks": nn.ModuleList([nn.ModuleDict({"linear2": nn.Linear(4, 4)})])})
    for model, targets in ((fused, ["to_qkv", "proj_out"]), (original, ["linear2"])):
        adapter = lora.Adapter.from_peft(with_peft(model, targets), component="transformer")
        assert_refused(adapter.save_diffusers, tmp_path, f"diffusers would not find.*{re.escape(targets[0])}")


def test_a_model_whose_own_names_are_flux_s_original_ones_saves(tmp_path):
    block = nn.ModuleDict({"linear2": nn.Linear(4, 4)})
    model = nn.ModuleDict({"single_blocks": nn.ModuleList([block])})
    trainer = with_peft(copy.deepcopy(model), ["linear2"])
    trainer.save_pretrained(tmp_path / "theirs")
    for number, adapter in enumerate([lora.Adapter.from_peft(trainer), lora.Adapter.load(tmp_path / "theirs")]):
        unpack(weightsync.pack(adapter, version=0))[1].save(folder := tmp_path / str(number))
        assert_same_layers(model, by_peft(model, folder), trainer.base_model.model)
    with pytest.raises(lora.AdapterError, match="diffusers would not find"):
        adapter.save_diffusers(tmp_path, component="transformer")


def factors(*names):
    return {f"{name}.{suffix}": torch.ones(2, 2) for name in names for suffix in PEFT}


def assert_refused(export, folder, message):
    with pytest.raises(lora.AdapterError, match=f"(?s){message}"):
        export(folder / "new")
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (factors("diffusion_model.double_blocks.0.img_attn.qkv"), "img_attn.qkv"),
        (factors("transformer.single_blocks.0.linear2", "transformer.proj_out"), "linear2"),
        (
            factors("base_model.model.single_blocks.0.linear2") | {"base_model.model.single_blocks.0.linear2.alpha": 1},
            "linear2",
        ),
        (factors("diffusion_model.img_in"), "img_in"),
        (factors("transformer.img_in", "transformer.transformer_blocks.0.attn.to_q"), "img_in"),
        (factors("unet.mid_block.attn1.to_out"), "to_out"),
        (factors("unet.a", "text_encoder_2.text_model.encoder.layers.0.self_attn.to_q"), "to_q"),
        (factors("text_encoder.embeddings.position_embedding"), "position_embedding"),
        (factors("lora_unet_a"), "flattened"),
        (factors("unet.a") | {"unet.a.diff_b": torch.ones(2)}, "diff_b"),
        (factors("unet.a") | {"unet.b.lokr_w1": torch.ones(2, 2), "unet.b.lokr_w2": torch.ones(2, 2)}, "b is LoKr"),
        (factors("unet.a") | {"unet.attn.norm_q.weight": torch.ones(2)}, "norm_q .* whole weight"),
    ],
)
def test_what_neither_would_load_is_refused(tmp_path, tensors, message):
    adapter = unpack(weightsync.pack(lora.Adapter.from_state_dict(tensors), version=0))[1]
    assert_refused(adapter.save, tmp_path, message)
    assert_refused(adapter.save_diffusers, tmp_path, message)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("transformer_2.a", "load_into_transformer_2"),
        ("transformer.up_blocks.0.conv1", 'component="unet"'),
        ("unet.transformer_blocks.0.attn.to_q", 'component="transformer"'),
        ("text_encoder_3.a", "text_encoder_3"),
        ("text_encoder_2.encoder.block.0.layer.0.SelfAttention.q", "not CLIP's"),
        ("text_encoder_2.encoder.layers.0.self_attn.q_proj", "under text_model"),
    ],
)
def test_what_diffusers_would_pass_over_is_refused(tmp_path, name, message):
    assert_refused(lora.Adapter.from_state_dict(factors("transformer.a", name)).save_diffusers, tmp_path, message)


@pytest.mark.parametrize("experts", [["transformer_2"], ["transformer", "transformer_2"]])
def test_the_experts_load_as_the_refusal_advises(tmp_path, experts):
    parts = parts_of("wan22", "transformer", "transformer_2")
    paths = [f"{expert}.blocks.0.attn1.to_q" for expert in experts]
    tensors, changes = written(parts, dict(zip(paths, paths, strict=True)), alpha=3)
    adapter, loaded = lora.Adapter.from_state_dict(tensors), parts
    for expert in experts:
        adapter.save_diffusers(folder := tmp_path / expert, component=expert)
        is_second = expert == "transformer_2"
        loaded = by_diffusers("WanPipeline", loaded, folder, weight_name=FILE, load_into_transformer_2=is_second)
        assert lora.Adapter.load(folder).scales == {f"{expert}.blocks.0.attn1.to_q": 0.75}
    assert_same_layers(parts, loaded, merged(parts, changes))


def test_any_component_comes_back_from_either_export(tmp_path):
    trainers = {name: with_peft(nn.Sequential(nn.Linear(4, 4)), ["0"]) for name in ("transformer", "prior")}
    adapter = lora.Adapter.from_peft(trainers)
    adapter.save(tmp_path / "peft")
    adapter.save_diffusers(tmp_path / "diffusers")
    assert {lora.Adapter.load(tmp_path / name).digest for name in ("peft", "diffusers")} == {adapter.digest}


@pytest.mark.parametrize(("outer", "inner"), [("processor", "to_k_ip"), ("processor", "extra"), ("to", "q")])
def test_a_trainers_names_are_never_respelt(tmp_path, outer, inner):
    tensors = {f"base_model.model.{key}": one for key, one in factors(f"0.{outer}.{inner}").items()}
    adapter = lora.Adapter.from_state_dict(tensors, {"r": 2, "lora_alpha": 3})
    assert adapter.scales == {f"0.{outer}.{inner}": 1.5}
    adapter.save(tmp_path / "peft")
    adapter.save_diffusers(tmp_path / "diffusers", component="unet")
    assert {lora.Adapter.load(tmp_path / name).digest for name in ("peft", "diffusers")} == {adapter.digest}


ONE, TWO, OTHER_TWO = ["unet.a"], ["unet.b", "connectors.b"], ["unet.c", "text_conditioner.c"]


@pytest.mark.parametrize(
    ("old", "first", "new", "then", "left"),
    [
        (ONE, "save", TWO, "save", "adapter_model"),
        (TWO, "save", ONE, "save", "connectors/adapter_model"),
        (TWO, "save", OTHER_TWO, "save", "connectors/adapter_model"),
        (ONE, "save", TWO, "save_diffusers", "adapter_model"),
        (ONE, "save_diffusers", TWO, "save", "pytorch_lora_weights"),
        (ONE, "save", ["unet.b"], "save", None),
        (TWO, "save", ["unet.c", "connectors.c"], "save", None),
        (ONE, "save", ONE, "save_diffusers", None),
        (TWO, "save_diffusers", TWO, "save", None),
    ],
)
def test_a_used_folder_gives_the_new_adapter_or_is_refused(tmp_path, old, first, new, then, left):
    old, new = (lora.Adapter.from_state_dict(factors(*names)) for names in (old, new))
    getattr(old, first)(tmp_path)
    with pytest.raises(lora.AdapterError, match=f"{left}.* another adapter's") if left else contextlib.nullcontext():
        getattr(new, then)(tmp_path)
    assert lora.Adapter.load(tmp_path).digest == (old if left else new).digest
