"""What `pack_weights` takes from each kind of source, and what it refuses. Shards are in tests/distributed."""

import copy
import types

import accelerate
import peft
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import lora
import rollout
import weightsync
from tests.support import devices, engines, tiny
from tests.support.adapters import net, with_peft
from weightsync import UpdateError
from weightsync.base import base_tensors
from weightsync.weights import buckets
from weightsync.weights.manifest import DTYPES, WeightsManifest
from weightsync.weights.packing import source_of
from weightsync.weights.update import Reader

BUCKET = 256
ONES = torch.ones(2)


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", BUCKET)


def sent(source, component=None):
    update = weightsync.pack_weights(source, version=0, component=component)
    manifest = WeightsManifest.decode(update.manifest)
    found = {entry.full_name: Reader(manifest, update.buckets).tensor(entry) for entry in manifest.entries}
    assert len(found) == len(manifest.entries)
    return found


def assert_same(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


def under(prefix, model):
    return {f"{prefix}.{name}": tensor for name, tensor in model.state_dict().items()}


def checkpointed(model):
    model.first = checkpoint_wrapper(model.first)
    return model


WRAPPERS = {
    "none": lambda model: model,
    "compile": torch.compile,
    "checkpoint": checkpointed,
    "peft": lambda model: with_peft(model, ["first", "conv"], use_dora=True).requires_grad_(True),
    "all": lambda model: torch.compile(with_peft(checkpointed(model), ["second"]).requires_grad_(True)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_leave_no_trace_in_a_models_names_or_its_mappings(wrapper):
    model, expected = WRAPPERS[wrapper](net()), net().state_dict()
    assert_same(sent(model), expected)
    for mapping in (model.state_dict(), dict(model.named_parameters())):
        assert_same(sent({name: one for name, one in mapping.items() if "lora_" not in name}), expected)


def test_weights_that_accelerate_has_offloaded_are_found():
    model = accelerate.cpu_offload(net(), "cpu")
    assert model.first.weight.is_meta
    assert_same(sent(model), net().state_dict())


def test_what_requires_grad_and_the_stored_buffers_are_taken_under_each_of_their_names():
    model = net().requires_grad_(False)
    model.conv = nn.BatchNorm2d(3)
    model.again = model.conv
    model.lost = nn.Linear(2, 2, device="meta").requires_grad_(False)
    model.conv(torch.rand(4, 3, 2, 2))
    model.register_buffer("worked_out", ONES, persistent=False)
    assert_same(sent(model), under("conv", model.conv) | under("again", model.conv))


def test_the_buffers_of_a_frozen_component_a_quantised_layer_and_an_adapter_stay():
    denoiser, frozen = scaled().requires_grad_(False), nn.BatchNorm1d(2).requires_grad_(False)
    denoiser = peft.get_peft_model(denoiser, peft.VeraConfig(target_modules=["second"]))
    denoiser.requires_grad_(False).conv.requires_grad_(True)
    assert_same(sent({"dit": denoiser, "vae": frozen}), under("dit.conv", denoiser.conv))


@pytest.mark.parametrize("holder", [dict, types.SimpleNamespace, lambda **parts: types.MappingProxyType(parts)])
def test_components_are_named_or_picked(holder):
    denoiser, encoder = net(), net(4)
    source = holder(transformer=denoiser, text_encoder=encoder, vae=net().requires_grad_(False), tokenizer=None)
    assert_same(sent(source), under("transformer", denoiser) | under("text_encoder", encoder))
    assert_same(sent(source, "text_encoder"), under("text_encoder", encoder))
    with pytest.raises(UpdateError, match="no component 'unet', only transformer, text_encoder, vae"):
        sent(source, "unet")


def test_a_component_is_put_before_a_lone_modules_names_and_wrappers_around_its_name_are_dropped():
    assert_same(sent(net(), "text_encoder"), under("text_encoder", net()))
    keys = ["vae.a", "module.vae.b", "vae.base_model.model.c"]
    assert list(sent(dict.fromkeys(keys, ONES), "vae")) == [f"vae.vae.{name}" for name in "abc"]
    assert list(sent({"transformer.module._orig_mod.a": ONES})) == ["transformer.a"]


def odd_tensors(device):
    values = torch.randn(9, 70, 3, generator=torch.Generator().manual_seed(0)).to(device)
    return {
        "many buckets": values,
        "scalar": values[1, 2, 1],
        "empty": values[:, :0],
        "one of a stride": values[:1, 0, 0],
        "short rows": values.transpose(0, 1),
        "long rows": values.transpose(0, 2),
        "expanded": values[0, 0].expand(100, 3),
        "in a graph": values.clone().requires_grad_() * 2,
    }


def test_tensors_of_any_form_and_dtype_come_a_bucket_at_a_time():
    tensors = odd_tensors("cpu") | {name: torch.arange(99).to(dtype) for name, dtype in DTYPES.items()}
    assert_same(sent(tensors), tensors)
    for tensor in source_of(tensors, None).tensors:
        assert all(piece.nbytes <= BUCKET for piece in tensor.pieces)


def test_a_device_needs_no_more_than_a_bucket(sim, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1024)
    tensors = odd_tensors(sim)
    assert devices.peak(lambda: sent(tensors)) <= 1024
    assert_same(sent(tensors), odd_tensors("cpu"))
    assert_same(sent(net().to(sim)), net().state_dict())


def scaled():
    model = net()
    model.first.register_buffer("weight_scale", ONES)
    return model


def merged():
    model = with_peft(net(), ["first"]).requires_grad_(True)
    model.merge_adapter()
    return model


def tuned(config):
    return peft.get_peft_model(net(), config)


class Forgetful(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination["weight"] = self.weight


REFUSED = {
    "no parameter requires grad, LoRA's aside": lambda: with_peft(net(), ["first"]),
    "no parameter requires grad": lambda: {"transformer": net().requires_grad_(False)},
    "the mapping is empty": dict,
    "module.a: it and a both mean a": lambda: {"a": ONES, "module.a": 2 * ONES},
    "_orig_mod.a: it and a both mean a": lambda: {"a": ONES, "_orig_mod.a": ONES.half()},
    "module: it has no name": lambda: {"module": ONES},
    "a: it has no values": lambda: {"a": ONES.to("meta")},
    "first.weight: it has no values": lambda: net().to("meta"),
    "bias: it has no values": lambda: nn.LazyLinear(2),
    "a: it is sparse": lambda: {"a": ONES.to_sparse()},
    "a: it is quantised": lambda: {"a": torch.quantize_per_tensor(ONES, 1, 0, torch.qint8)},
    "first.weight: it is quantised": scaled,
    "a: it is complex64, which is none of": lambda: {"a": ONES.cfloat()},
    "first.weight: an adapter is merged into it": merged,
    "first.ia3_l.default: it is a PEFT adapter's": lambda: tuned(
        peft.IA3Config(target_modules=["first"], feedforward_modules=[])
    ),
    "first.lokr_w1.default: it is a PEFT adapter's": lambda: tuned(peft.LoKrConfig(target_modules=["first"])),
    "scale: it is trained, but is in no component": lambda: types.SimpleNamespace(dit=net(), scale=nn.Parameter(ONES)),
    "bias: it is trained, but its layer saves it in another form": lambda: Forgetful(2, 2),
}


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_sent_is_refused_before_anything_is_read(message):
    with pytest.raises(UpdateError, match=message):
        source_of(REFUSED[message](), None)


@pytest.mark.parametrize(
    ("source", "component", "message"),
    [
        ({"a": ONES, "b": [1.0]}, None, "b: list"),
        ({"a": ONES, "b": nn.ReLU()}, None, "b: ReLU"),
        ({"a": ONES, 7: ONES}, None, "keys must be strings, and these are not:\n  7"),
        ({"a": ONES}, ["transformer"], "component must be a name"),
        ([ONES], None, "a mapping of names to tensors, got list"),
    ],
)
def test_arguments_of_other_types_are_refused(source, component, message):
    with pytest.raises(TypeError, match=message):
        source_of(source, component)


def test_weights_that_group_offloading_keeps_on_disk_are_refused(tmp_path):
    model, cpu = net(), torch.device("cpu")
    apply_group_offloading(model, cpu, offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    with pytest.raises(UpdateError, match="on disk"):
        source_of(model, None)


def test_what_is_trained_beside_the_diffusers_model_is_not_dropped():
    denoiser = tiny.make("sd35").transformer.requires_grad_(False)
    denoiser.proj_out.requires_grad_(True)
    policy = nn.ModuleDict({"value_head": nn.Linear(2, 1), "denoiser": denoiser})
    with pytest.raises(UpdateError, match=r"value_head\.bias: it is trained, but is outside the SD3Transformer2DModel"):
        source_of(policy, None)
    policy.value_head.requires_grad_(False)
    assert_same(
        sent(policy), under("proj_out", denoiser.proj_out) | {"pos_embed.pos_embed": denoiser.pos_embed.pos_embed}
    )


def with_two_heads():
    """The copies of `conv` are the original plus 1 and plus 2."""
    model = with_peft(net(), ["first"], modules_to_save=["conv"])
    model.add_adapter("other", peft.LoraConfig(target_modules=["first"], modules_to_save=["conv"]))
    for change, head in enumerate(model.conv.modules_to_save.values(), 1):
        head.load_state_dict({name: one + change for name, one in net().conv.state_dict().items()})
    return model


def head(change):
    return {name: one + change for name, one in under("conv", net().conv).items()}


def test_the_copy_that_a_forward_pass_uses_has_the_originals_name():
    def held():
        return [(tensor.name, tensor.stored) for tensor in base_tensors({"dit": model}) if "conv" in tensor.name]

    model = with_two_heads()
    for adapter, change in (("default", 1), ("other", 2)):
        model.set_adapter(adapter)
        assert_same(sent(model), head(change))
        assert_same({name.removeprefix("dit."): tensor for name, tensor in held()}, head(change))
        assert len(held()) == 2
    assert_same(sent(model.requires_grad_(False)), head(2))
    with model.disable_adapter():
        assert_same({name.removeprefix("dit."): tensor for name, tensor in held()}, head(0))


def test_a_state_dicts_one_copy_displaces_the_original():
    state = {name: one for name, one in with_two_heads().state_dict().items() if "conv" in name}
    assert_same(sent({name: one for name, one in state.items() if "other" not in name}), head(1))
    with pytest.raises(UpdateError, match=r"both mean conv\.weight"):
        sent(state)


def test_from_peft_takes_an_adapter_only_once_its_own_copies_are_packed():
    model, advice = with_two_heads(), r"(?s)modules_to_save.*conv.*pack_weights or publish_weights first"
    with pytest.raises(lora.AdapterError, match=advice):
        lora.Adapter.from_peft(model)
    sent(model)
    assert list(lora.Adapter.from_peft(model).ranks) == ["first"]
    for unpacked in ((model, "other"), (copy.deepcopy(model),)):
        with pytest.raises(lora.AdapterError, match=advice):
            lora.Adapter.from_peft(*unpacked)


def test_a_head_and_norms_beside_a_lora_replay_exactly(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1 << 16)
    pipeline = tiny.make("sd35")
    for module in (pipeline.vae, pipeline.text_encoder, pipeline.text_encoder_2, pipeline.text_encoder_3):
        module.requires_grad_(False)
    pipeline.transformer = model = with_peft(pipeline.transformer, modules_to_save=["proj_out", "norm_q"])
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1
    with engines.engine("sd35") as engine:
        engine.update_weights(weightsync.pack_weights(pipeline, version=0))
        engine.update_lora(weightsync.pack(lora.Adapter.from_peft(pipeline), version=0))
        batch = engine.generate(engines.request("sd35", steps=2))
    assert rollout.replay(model, batch).equal(batch.log_probs)
    batch.log_probs.add_(1)  # so that diagnosis goes on to compare the base weights
    assert not [cause for cause in rollout.diagnose(model, batch).causes if "base weights" in cause]
