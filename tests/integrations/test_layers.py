"""Which of the trainer's layers reach the engine."""

import re
import sys
import types

import peft
import pytest
from peft.tuners.lora import LoraLayer

from rollout.integrations.verl import block_keys
from rollout.integrations.verl.server import check_layers, missing_layers
from tests.support import tiny
from tests.support.adapters import randomise
from weightsync import UpdateError


@pytest.mark.parametrize(
    "selectors",
    [
        {"target_modules": "all-linear"},
        {"target_modules": "all-linear", "exclude_modules": r".*\.linear_1"},
        {"target_modules": ["to_q", "proj_out"]},
        {"target_modules": r".*(to_v|img_in)"},
    ],
)
def test_missing_layers_are_those_that_peft_adapted_and_the_push_lacks(selectors):
    trained = tiny.qwen_transformer()
    trained.add_adapter(peft.LoraConfig(**selectors))
    adapted = [name for name, module in trained.named_modules() if isinstance(module, LoraLayer)]
    outside = [name for name in adapted if not name.startswith("transformer_blocks.")]
    assert outside
    base = tiny.qwen_transformer()
    for config in (selectors, trained.peft_config["default"].to_dict()):  # PEFT writes "all-linear" out
        assert missing_layers(base, config, [f"transformer.{name}" for name in adapted]) == []
        assert missing_layers(base, config, [f"transformer.{name}" for name in {*adapted} - {*outside}]) == outside


@pytest.mark.parametrize("name", ["qwen", "sd35"])
def test_the_setting_that_a_refusal_names_trains_just_what_was_pushed(name):
    def adapted(targets):
        model = tiny.make(name).transformer
        model.add_adapter(peft.LoraConfig(target_modules=targets))
        return [path for path, module in model.named_modules() if isinstance(module, LoraLayer)]

    base = tiny.make(name).transformer
    pushed = [path for path in adapted("all-linear") if path.startswith("transformer_blocks.")]
    with pytest.raises(UpdateError, match="lacks") as refusal:
        check_layers(base, {"target_modules": "all-linear"}, pushed)
    targets = re.search(r"model\.target_modules=\[(.*)\]", str(refusal.value))[1].split(",")
    assert adapted(targets) == pushed
    check_layers(base, {"target_modules": targets}, pushed)


def test_a_blocks_state_dict_gives_that_blocks_part_of_the_adapter(monkeypatch):
    model = tiny.qwen_transformer()
    for name in ("default", "old"):
        model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_out.0"]), name)
    randomise(model)
    block = model.transformer_blocks[1].state_dict()
    assert not peft.get_peft_model_state_dict(model, state_dict=block), "PEFT does it again: block_keys.py can go"

    collector = types.SimpleNamespace(get_peft_model_state_dict=peft.get_peft_model_state_dict)
    monkeypatch.setitem(sys.modules, "verl_omni.utils.fsdp_utils", collector)
    block_keys.patch_collector()
    select = collector.get_peft_model_state_dict
    block_keys.patch_collector()
    assert collector.get_peft_model_state_dict is select
    for name in ("default", "old"):
        whole = peft.get_peft_model_state_dict(model, adapter_name=name)
        found = select(model, state_dict=block, adapter_name=name)
        assert {f"transformer_blocks.1.{key}" for key in found} == {key for key in whole if "blocks.1." in key}
        assert all(tensor.equal(whole[f"transformer_blocks.1.{key}"]) for key, tensor in found.items())
        assert select(model, adapter_name=name).keys() == whole.keys()
