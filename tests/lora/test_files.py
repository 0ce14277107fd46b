import json
import pickle
import struct

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import lora
from lora.buffer import layout
from tests.support import tiny
from tests.support.adapters import LAYERS, adapter_for, call, denoiser_and_inputs, net, pixels, serving, with_peft

FANCY = {"use_rslora": True, "rank_pattern": {"to_q": 2}, "alpha_pattern": {"to_k": 9, "blocks.1.attn.to_v": 1}}


@pytest.mark.parametrize("options", [FANCY, {"use_dora": True}, {"lora_bias": True}], ids=["patterns", "dora", "bias"])
def test_peft_folders_both_ways(tmp_path, options):
    model, inputs = denoiser_and_inputs("flux")
    reference = with_peft(model, "proj_out|.*to_[qkv]", **options)  # "proj_out" also ends other layers' names
    reference.save_pretrained(tmp_path / "theirs")
    adapter = lora.Adapter.load(tmp_path / "theirs")
    adapter.save(tmp_path / "ours")
    same = [
        lora.Adapter.from_peft(reference),
        lora.Adapter.load(tmp_path / "ours"),
        lora.Adapter.load(tmp_path / "theirs" / "adapter_model.safetensors"),
        lora.Adapter.from_state_dict(
            peft.get_peft_model_state_dict(reference), reference.peft_config["default"].to_dict()
        ),
        lora.Adapter.from_state_dict(reference.state_dict(), reference.peft_config["default"]),
    ]
    assert {one.digest for one in same} == {adapter.digest}
    reloaded = peft.PeftModel.from_pretrained(denoiser_and_inputs("flux")[0], tmp_path / "ours", torch_device="cpu")
    assert lora.Adapter.from_peft(reloaded).digest == adapter.digest
    serving(model, adapter)
    assert torch.equal(call(model, **inputs), call(reference, **inputs))


def test_the_digest_follows_names_values_and_scales():
    tensors = {"a.lora_A.weight": torch.ones(1, 2), "a.lora_B.weight": torch.ones(2, 1)}
    variants = [
        (tensors, None),
        (tensors, {"lora_alpha": 2}),
        (tensors | {"a.lora_B.weight": torch.tensor([[1.0], [1.0000001]])}, None),
        ({key.replace("a.", "b.", 1): value for key, value in tensors.items()}, None),
        ({f"transformer_2.{key}": value for key, value in tensors.items()}, None),
    ]
    digests = [lora.Adapter.from_state_dict(*variant).digest for variant in variants]
    assert len(set(digests)) == len(variants)
    assert lora.Adapter.from_state_dict(dict(reversed(tensors.items()))).digest == digests[0]


@pytest.mark.parametrize("name", ["flux", "sd3", "qwen", "wan", "sd"])
def test_diffusers_files_both_ways(tmp_path, name):
    model, inputs = denoiser_and_inputs(name)
    reference, component = with_peft(model, **FANCY), "unet" if name == "sd" else "transformer"
    expected, inner = call(reference, **inputs), reference.base_model.model
    type(tiny.make(name)).save_lora_weights(
        tmp_path / "pipeline",
        **{
            f"{component}_lora_layers": peft.get_peft_model_state_dict(inner),
            f"{component}_lora_adapter_metadata": reference.peft_config["default"].to_dict(),
        },
    )
    inner.save_lora_adapter(tmp_path / "model")
    for folder in ("pipeline", "model"):
        pipeline = tiny.make(name)
        serving(pipeline, adapter := lora.Adapter.load(tmp_path / folder))
        assert torch.equal(call(getattr(pipeline, component), **inputs), expected)
        assert adapter.digest == lora.Adapter.from_peft(reference).digest
    adapter.save_diffusers(tmp_path / "ours", component=component)
    pipeline = tiny.make(name)
    pipeline.load_lora_weights(tmp_path / "ours", weight_name="pytorch_lora_weights.safetensors")
    torch.testing.assert_close(call(getattr(pipeline, component), **inputs), expected)


