"""Several adapters at once, bit for bit as PEFT adds them."""

import copy

import peft
import pytest
import torch
from diffusers.utils.peft_utils import set_weights_and_activate_adapters

import lora
from tests.lora.test_experts import STACKED, TOKENS, stacked
from tests.support.adapters import ATTENTION, LAYERS, call, denoiser_and_inputs, net, pixels, randomise

F32, BF16 = torch.float32, torch.bfloat16


def trainer_with(model, **adapters):
    """Each adapter is a dtype and the fields of its config."""
    trainer = copy.deepcopy(model)
    for name, (_, fields) in adapters.items():
        peft.inject_adapter_in_model(peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **fields}), trainer, name)
    for path, weight in randomise(trainer).named_parameters():
        for name, (dtype, _) in adapters.items():
            if f".{name}." in path:
                weight.data = weight.data.to(dtype)
    return trainer.eval()


def managing(model, trainer, names, **options):
    manager = lora.Manager(model, **options)
    for name in names:
        manager.add(name, lora.Adapter.from_peft(trainer, name))
    return manager


def turn_on(trainer, stack):
    set_weights_and_activate_adapters(trainer, list(stack), list(stack.values()))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(
    "dtypes", [(F32, F32, F32), (BF16, F32, F32), (BF16, BF16, BF16), (BF16, BF16, F32), (F32, BF16, F32)]
)
def test_every_order_and_scale(dtypes, dora, autocast):
    model, x = net().to(dtypes[0]), pixels(dtype=dtypes[0])
    trainer = trainer_with(
        model,
        turbo=(dtypes[1], {"target_modules": LAYERS}),
        policy=(dtypes[2], {"target_modules": ["conv", "first"], "r": 2, "use_dora": dora}),
        style=(dtypes[1], {"target_modules": ["first", "second"]}),
    )
    manager = managing(model, trainer, ["turbo", "policy", "style"])
    stacks = [{"turbo": 1, "policy": 0.3}, {"policy": 0.3, "turbo": 1}, {"style": -1, "turbo": 0.7, "policy": 1}]
    for stack in [*stacks, {"turbo": 0.5}]:
        turn_on(trainer, stack)
        manager.activate(stack)
        with torch.autocast("cpu", BF16, enabled=autocast):
            assert torch.equal(call(model, x), call(trainer, x)), stack
        assert manager.active == list(stack)[-1]


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
@pytest.mark.parametrize("kind", ["qwen", "transposed"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_stacked_experts(dtype, kind):
    model, x = stacked(kind).to(dtype).eval(), TOKENS
    experts = F32, {"target_modules": ["q_proj"], "target_parameters": STACKED}
    trainer = trainer_with(model, turbo=experts, policy=experts)
    managing(model, trainer, ["turbo", "policy"]).activate({"turbo": 0.5, "policy": 1})
    turn_on(trainer, {"turbo": 0.5, "policy": 1})
    assert torch.equal(call(model, x), call(trainer, x))


def test_fused_layers_keep_a_sum_for_each_member():
    model, inputs = denoiser_and_inputs("sd3")
    trainer = trainer_with(
        model, turbo=(F32, {"target_modules": ATTENTION}), policy=(F32, {"target_modules": ["to_k"]})
    )
    manager = managing(model, trainer, ["turbo", "policy"])
    turn_on(trainer, {"turbo": 0.5, "policy": 2})
    manager.activate({"turbo": 0.5, "policy": 2})
    model.fuse_qkv_projections()
    torch.testing.assert_close(call(model, **inputs), call(trainer, **inputs))


@pytest.mark.parametrize("loaded", ["before", "after"])
@pytest.mark.parametrize("dtypes", [(F32, F32, F32), (BF16, BF16, F32), (BF16, F32, F32), (BF16, F32, BF16)])
def test_on_top_of_pefts_own_layers(dtypes, loaded):
    base, x = net().to(dtypes[0]), pixels(dtype=dtypes[0])
    turbo = {"target_modules": ["conv", "first"]}
    trainer = trainer_with(base, turbo=(dtypes[1], turbo), policy=(dtypes[2], {"target_modules": LAYERS}))
    model = trainer_with(base, turbo=(dtypes[1], turbo))
    model.load_state_dict(trainer.state_dict(), strict=False)
    if loaded == "after":
        wrapped, model = model, copy.deepcopy(base)
    manager = managing(model, trainer, ["policy"])
    manager.activate("policy", 0.5)
    if loaded == "after":
        model.conv, model.first = wrapped.conv, wrapped.first
    turn_on(model, {"turbo": 0.7})
    turn_on(trainer, {"turbo": 0.7, "policy": 0.5})
    assert torch.equal(call(model, x), call(trainer, x))
    manager.deactivate()
    turn_on(trainer, {"turbo": 0.7})
    assert torch.equal(call(model, x), call(trainer, x))


def test_the_life_of_a_stack():
    model, x, layers = net(), pixels(), (F32, {"target_modules": LAYERS})
    trainer = trainer_with(model, turbo=layers, policy=layers)
    manager = managing(model, trainer, ["turbo", "policy"], max_cached_adapters=2)

    def computes(stack):
        turn_on(trainer, stack)
        return torch.equal(call(model, x), call(trainer, x))

    manager.activate({"turbo": 1, "policy": 0.5}, 0.5)
    with pytest.raises(lora.AdapterError, match="pinned or active"):
        manager.add("third", lora.Adapter.from_peft(trainer, "turbo"))
    for bad, message in [({"policy": 1, "trubo": 1}, "'trubo'"), ({"turbo": "1"}, "finite, not '1', for 'turbo'")]:
        with pytest.raises(lora.AdapterError, match=message):
            manager.activate(bad)
    assert computes({"turbo": 0.5, "policy": 0.25})
    manager.release()
    manager.activate({"turbo": 1, "policy": 0})
    assert computes({"turbo": 1})
    manager.activate({"turbo": 1, "policy": 1})
    manager.remove("turbo")
    assert computes({"policy": 1})
    manager.activate({})
    assert manager.active is None
    assert torch.equal(call(model, x), call(net(), x))
