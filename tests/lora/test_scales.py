"""An adapter's scale and dtype, from wherever its writer has put them."""

import copy
import json

import diffusers.utils.peft_utils
import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import lora
import weightsync
from lora.adapter import from_trainer
from lora.peft import marks
from tests.support import tiny
from tests.support.adapters import LAYERS, net, with_peft
from tests.support.foreign import KOHYA, PEFT, assert_same_layers, by_diffusers, by_us, merged, written
from weightsync.update import unpack

METADATA = "lora_adapter_metadata"


def factors(*names, suffixes=PEFT):
    tensors = {}
    for name in names:
        tensors |= {f"{name}.{suffixes[0]}": torch.ones(4, 6), f"{name}.{suffixes[1]}": torch.ones(6, 4)}
    return tensors


ONE = factors("transformer.a")
COMFY = factors("diffusion_model.a")
TWO = factors("transformer.a", "text_encoder.b")
OWN = factors("lora_unet_a", "lora_unet_b", suffixes=KOHYA) | {
    "lora_unet_a.alpha": torch.tensor(2.0),
    "lora_unet_b.alpha": torch.tensor(1.0),
}
PARTLY = factors("transformer.a", "transformer.b") | {"transformer.a.alpha": torch.tensor(2.0)}
KEYED = {"default": {"r": 4, "lora_alpha": 2}}


def load(folder, tensors, header, beside=None):
    header = {field: value if isinstance(value, str) else json.dumps(value) for field, value in header.items()}
    save_file(tensors, folder / "lora.safetensors", header)
    if beside is not None:
        (folder / "adapter_config.json").write_text(json.dumps(beside))
    return lora.Adapter.load(folder)