def test_several_components_save_and_load(tmp_path):
    trainer, tokens = tiny.make("sd"), torch.tensor([[0, 5, 6, 1]])
    vars(trainer).update(unet=with_peft(trainer.unet), text_encoder=with_peft(trainer.text_encoder, ["q_proj"], r=2))
    adapter = lora.Adapter.from_peft(trainer)
    adapter.save(tmp_path / "peft")
    adapter.save_diffusers(tmp_path / "one.safetensors")
    assert (
        lora.Adapter.load(tmp_path / "peft").digest
        == lora.Adapter.load(tmp_path / "one.safetensors").digest
        == adapter.digest
    )
    pipeline = tiny.make("sd")
    pipeline.load_lora_weights(tmp_path, weight_name="one.safetensors")
    torch.testing.assert_close(call(pipeline.text_encoder, tokens), call(trainer.text_encoder, tokens))


def test_a_hub_id_loads_from_the_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--someone--adapter", "0" * 40
    (adapter := adapter_for(net())).save(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert lora.Adapter.load("someone/adapter").digest == adapter.digest
    with pytest.raises(lora.AdapterError, match="someone/else is neither"):
        lora.Adapter.load("someone/else")


def test_two_adapters_in_one_state_dict_ask_which():
    model = with_peft(net(), LAYERS)
    model.add_adapter("old", peft.LoraConfig(r=2, target_modules=["first"]))
    with pytest.raises(lora.AdapterError, match=r"\['default', 'old'\].*adapter_name"):
        lora.Adapter.from_state_dict(model.state_dict(), {})
    chosen = lora.Adapter.from_state_dict(model.state_dict(), model.peft_config["old"], adapter_name="old")
    assert chosen.digest == lora.Adapter.from_peft(model, "old").digest
    with pytest.raises(lora.AdapterError, match=r"'ema'.*\['default', 'old'\]"):
        lora.Adapter.from_peft(model, "ema")


def test_a_missing_config_is_reported():
    with pytest.warns(UserWarning, match="adapter_config.json"):
        adapter = lora.Adapter.from_state_dict(peft.get_peft_model_state_dict(with_peft(net(), LAYERS)))
    assert set(adapter.scales.values()) == {1.0}


@pytest.fixture
def folder(tmp_path):
    with_peft(net(), LAYERS).save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_unknown_config_keys_load(folder):
    digest = lora.Adapter.load(folder).digest
    edit_config(folder, from_the_future=[1], other_config=None, lora_dropout=0.1, init_lora_weights="gaussian")
    assert lora.Adapter.load(folder).digest == digest


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
        ({"init_lora_weights": "loftq"}, "LoftQ"),
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"modules_to_save": ["head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"bias": "all"}, "bias='all'"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"r": 8}, "has rank 4, but the config gives it rank 8"),
        ({"lora_alpha": "16"}, "must hold numbers"),
        ({"lora_alpha": float("nan")}, "non-finite scale"),
        ({"alpha_pattern": {"(": 1}}, "bad regex"),
    ],
)
def test_configs_that_we_cannot_honour(folder, fields, message):
    edit_config(folder, **fields)
    with pytest.raises(lora.AdapterError, match=message):
        lora.Adapter.load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"init_lora_weights": "pissa"}, "PiSSA"), ({"modules_to_save": ["conv"]}, "modules_to_save")],
)
def test_live_models_that_we_cannot_honour(options, message):
    with pytest.raises(lora.AdapterError, match=message):
        adapter_for(net(), ["first"], **options)


