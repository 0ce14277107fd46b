"""A layer that is called computes as under PEFT. One whose weight is only read takes effect or raises."""

import copy
import warnings

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.models.downsampling import FirDownsample2D
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import lora
from lora import kinds
from lora.hooks.folded_model import FoldedModel
from tests.support.adapters import call, serving, with_peft
from tests.support.foreign import merged, written


class Parent(nn.Module):
    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.way = way

    def forward(self, x):
        return self.way(self.layers, x)


def looped(layers, x):
    for layer in layers:
        x = functional.linear(x, layer.weight, layer.bias)
    return x


WAYS = {
    "loop": looped,
    "name": lambda layers, x: x @ getattr(layers[0], "WEIGHT".lower()).T,
    "data": lambda layers, x: x @ layers[0].weight.data.t(),
    "cast": lambda layers, x: x.double() @ layers[0].weight.detach().to(torch.float64),
    "joined": lambda layers, x: x @ torch.cat([layer.weight for layer in layers]).T,
    "slice": lambda layers, x: x * layers[1].weight[0],
}
CALLING = {
    "call and read": lambda layers, x: layers[0](x) @ layers[0].weight,
    "read and call": lambda layers, x: layers[0](x @ layers[0].weight),
    "forward": lambda layers, x: layers[1](layers[0].forward(x)),
    "forward and call": lambda layers, x: layers[0](layers[0].forward(x)),
    "dtype": lambda layers, x: layers[0](x.to(layers[0].weight.dtype)),
}
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(1))
NOT_CALLED = r"(?s)without calling them.*layers\.[01]"


def adapted(model, dense=False):
    """The manager, and a copy of the model with the same adapter in its weights. It is a LoRA, or a `dense` change."""
    tensors, changes = written(model, {f"layers.{at}": f"layers.{at}" for at in (0, 1)}, alpha=6)
    wanted = merged(model, changes)
    if dense:
        tensors = {name.replace("weight", "diff"): change for name, change in changes.items()}
    return serving(model, lora.Adapter.from_state_dict(tensors)), wanted