@pytest.mark.filterwarnings("ignore:taking .* for the config")
@pytest.mark.parametrize(
    ("tensors", "header", "beside", "scales"),
    [
        *((ONE, {field: 2}, None, [0.5]) for field in ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha")),
        *((ONE, {f"{prefix}.lora_alpha": 2}, None, [0.5]) for prefix in ("transformer", "unet", "training.args")),
        (COMFY, {"transformer.alpha": "2.0", "lora_alpha": 2}, {"r": 4}, [0.5]),
        (COMFY, {METADATA: {"transformer.r": 4, "transformer.lora_alpha": 2}}, None, [0.5]),
        (ONE, {METADATA: {"r": 4, "lora_alpha": 2}}, {"r": 4, "lora_alpha": 2.0, "alpha_pattern": {}}, [0.5]),
        (ONE, {"lora_config": {"r": 4, "lora_alpha": 2}}, None, [0.5]),
        (ONE, {"lora_config": {"rank": 4, "alpha": 2}}, None, [0.5]),
        (ONE, {"transformer.lora_alpha": 3, "transformer.use_rslora": "True"}, None, [1.5]),
        (ONE, {"ss_network_alpha": 3, "ss_network_args": {"rs_lora": "True"}}, None, [1.5]),
        (ONE, {"lora_alpha": 2}, {"r": 4, "lora_alpha": 2, "alpha_pattern": {"a": 12}}, [3]),
        (ONE, {"transformer.a.alpha": 2}, None, [0.5]),
        (ONE, {}, {"alpha": 2}, [0.5]),
        (ONE, {"optimizer.alpha": 0.99, "ss_network_alpha": "Dynamic"}, None, [1]),
        (TWO, {"transformer.lora_alpha": 2, "text_encoder.lora_alpha": 8}, None, [0.5, 2]),
        (TWO, {METADATA: {"transformer.r": 4, "transformer.lora_alpha": 2}}, None, [0.5, 1]),
        (factors("transformer.a", "prior.b"), {METADATA: {"transformer.alpha": 2, "prior.alpha": 8}}, None, [0.5, 2]),
        *((OWN, {"ss_network_alpha": value}, None, [0.5, 0.25]) for value in (2, 32, "Dynamic", "None")),
        *((PARTLY, {field: 2}, None, [0.5, 0.5]) for field in ("alpha", "lora_alpha", "ss_network_alpha")),
        (PARTLY, {"lora_alpha": 2, "use_rslora": True}, None, [1, 1]),
        (PARTLY, {"lora_config": {"r": 4, "lora_alpha": 2, "use_rslora": True}}, None, [1, 1]),
        (ONE | {"transformer.a.alpha": torch.tensor(3.0)}, {"alpha": 3, "use_rslora": True}, None, [1.5]),
        (ONE, {"peft_config": KEYED}, None, [0.5]),
        (ONE, {"peft_config": {"transformer": KEYED}}, None, [0.5]),
        (TWO, {"lora_config": {"transformer.lora_alpha": 2}}, None, [0.5, 1]),
        (TWO, {METADATA: {"transformer": {"lora_alpha": 2}, "text_encoder": {"lora_alpha": 8}}}, None, [0.5, 2]),
        (OWN, {"alpha": 32, "network_alpha": 2}, None, [0.5, 0.25]),
        *(
            (ONE | {f"transformer.a.{end}": torch.tensor(2.0)}, {}, {"lora_alpha": 2}, [0.5])
            for end in ("alpha", "lora_alpha", "lora_A.alpha", "lora_A.weight.alpha")
        ),
    ],
)
def test_alpha_is_read(tmp_path, tensors, header, beside, scales):
    assert list(load(tmp_path, tensors, header, beside).scales.values()) == scales


@pytest.mark.filterwarnings("ignore:taking .* for the config")
@pytest.mark.parametrize(
    ("tensors", "header", "beside", "message"),
    [
        (ONE, {"alpha": 2, "lora_alpha": 4}, None, "contradicts itself: alpha in .*2.*lora_alpha in .*4"),
        (ONE, {"alpha": 2, "transformer.lora_alpha": 4}, None, "contradicts"),
        (ONE, {"alpha": 2}, {"lora_alpha": 4}, "contradicts itself: .*adapter_config.json"),
        (ONE, {"alpha": 2, METADATA: {"transformer.lora_alpha": 4}}, None, "contradicts"),
        (ONE, {METADATA: {"transformer.lora_alpha": 2}}, {"lora_alpha": 4}, "contradicts"),
        (ONE, {METADATA: {"use_rslora": True}}, {"use_rslora": False}, "contradicts"),
        (ONE, {}, {"alpha": 2, "lora_alpha": 4}, "contradicts"),
        (OWN, {}, {"lora_alpha": 2}, r"b\.alpha is 1, but the config gives it alpha 2"),
        (OWN, {"lora_alpha": 3}, None, r"\.alpha tensors hold \[1.0, 2.0\]"),
        *((ONE, {"alpha": value}, None, "not a number") for value in ("null", "None", "", "big", "nan", "true", "[2]")),
        (ONE, {"lora_config": {"lora_alpha": None}}, None, "not a number"),
        (ONE, {"lora_config": {"r": 64, "lora_alpha": 8}}, None, "gives it rank 64"),
        (ONE, {"lora_config": {"init_lora_weights": "pissa"}}, None, "PiSSA"),
        (ONE, {"peft_config": KEYED | {"old": {"lora_alpha": 8}}}, None, "several configs.*adapter_name"),
        (PARTLY, {"ss_network_alpha": 2, "ss_network_args": {"rs_lora": "True"}}, None, "rs_lora"),
        (ONE, {"lora_config": "lora_alpha=2"}, None, "no JSON object"),
        (ONE, {}, {"r": 4, "lora_alpha": None}, "lora_alpha=None"),
        (ONE, {METADATA: {"transformer.lora_alpha": None}}, None, "lora_alpha=None"),
        (ONE, {}, {"lora_alpha": 2, "alpha_pattern": {"a": None}}, "must hold numbers"),
        (ONE, {"ss_network_alpha": 2, "ss_network_args": {"conv_alpha": "1"}}, None, "conv_alpha"),
        (factors("lora_unet_a_b"), {METADATA: {"unet.alpha_pattern": {r"a\.b": 2}}}, None, "fits none of the keys"),
    ],
)
def test_a_conflict_or_a_null_is_an_error(tmp_path, tensors, header, beside, message):
    with pytest.raises(lora.AdapterError, match=message):
        load(tmp_path, tensors, header, beside)


def test_adapter_name_picks_among_a_models_configs():
    trainer = with_peft(net(), LAYERS)
    trainer.add_adapter("old", peft.LoraConfig(r=2, lora_alpha=3, target_modules=["first"]))
    adapter = lora.Adapter.from_state_dict(trainer.state_dict(), trainer.peft_config, adapter_name="old")
    assert adapter.scales == {"first": 1.5}


def test_a_scale_on_which_loaders_differ_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"transformer\.b, have none"):
        assert list(load(tmp_path, PARTLY, {}).scales.values()) == [0.5, 1]
    with pytest.warns(UserWarning, match="adapter_config.json .* diffusers would ignore it"):
        assert list(load(tmp_path, ONE, {}, {"r": 4, "lora_alpha": 2}).scales.values()) == [0.5]


