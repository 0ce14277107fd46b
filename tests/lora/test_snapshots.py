"""`from_peft` remembers layouts and copies in chunks. Neither may show in what it gives."""

import peft
import pytest
import torch
from torch import nn

import lora
from lora.buffer import flat
from lora.peft import snapshot
from tests.support.adapters import net, with_peft
from tests.support.devices import room_for


def trainer(width, rank=3, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, 5), nn.Linear(5, width), nn.Linear(width, 7)).to(dtype)
    config = peft.LoraConfig(r=rank, lora_alpha=7, target_modules=["0", "1", "2"], init_lora_weights=False)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def first(model):
    return model.base_model.model[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("width", [11, 1_000_003])
def test_chunks_hold_what_torch_would_have_joined(monkeypatch, width, dtype):
    monkeypatch.setattr(flat, "allocate", lambda nbytes: torch.full((nbytes,), 7, dtype=torch.uint8))  # used pages
    model = trainer(width, dtype=dtype)
    first(model).float()
    layers = snapshot.snapshot(model, "default", None, None)
    layout, buffer, _ = flat.gather_checked(layers)
    by_name = {layer.name: parts for layer, parts in layers}
    joined = torch.zeros(layout.nbytes, dtype=torch.uint8)
    for number, part, start, nbytes in layout.extents:
        joined[start : start + nbytes] = by_name[layout.layers[number].name][part.role].flatten().view(torch.uint8)
    assert buffer.equal(joined)
    assert flat.gather(layers)[1].equal(joined)


@pytest.mark.parametrize("values", [lambda: torch.ones(5, 3), lambda: torch.ones(3, 5).T], ids=["dense", "strided"])
def test_fsdp_can_still_free_what_was_read_and_what_it_has_freed_is_refused(values):
    model = trainer(11)
    weight = first(model).lora_B["default"].weight
    weight.data = values()
    lora.Adapter.from_peft(model)
    weight.untyped_storage().resize_(0)
    with pytest.raises(lora.AdapterError, match="have been freed"):
        lora.Adapter.from_peft(model)


def test_a_full_device_and_a_model_on_two_devices_give_the_same_snapshot(sim):
    model = trainer(11)
    digest = lora.Adapter.from_peft(model).digest
    first(model).to(sim)
    assert lora.Adapter.from_peft(model).digest == digest
    layers = snapshot.snapshot(model.to(sim), "default", None, None)
    with room_for(0):
        assert flat.gather_checked(layers)[2] == digest


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("place", range(4))
def test_a_large_value_passes_and_an_infinite_one_does_not(dtype, place):
    model = trainer(11, dtype=dtype)
    weight = first(model).lora_A["default"].weight.data
    weight[0, place] = torch.finfo(dtype).max
    lora.Adapter.from_peft(model)
    weight[0, place] = -torch.inf
    with pytest.raises(lora.AdapterError, match="NaN or Inf"):
        lora.Adapter.from_peft(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.set_scale("default", 2),
        lambda layer: layer.bfloat16(),
        lambda layer: layer.update_layer("default", 5, 7, config=peft.LoraConfig(init_lora_weights=False)),
        lambda layer: setattr(layer.lora_B["default"].weight, "data", torch.ones(3, 5).T),
        lambda layer: layer.delete_adapter("default"),
    ],
    ids=["scale", "dtype", "rank", "data", "deleted"],
)
def test_a_change_since_the_last_snapshot_is_seen(change):
    seen, fresh = trainer(11), trainer(11)
    before = lora.Adapter.from_peft(seen)
    for model in (seen, fresh):
        torch.manual_seed(1)
        change(first(model))
    after = lora.Adapter.from_peft(seen)
    snapshot._described.cache_clear(), flat._arranged.cache_clear()
    assert before.digest != after.digest == lora.Adapter.from_peft(fresh).digest


def test_an_adapter_that_is_off_is_taken_only_by_name():
    trainer = with_peft(net(), ["first"])
    digest = lora.Adapter.from_peft(trainer).digest
    with trainer.disable_adapter():
        with pytest.raises(lora.AdapterError, match=r"does not compute with its adapter 'default'.* disabled"):
            lora.Adapter.from_peft(trainer)
        assert lora.Adapter.from_peft(trainer, "default").digest == digest
    trainer.add_adapter("trained", trainer.peft_config["default"])
    trainer.set_adapter("trained")
    with pytest.raises(lora.AdapterError, match=r"it has \['trained'\] on"):
        lora.Adapter.from_peft(trainer)
    assert lora.Adapter.from_peft(trainer, "default").digest == digest