def compiling(model, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", **options)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("way", CALLING)
def test_a_layer_that_is_called_computes_as_under_peft(way, compiled):
    model = Parent(CALLING[way])
    trainer, base = with_peft(model, ["0", "1"]), call(model, X)
    serving(model, lora.Adapter.from_peft(trainer))
    run = compiling(model, fullgraph=True) if compiled else model
    for _ in range(2):
        assert torch.equal(call(run, X), call(trainer, X))
    assert not torch.allclose(call(trainer, X), base)


@pytest.mark.parametrize("way", WAYS)
def test_a_lora_on_a_weight_that_is_only_read_raises(way):
    model = Parent(WAYS[way])
    base = call(model, X)
    manager, _ = adapted(model)
    for _ in range(2):
        with pytest.raises(lora.AdapterError, match=NOT_CALLED):
            call(model, X)
    manager.deactivate()
    assert torch.equal(call(model, X), base)
    manager.detach()
    assert all(type(module._parameters) is dict and not module._forward_hooks for module in model.modules())


def test_it_raises_in_compiled_code_and_in_a_part_that_runs_alone():
    whole = nn.ModuleDict({"decoder": Parent(looped)})
    serving(whole, lora.Adapter.from_peft(with_peft(whole, ["0"])))
    with pytest.raises(lora.AdapterError, match=NOT_CALLED):
        call(whole.decoder, X)
    adapted(model := Parent(looped))
    with pytest.raises(lora.AdapterError, match=NOT_CALLED):
        call(compiling(model), X)


def folded(model):
    """The model as the `fold` shortcut runs it."""
    return FoldedModel(lambda _: True).of(model)


@pytest.mark.parametrize(("way", "compiled"), [*((way, False) for way in CALLING), ("read and call", True)])
def test_only_the_call_of_a_folded_layer_has_the_adapter(way, compiled):
    model = Parent(CALLING[way])
    trainer = with_peft(model, ["0", "1"])
    serving(model, lora.Adapter.from_peft(trainer))
    quick = folded(model)
    assert quick.layers[0] is not model.layers[0]
    torch.testing.assert_close(call(compiling(quick, fullgraph=True) if compiled else quick, X), call(trainer, X))


def test_a_folded_layer_that_is_only_read_raises():
    model = FirDownsample2D(4, use_conv=True)
    serving(model, lora.Adapter.from_peft(with_peft(model, ["Conv2d_0"])))
    with pytest.raises(lora.AdapterError, match=r"(?s)without calling them.*Conv2d_0"):
        call(folded(model), torch.ones(1, 4, 4, 4))


def test_a_read_in_one_part_and_a_call_in_another_are_one_pass():
    model = nn.Sequential(Parent(lambda layers, x: x @ layers[0].weight), Parent(lambda layers, x: layers[0](x)))
    model[1].layers = model[0].layers
    trainer = with_peft(model, r"0\.layers\.0")
    state = {key: value for key, value in peft.get_peft_model_state_dict(trainer).items() if "model.0." in key}
    serving(model, lora.Adapter.from_state_dict(state, trainer.peft_config["default"]))
    assert torch.equal(call(model, X), call(trainer, X))
    torch.testing.assert_close(call(folded(model), X), call(trainer, X))


def test_a_layer_that_training_left_at_zero_may_be_read():
    model = Parent(lambda layers, x: layers[1](x @ layers[0].weight))
    trainer = with_peft(model, ["0", "1"])
    trainer.layers[0].lora_B["default"].weight.data.zero_()
    serving(model, lora.Adapter.from_peft(trainer))
    assert torch.equal(call(model, X), call(trainer, X))


def test_the_dtype_of_a_layer_that_is_not_called_may_be_read():
    model = Parent(lambda layers, x: layers[1](x.to(layers[0].weight.dtype)))
    _, wanted = adapted(model)
    torch.testing.assert_close(call(model, X), call(wanted, X))


@pytest.mark.parametrize("way", [*WAYS, *CALLING])
def test_a_dense_change_is_there_however_the_weight_is_reached(way):
    model = Parent((WAYS | CALLING)[way])
    base = call(model, X)
    _, wanted = adapted(model, dense=True)
    assert not torch.allclose(call(wanted, X), base)
    torch.testing.assert_close(call(model, X), call(wanted, X))


@pytest.mark.parametrize("way", ["loop", "call and read"])
def test_a_dense_change_in_compiled_code(way):
    model = Parent((WAYS | CALLING)[way])
    compiled = compiling(model, fullgraph=True)
    call(compiled, X)
    _, wanted = adapted(model, dense=True)
    torch.testing.assert_close(call(compiled, X), call(wanted, X))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_forward_inside_an_eager_call_gets_the_adapter_once(fullgraph):
    torch.compiler.reset()
    model = Parent(lambda layers, x: layers[0](x))
    _, wanted = adapted(model)
    model.layers[0].forward = torch.compile(model.layers[0].forward, backend="eager", fullgraph=fullgraph)
    torch.testing.assert_close(call(model, X), call(wanted, X))


def test_a_branch_that_is_taken_only_later():
    model = Parent(lambda layers, x: layers[0](x) if len(x) > 1 else looped(layers, x))
    _, wanted = adapted(model)
    for _ in range(2):
        torch.testing.assert_close(call(model, X), call(wanted, X))
        with pytest.raises(lora.AdapterError, match=NOT_CALLED):
            call(model, X[:1])


def test_a_forward_that_is_replaced_later_does_not_drop_the_adapter_in_silence():
    model = Parent(CALLING["dtype"])
    adapted(model)
    layer = model.layers[0]
    layer.forward = lambda x: functional.linear(x, layer.weight)
    with pytest.raises(lora.AdapterError, match=NOT_CALLED):
        call(model, X)


def test_torchs_own_attention():
    model = nn.MultiheadAttention(4, 1)
    tensors, changes = written(model, {"out_proj": "out_proj"}, alpha=6)
    wanted = merged(model, changes)
    serving(model, lora.Adapter.from_state_dict(tensors))
    torch.testing.assert_close(call(model, X, X, X), call(wanted, X, X, X))
    torch.testing.assert_close(call(folded(model), X, X, X), call(wanted, X, X, X))


class Projection(nn.MultiheadAttention):
    """Its `out_proj` alone: read as torch reads it, or called."""

    def __init__(self, called=False):
        torch.manual_seed(0)
        super().__init__(4, 1)
        self.called = called

    def forward(self, x):
        return self.out_proj(x) if self.called else functional.linear(x, self.out_proj.weight, self.out_proj.bias)


def test_a_compiled_call_of_attentions_projection_has_the_adapter_once():
    model = Projection(called=True)
    trainer = with_peft(model, ["out_proj"])
    serving(model, lora.Adapter.from_peft(trainer))
    assert torch.equal(call(compiling(model, fullgraph=True), X), call(trainer, X))


@pytest.mark.parametrize("doras", [(True, False), (False, True), (True, True)])
def test_a_stack_with_dora_in_torchs_attention_reads_as_peft_calls_it(doras):
    model, trainer = Projection(), Projection(called=True)
    manager = lora.Manager(model)
    for name, dora in zip("ab", doras, strict=True):
        config = peft.LoraConfig(target_modules=["out_proj"], lora_alpha=6, init_lora_weights=False, use_dora=dora)
        peft.inject_adapter_in_model(config, trainer, name)
        manager.add(name, lora.Adapter.from_peft(trainer, name))
    trainer.out_proj.set_adapter(["a", "b"])
    manager.activate({"a": 1, "b": 1})
    torch.testing.assert_close(call(model, X), call(trainer, X))


def test_moving_weights_never_folds_the_adapter_in():
    def offloading(layers, x):
        layers[0].weight.data = layers[0].weight.data.to("cpu", copy=True)
        return layers[1](layers[0](x))

    model = Parent(offloading)
    before, weight = copy.deepcopy(model.state_dict()), model.layers[1].weight
    _, wanted = adapted(model)
    seen = []
    model.register_forward_pre_hook(lambda module, _: seen.append(module.layers[1].weight))
    torch.testing.assert_close(call(model, X), call(wanted, X))
    assert seen[0] is weight is model.layers[1].weight
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("trained", [True, False])
def test_hunyuan_dit_with_every_linear_layer_is_as_under_peft(trained):
    model = diffusers.HunyuanDiT2DModel(
        sample_size=4, num_layers=2, patch_size=2, attention_head_dim=8, num_attention_heads=2, in_channels=4,
        cross_attention_dim=8, cross_attention_dim_t5=8, pooled_projection_dim=4, hidden_size=16, text_len=3,
        text_len_t5=3, use_style_cond_and_image_meta_size=False,
    ).eval()  # fmt: skip
    mask = torch.ones(1, 3)
    inputs = torch.randn(1, 4, 4, 4), torch.ones(1), torch.randn(1, 3, 8), mask, torch.randn(1, 3, 8), mask
    trainer, base = with_peft(model, "all-linear"), call(model, *inputs)
    for name, weight in trainer.named_parameters():
        if trained and "pooler" in name and "lora_B" in name:
            weight.data.zero_()  # no gradient reaches it
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        serving(model, lora.Adapter.from_peft(trainer))
    assert ["pooler.q_proj" in str(one.message) for one in caught] == ([] if trained else [True])
    assert torch.equal(call(model, *inputs), call(trainer, *inputs))
    assert not torch.equal(call(model, *inputs), base)


def assigning(change):
    def way(layer):
        layer.weight.data = change(layer.weight.data)

    return way


def streaming(layer):
    host = torch.empty(4, 4).copy_(layer.weight.data)
    layer.weight.data = torch.zeros_like(layer.weight)
    layer.weight.data.copy_(host)


def swapping(layer):
    kept = layer.weight
    assert isinstance(kept, nn.Parameter)
    layer.weight = nn.Parameter(torch.zeros(4, 4))
    layer.weight = kept


MANAGING = {
    "cast": assigning(lambda weight: weight.double().float().contiguous().clone()),
    "stream": streaming,
    "swap": swapping,
    "in place": lambda layer: layer.weight.data.mul_(2).div_(2),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.data.clone())),
    "accelerate": lambda layer: accelerate.utils.set_module_tensor_to_device(layer, "weight", "cpu"),
    "functional": lambda layer: torch.func.functional_call(layer, {"weight": layer.weight.to(X.dtype)}, (X,)),
    "describe": lambda layer: (X.type_as(layer.weight), layer.weight.new_zeros(1), layer.weight.get_device()),
}


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("way", MANAGING)
def test_a_forward_that_manages_weights_gets_the_adapter_once_and_leaves_the_base(way, dense):
    model = Parent(lambda layers, x: (MANAGING[way](layers[0]), layers[1](layers[0](x)))[1])
    before = copy.deepcopy(model.state_dict())
    manager, wanted = adapted(model, dense)
    for _ in range(2):
        torch.testing.assert_close(call(model, X), call(wanted, X))
    manager.detach()
    assert type(model.layers[0].weight) is nn.Parameter
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "write",
    [assigning(lambda weight: weight * 1), lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 0))],
)
def test_writing_adapted_values_back_raises(write):
    model = Parent(lambda layers, x: write(layers[0]))
    before = copy.deepcopy(model.state_dict())
    adapted(model, dense=True)
    with pytest.raises(lora.AdapterError, match=r"layers\.0 without calling.*writes to it"):
        call(model, X)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_read_has_the_adapter_in_the_backward_pass_too(reentrant):
    model = Parent(lambda layers, x: checkpoint(lambda x: looped(layers, x).tanh(), x, use_reentrant=reentrant))
    _, wanted = adapted(model, dense=True)
    ours, theirs = X.clone().requires_grad_(), X.clone().requires_grad_()
    (model(ours).sum() + wanted(theirs).sum()).backward()
    torch.testing.assert_close(ours.grad, theirs.grad)