def test_factors_of_two_dtypes_as_diffusers_reads_them(tmp_path):
    model, path = tiny.make("flux").transformer, "transformer_blocks.0.attn.to_q"
    tensors = written(model, {f"transformer.{path}": path})[0]
    tensors = {key: tensor.half() if "lora_A" in key else tensor for key, tensor in tensors.items()}
    adapter = load(tmp_path, tensors, {})
    assert_same_layers(model, by_us(model, adapter), by_diffusers("FluxPipeline", model, tensors))
    adapter.save(tmp_path / "again")
    assert lora.Adapter.load(tmp_path / "again").digest == adapter.digest


def test_kohyas_alpha_is_not_applied_again_after_a_conversion(tmp_path):
    header = {"ss_network_module": "networks.lora_wan", "ss_network_alpha": 1, "ss_network_dim": 4}
    with pytest.warns(UserWarning, match="converted"):
        assert load(tmp_path, COMFY, header).scales == {"a": 1}


@pytest.mark.parametrize("spelling", ["alpha", "lora_A.alpha", "config without alpha"])
def test_alpha_as_diffusers_reads_it(tmp_path, spelling):
    model, path = tiny.make("flux").transformer, "transformer_blocks.0.attn.to_q"
    tensors, header = written(model, {f"transformer.{path}": path})[0], {}
    if spelling == "config without alpha":
        header = {METADATA: {"transformer.r": 4, "transformer.target_modules": [path]}}
    else:
        tensors[f"transformer.{path}.{spelling}"] = torch.tensor(3.0)
    ours = by_us(model, load(tmp_path, tensors, header))
    assert_same_layers(model, ours, by_diffusers("FluxPipeline", model, tmp_path, weight_name="lora.safetensors"))


@pytest.mark.parametrize(
    "options",
    [{"r": 1}, {"r": 1, "use_effective_conv2d": True, "decompose_both": True}, {"r": 64, "alpha_pattern": {"0": 5}}],
    ids=["factored", "tucker", "whole"],
)
def test_lokr_as_peft_computes_it(tmp_path, options):
    model = nn.Sequential(nn.Linear(36, 16), nn.Conv2d(16, 36, 3))
    config = peft.LoKrConfig(alpha=3, target_modules=["0", "1"], init_weights=False, **options)
    reference = peft.get_peft_model(copy.deepcopy(model), config)
    reference.save_pretrained(tmp_path)
    adapter = lora.Adapter.load(tmp_path)
    assert_same_layers(model, by_us(model, adapter), reference.base_model.model)
    assert lora.Adapter.from_state_dict(reference.state_dict(), config).digest == adapter.digest


@pytest.mark.parametrize("factored", [(), ("w1",), ("w2",), ("w1", "w2")], ids=str)
def test_lokr_by_the_rule_of_lycoris(factored):
    model, tensors, matrices = nn.Sequential(nn.Linear(12, 20)), {"0.alpha": torch.tensor(3.0)}, []
    for name, (rows, rank, columns) in {"w1": (4, 1, 3), "w2": (5, 2, 4)}.items():
        first, second = torch.randn(rows, rank), torch.randn(rank, columns)
        matrices.append(first @ second)
        parts = {"_a": first, "_b": second} if name in factored else {"": matrices[-1]}
        tensors |= {f"0.lokr_{name}{end}": part for end, part in parts.items()}
    scale = {(): 1, ("w1",): 3}.get(factored, 1.5)
    assert_same_layers(model, by_us(model, tensors), merged(model, {"0.weight": torch.kron(*matrices) * scale}))