PREFIX = "base_model.model.first"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{PREFIX}.lora_B.weight": None}, "first.lora_B.weight is missing"),
        ({f"{PREFIX}.lora_B.weight": torch.ones(16, 3)}, "do not share a rank"),
        ({f"{PREFIX}.lora_B.weight": torch.ones(16, 4, dtype=torch.int8)}, "floating point"),
        ({f"{PREFIX}.dora_scale": torch.ones(1)}, "dora_scale"),
        ({f"{PREFIX}.lora_mid.weight": torch.ones(1)}, "lora_mid"),
        ({f"{PREFIX}.hada_w1_a": torch.ones(1)}, "LyCORIS"),
        ({f"{PREFIX}.lora_embedding_A": torch.ones(1)}, "lora_embedding"),
        ({"base_model.model.head.weight": torch.ones(1)}, "head.weight"),
        ({"base_model.model.other.alpha": torch.ones(())}, "other has an alpha"),
    ],
)
def test_no_tensor_is_dropped(folder, change, message):
    tensors = load_file(folder / "adapter_model.safetensors") | change
    with pytest.raises(lora.AdapterError, match=message):
        lora.Adapter.from_state_dict({key: value for key, value in tensors.items() if value is not None}, {"r": 4})


@pytest.mark.parametrize("tensors", [{}, net().state_dict()])
def test_no_lora_keys_at_all(tensors):
    with pytest.raises(lora.AdapterError, match="no LoRA tensors"):
        lora.Adapter.from_state_dict(tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [float("nan"), -float("nan"), float("inf"), -float("inf")])
def test_non_finite_values_are_named_and_the_largest_finite_ones_pass(dtype, value):
    largest = torch.finfo(dtype).max
    tensors = {
        "a.lora_A.weight": torch.tensor([[largest, -largest]], dtype=dtype),
        "a.lora_B.weight": torch.ones(9 << 20, 1, dtype=dtype),
    }
    assert lora.Adapter.from_state_dict(tensors).ranks == {"a": 1}
    tensors["a.lora_B.weight"][-1] = value
    with pytest.raises(lora.AdapterError, match=r"non-finite.*\n  a.lora_B.weight$"):
        lora.Adapter.from_state_dict(tensors)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file(folder, keep):
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(lora.AdapterError, match="truncated"):
        lora.Adapter.load(folder)


def test_limits_on_size_rank_and_count(tmp_path):
    path = tmp_path / "adapter.safetensors"
    with path.open("wb") as file:
        file.truncate(layout.MAX_BYTES + 1)
    with pytest.raises(lora.AdapterError, match="size limit"):
        lora.Adapter.load(path)
    save_file({"a.lora_A.weight": torch.ones(4097, 1), "a.lora_B.weight": torch.ones(1, 4097)}, path)
    with pytest.raises(lora.AdapterError, match="rank limit"):
        lora.Adapter.load(path)
    empty = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps(dict.fromkeys(map(str, range(layout.MAX_TENSORS + 1)), empty)).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(lora.AdapterError, match="200,001 tensors"):
        lora.Adapter.load(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["adapter_model.bin", "adapter_model.safetensors"])