def test_export():
    model = Parent(CALLING["call and read"])
    trainer = with_peft(model, ["0"])
    serving(model, lora.Adapter.from_peft(trainer))
    torch.testing.assert_close(call(torch.export.export(model, (X,)).module(), X), call(trainer, X))


def test_a_kind_of_ones_own_whose_weight_has_another_name(monkeypatch):
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.eye(4))

        def forward(self, x):
            return x @ self.kernel

    class DenseKind(lora.LayerKind):
        def matches(self, module):
            return isinstance(module, Dense)

        def shape(self, module):
            return 4, 4

    monkeypatch.setattr(kinds, "_kinds", [DenseKind()])
    model = Parent(lambda layers, x: x @ layers[0].kernel)
    model.layers[0] = Dense()
    serving(model, lora.Adapter.from_state_dict({"layers.0.lora_A.weight": X, "layers.0.lora_B.weight": X.T}))
    torch.testing.assert_close(call(model.layers[0], X), X + X @ X.T @ X)
    with pytest.raises(lora.AdapterError, match=NOT_CALLED):
        call(model, X)


@pytest.mark.parametrize("own_class", [False, True])
@pytest.mark.parametrize("way", ["dtype", "read and call", "forward and call"])
def test_where_the_compiler_leaves_the_parent_and_takes_what_it_calls(way, own_class):
    class Layer(nn.Linear):
        def forward(self, x):
            return functional.linear(x, self.weight, self.bias)

    model = Parent(torch.compiler.disable(CALLING[way], recursive=False))
    if own_class:
        model.layers[0] = Layer(4, 4)
    trainer = with_peft(model, ["0"])
    serving(model, lora.Adapter.from_peft(trainer))
    torch.testing.assert_close(call(compiling(model), X), call(trainer, X))