@pytest.mark.parametrize(
    ("shapes", "config", "message"),
    [
        ({"w1": (2, 2)}, None, "needs either lokr_w2"),
        ({"w1": (2, 2), "w2": (2, 2), "w2_a": (2, 1)}, None, "needs either lokr_w2"),
        ({"w1": (2, 2), "w2_a": (2, 1), "w2_b": (2, 2)}, None, "do not share a rank"),
        ({"w1": (2, 2), "w2_a": (1, 2), "w2_b": (1, 2), "t2": (2, 2, 3, 3)}, None, "do not share a rank"),
        ({"w1": (2,), "w2": (2, 2)}, None, "holds no matrix"),
        ({"w1": (2, 2, 2), "w2": (2, 2)}, None, "must be a matrix"),
        ({"w1": (2, 2), "w2_a": (10**5, 1), "w2_b": (1, 10**5)}, None, "size limit"),
        ({"w1": (2, 2), "w2": (2, 2, 3)}, {"peft_type": "LOKR"}, "1-D convolution"),
        ({"w1": (2, 2), "w2": (2, 2)}, {"peft_type": "LORA"}, "peft_type is LORA"),
    ],
)
def test_malformed_lokr(shapes, config, message):
    with pytest.raises(lora.AdapterError, match=message):
        lora.Adapter.from_state_dict({f"a.lokr_{name}": torch.ones(shape) for name, shape in shapes.items()}, config)


def test_a_trainers_16_bit_factors_keep_their_dtype_and_a_files_follow_the_layer(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    trainer = with_peft(copy.deepcopy(model), ["0"])
    layer = trainer.base_model.model[0]
    layer.lora_A.half(), layer.lora_B.half()
    as_trained, config = trainer(x), trainer.peft_config["default"].to_dict()
    taken, state = lora.Adapter.from_peft(trainer), peft.get_peft_model_state_dict(trainer)
    given = lora.Adapter.from_state_dict(state, config)
    assert from_trainer(state, config).digest == taken.digest != given.digest
    assert marks.digests_of(marks.try_snapshot(trainer, "default")) == {taken.digest, given.digest}
    widened = trainer.float()(x)
    assert not torch.equal(as_trained, widened)
    for number, (adapter, expected) in enumerate([(taken, as_trained), (given, widened)]):
        adapter.save(folder := tmp_path / str(number))
        adapter.save_diffusers(file := folder / "one.safetensors", component="unet")
        pushed = unpack(weightsync.pack(adapter, version=0))[1]
        for same in (adapter, lora.Adapter.load(folder), lora.Adapter.load(file), pushed):
            assert same.digest == adapter.digest
            assert torch.equal(by_us(model, same)(x), expected)


def test_a_whole_state_dict_may_have_weights_with_names_like_an_adapters():
    model = net()
    model.lora_head = nn.ModuleDict({"norm_q": nn.LayerNorm(2), "act": nn.ParameterDict({"alpha": torch.ones(2)})})
    trainer = with_peft(model, LAYERS)
    adapter = lora.Adapter.from_state_dict(trainer.state_dict(), trainer.peft_config["default"])
    assert adapter.digest == lora.Adapter.from_peft(trainer).digest


def test_a_lokr_config_in_the_header_as_diffusers_reads_it(tmp_path):
    if not hasattr(diffusers.utils.peft_utils, "_create_lokr_config"):
        pytest.skip("this diffusers takes no LoKr")
    model, path = tiny.make("flux").transformer, "transformer_blocks.0.attn.to_q"
    config = peft.LoKrConfig(r=64, alpha=16, target_modules=[path], init_weights=False)
    (trainer := copy.deepcopy(model)).add_adapter(config)
    trainer.save_lora_adapter(tmp_path)
    (theirs := copy.deepcopy(model)).load_lora_adapter(tmp_path, prefix=None, use_safetensors=True)
    assert_same_layers(model, by_us(model, lora.Adapter.load(tmp_path)), theirs)