def test_a_pickle_is_never_loaded(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(lora.AdapterError, match=r"pickle|not a safetensors"):
            lora.Adapter.load(source)
    assert not (tmp_path / "sprung").exists()


def test_several_files_ask_which(tmp_path):
    adapter, model = adapter_for(net()), net()
    for name in ("one", "two"):
        adapter.save_diffusers(tmp_path / f"{name}.safetensors", component="unet")
    with pytest.raises(lora.AdapterError, match="weight_name="):
        lora.Adapter.load(tmp_path)
    serving(model, lora.Adapter.load(tmp_path, weight_name="two.safetensors"))
    assert torch.equal(call(model, pixels()), call(with_peft(net(), LAYERS), pixels()))
    with pytest.raises(lora.AdapterError, match="no file or folder"):
        lora.Adapter.load(tmp_path / "three.safetensors")


def test_strided_tensors_give_the_same_bytes(monkeypatch):
    monkeypatch.setattr(
        "lora.buffer.flat.allocate", lambda nbytes: torch.full((nbytes,), 7, dtype=torch.uint8)
    )  # used pages
    tensors = {"a.lora_A.weight": torch.randn(5, 3).T, "a.lora_B.weight": torch.randn(7, 6)[:, 3:]}
    strided, dense = (
        lora.Adapter.from_state_dict(one, {"lora_alpha": 3, "r": 3})
        for one in (tensors, {key: tensor.contiguous() for key, tensor in tensors.items()})
    )
    assert strided.digest == dense.digest


@pytest.mark.parametrize("hub", [False, True])
def test_adapter_name_picks_pefts_subfolder(tmp_path, monkeypatch, hub):
    repository, commit = tmp_path / "models--someone--adapter", "0" * 40
    trainer = with_peft(net(), LAYERS)
    trainer.add_adapter("old", peft.LoraConfig(r=2, lora_alpha=3, target_modules=["first"], init_lora_weights=False))
    trainer.save_pretrained(folder := repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = "someone/adapter" if hub else folder
    for name in ("default", "old"):
        assert lora.Adapter.load(source, adapter_name=name).digest == lora.Adapter.from_peft(trainer, name).digest
    assert lora.Adapter.load(folder / "old", adapter_name="old").ranks == {"first": 2}
    file = "adapter_model.safetensors"
    assert lora.Adapter.load(folder / file, adapter_name="old").ranks == {"first": 2}
    assert lora.Adapter.load(source, weight_name=file, adapter_name="old").ranks == {"first": 2}
    assert lora.Adapter.load(folder / file, adapter_name="ema").digest == lora.Adapter.from_peft(trainer).digest
    (folder / "copy.safetensors").write_bytes((folder / file).read_bytes())
    with pytest.raises(lora.AdapterError, match="no file old/copy"):
        lora.Adapter.load(source, weight_name="copy.safetensors", adapter_name="old")
    (folder / "copy.safetensors").unlink()
    with pytest.raises(lora.AdapterError, match="no adapter named 'ema'"):
        lora.Adapter.load(source, adapter_name="ema")
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(lora.AdapterError, match="no adapter named 'default'"):
        lora.Adapter.load(source, adapter_name="default")


def test_adapter_name_picks_each_components_subfolder(tmp_path):
    trainers = {"unet": with_peft(net(), LAYERS), "text_encoder": with_peft(net(), LAYERS)}
    for component, trainer in trainers.items():
        trainer.add_adapter("old", peft.LoraConfig(r=2, target_modules=["first"], init_lora_weights=False))
        trainer.save_pretrained(tmp_path / component)
    for name in ("default", "old"):
        assert lora.Adapter.load(tmp_path, adapter_name=name).digest == lora.Adapter.from_peft(trainers, name).digest


@pytest.mark.parametrize(
    ("wanted", "others", "weight_name"),
    [
        ("style.safetensors", ["optimizer.safetensors", "checkpoint-5/pytorch_lora_weights.safetensors"], None),
        ("style.safetensors", ["older/style.safetensors"], None),
        ("my_pytorch_lora_weights.safetensors", ["embeddings.safetensors"], None),
        ("a/b/c/style.safetensors", ["style.safetensors"], "a/b/c/style.safetensors"),
    ],
)
def test_the_file_that_diffusers_would_pick(tmp_path, wanted, others, weight_name):
    for name in others:
        adapter_for(net(), ["first"]).save_diffusers(tmp_path / name, component="unet")
    (adapter := adapter_for(net())).save_diffusers(tmp_path / wanted, component="unet")
    assert lora.Adapter.load(tmp_path, weight_name=weight_name).digest == adapter.digest


def test_a_stray_tensor_of_zeros_is_passed_over():
    tensors = {"a.lora_A.weight": torch.ones(1, 2), "a.lora_B.weight": torch.ones(2, 1), "marker": torch.zeros(3)}
    assert lora.Adapter.from_state_dict(tensors).ranks == {"a": 1}
