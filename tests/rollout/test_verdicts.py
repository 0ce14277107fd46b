"""An operation runs whole only where that gives its by-row bits. A wrong verdict would be silent."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import rollout
from rollout.sampling.invariance import by_row, call_model, mode, padded_text, trials
from tests.support import engines
from tests.support.engines import always_by_row, fresh_verdicts, request
from tests.support.needs import soak_unless
from tests.support.trainers import MODES, distance, gradients, pair

pytestmark = pytest.mark.filterwarnings("error::rollout.ReplayMismatch")
aten = torch.ops.aten
DTYPES = MODES | {"float16": {"dtype": torch.float16}}
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
KEPT = {("sd35", "float16", 2), ("sdxl", "bf16", 3), ("qwen", "autocast", 2), ("flux", "float32", 3)}


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


class Planted(TorchDispatchMode):
    """`kernel(*args, **kwargs)` stands in for these operations."""

    def __init__(self, operations, kernel):
        super().__init__()
        self.operations, self.kernel = operations, kernel

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        run = (lambda *a, **k: self.kernel(operation, *a, **k)) if operation in self.operations else operation
        return run(*args, **kwargs or {})


def noise(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def route_of(function, *args, **kwargs):
    with trials.under_current_settings():
        return trials.route_for(mode.RULES[function], function, args, kwargs)


@pytest.mark.parametrize(
    ("name", "dtype", "threads"),
    soak_unless(itertools.product(engines.FAMILIES, DTYPES, [1, 2, 3]), lambda *case: case in KEPT),
    indirect=["threads"],
)
def test_each_family_has_its_by_row_bits(name, dtype, threads):
    engine, trainer = pair(name, **DTYPES[dtype])
    asked = request(name, steps=2, group_size=3, decode=False)
    batch = engine.generate(asked)
    with always_by_row():
        expected = engine.generate(asked)
    assert batch.latents.equal(expected.latents)
    assert rollout.replay(trainer, batch, samples=[2, 0]).equal(expected.log_probs[[2, 0]])


@pytest.mark.parametrize("threads", [1, 2], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_awkward_layouts_have_their_by_row_bits_on_other_values(dtype, threads):
    def results():
        found = []
        for size, tokens, width in [(2, 1, 40), (5, 3, 129), (8, 6, 64), (3, 37, 200)]:
            x, weight = noise(size, tokens, width + 1, dtype=dtype)[..., 1:], noise(70, width, dtype=dtype, seed=1)
            heads, image = x[:, None], x.contiguous().view(size, 1, tokens, width).expand(-1, 4, -1, -1)
            with by_row(True):
                found += [functional.linear(x, weight, weight[:, 0]), functional.linear(x.contiguous(), weight)]
                found += [functional.silu(x), functional.gelu(x.contiguous()), x.contiguous().sigmoid(), x @ x.mT]
                found += [x.mean((1, 2)), x.norm(dim=-1), x.softmax(-1), functional.rms_norm(x, [width])]
                found += [functional.scaled_dot_product_attention(heads, heads, heads), functional.group_norm(image, 2)]
                found.append(functional.conv2d(image, noise(6, 4, 3, 3, dtype=dtype), padding=1))
        return found

    with always_by_row():
        expected = results()
    assert [place for place, one in enumerate(results()) if not one.equal(expected[place])] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("splits", [False, True])
def test_a_product_that_sums_one_token_in_another_order_is_not_run_whole(dtype, splits):
    """As a GPU may split a sum for a large batch. In 16 bits ordinary values nearly always hide that."""

    def kernel(operation, *operands, out=None):
        bias, left, right = operands if operation is aten.addmm.default else (operands[2], operands[0], operands[1].T)
        terms = (left.float()[:, :, None] * right.float()).unbind(1)
        sums = sum(terms)
        if splits and len(left) > 8:
            sums[-1] = (sum(terms[:32]) + sum(terms[32:]))[-1]
        result = (bias + sums).to(left.dtype)
        return result if out is None else out.copy_(result)

    args = noise(4, 8, 64, dtype=dtype), noise(8, 64, dtype=dtype, seed=1), noise(8, dtype=dtype)
    with fresh_verdicts(), Planted({aten.addmm.default, aten.linear.out}, kernel):
        assert (route_of(functional.linear, *args) is trials.whole) != splits


@pytest.mark.parametrize(
    "operation",
    [aten.mm, aten.addmm, aten.silu, aten.mean, aten.convolution, ATTENTION.overloadpacket],
    ids=str,
)
def test_a_planted_kernel_that_is_not_invariant_changes_no_bit(operation):
    def kernel(operation, *args, **kwargs):
        result = operation(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        first.mul_(1 + 2**-21 * (len(first) % 5 + first.numel() % 7))
        return result

    asked = request("sd35", steps=2, decode=False)
    planted = {getattr(operation, name) for name in operation.overloads()}
    planted |= {aten.linear.out} if operation in (aten.mm, aten.addmm) else set()  # as a row alone is multiplied
    with fresh_verdicts(), Planted(planted, kernel):
        plain = engines.engine("sd35", 0, batch_invariant=False)
        assert not plain.generate(asked).latents[2:3].equal(plain.generate(asked, samples=[2]).latents)
        engine, trainer = pair("sd35")
        batch = engine.generate(asked)
        assert engine.generate(asked, samples=[2]).latents.equal(batch.latents[2:3])
        for _ in range(2):  # surveyed, and then narrowed
            assert rollout.replay(trainer, batch, samples=[3, 0, 1]).equal(batch.log_probs[[3, 0, 1]])


@pytest.mark.parametrize("name", ["sd35", "qwen"])
def test_attention_whose_bits_depend_on_gradients_is_the_same_on_both_sides(name, monkeypatch):
    real = functional.scaled_dot_product_attention

    def by_gradients(query, key, value, **options):
        training = torch.is_grad_enabled() and query.requires_grad
        with sdpa_kernel(SDPBackend.MATH if training else SDPBackend.FLASH_ATTENTION):
            return real(query, key, value, **options)

    def intercepted(*args, **kwargs):
        if torch.overrides.has_torch_function((torch.empty(0),)):
            return torch.overrides.handle_torch_function(intercepted, (), *args, **kwargs)
        args, kwargs = mode.attention.bound(args, kwargs)
        return by_gradients(*args, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", intercepted)
    monkeypatch.setattr(mode, "_ATTENTION", intercepted)
    monkeypatch.setattr(mode, "_INTERCEPTED", mode._INTERCEPTED | {intercepted})
    monkeypatch.setitem(mode.RULES, intercepted, mode.RULES[real])
    asked = request(name, steps=2)
    engine, trainer = pair(name, batch_invariant=False)
    plain = engine.generate(asked)
    means = rollout.replay(trainer, plain, moments=True, rebatch=True).means
    with torch.no_grad():
        assert not rollout.replay(trainer, plain, moments=True, rebatch=True).means.equal(means)
    engine, trainer = pair(name)
    batch = engine.generate(asked)
    found = rollout.replay(trainer, batch, samples=[3, 0], moments=True)
    assert found.log_probs.equal(batch.log_probs[[3, 0]])
    assert gradients(trainer, found.log_probs).any()
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert rollout.replay(trainer, batch, samples=[3, 0], moments=True).means.equal(found.means)


@pytest.mark.parametrize("selective", [False, True])
def test_trials_inside_a_checkpoint_change_no_gradient_and_draw_no_random_number(selective):
    engine, trainer = pair("sd35")
    batch = engine.generate(request("sd35", steps=2, window=(0, 1)))
    expected = gradients(trainer, rollout.replay(trainer, batch))
    contexts = lambda: checkpoint.create_selective_checkpoint_contexts([aten.addmm.default, aten.mm.default])  # noqa: E731
    options = {"use_reentrant": False} | ({"context_fn": contexts} if selective else {})
    trainer.transformer.enable_gradient_checkpointing(lambda *call: checkpoint.checkpoint(*call, **options))
    state = torch.get_rng_state()
    with fresh_verdicts():
        assert distance(gradients(trainer, rollout.replay(trainer, batch)), expected) < 1e-6
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("name", ["sd35", "qwen"])
def test_no_trial_fails_and_most_operations_leave_the_loop_over_rows(name, one_thread, caplog):
    def kernels():
        engine, count = engines.engine(name, 0), itertools.count()
        asked = request(name, group_size=16, steps=2, decode=False)
        engine.generate(asked)

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                operation.is_view or next(count)
                return operation(*args, **kwargs or {})

        with Counting():
            engine.generate(asked)
        return next(count)

    with always_by_row():
        slow = kernels()
    with fresh_verdicts(), caplog.at_level("DEBUG", trials.logger.name):
        assert kernels() < slow / 3
    assert "a trial of" not in caplog.text


def test_a_model_that_reads_values_is_intercepted_at_every_call():
    class Experts(nn.Module):
        def forward(self, x):
            return functional.linear(x[x[:, 0] > 0], weight)

    model, weight, surveys = Experts(), noise(96, 512), {}
    x = noise(6, 512).abs()
    with always_by_row(), by_row(True):
        expected = model(x)
    with by_row(True, surveys):
        call_model(model, [x * torch.tensor([1, -1, -1, -1, -1, -1])[:, None]], {})  # one row, which runs whole
        assert call_model(model, [x], {}).equal(expected)
    assert not model(x).equal(expected)


@pytest.mark.parametrize("kind", ["compiled", "made afresh"])
def test_a_layer_that_no_switch_reaches_is_intercepted_at_every_call(kind):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(512, 96)

        def forward(self, x):
            return (self.layer if kind == "compiled" else copy.copy(self.layer))(x)

    model, x, surveys = Model(), noise(6, 512), {}
    if kind == "compiled":
        model.layer.compile()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        with by_row(True, surveys):
            first, second = (call_model(model, [x], {}) for _ in range(2))
        assert second.equal(first)
        assert not model(x).equal(first)


def test_a_trainers_survey_does_not_outlast_a_change_of_adapter():
    engine, trainer = pair("sd35", targets=["norm1.linear"])  # of one token a row, which never runs whole
    batch = engine.generate(request("sd35", steps=2))
    with torch.no_grad():
        with trainer.transformer.disable_adapter():
            rollout.replay(trainer, batch)
        found = rollout.replay(trainer, batch, moments=True).means
        with always_by_row():
            assert found.equal(rollout.replay(trainer, batch, moments=True).means)
    assert not any("_call_impl" in vars(module) for module in trainer.transformer.modules())


def test_a_model_that_puts_its_padding_elsewhere_is_refused():
    real, tokens = torch.tensor([[True, False], [True, True]]), noise(2, 1, 5, 8)
    moved = torch.tensor([[True] * 4 + [False], [True] * 5])[:, None, None]
    with fresh_verdicts(), by_row(True), padded_text(noise(2, 2, 8), real, 3), pytest.raises(ValueError, match="mask"):
        functional.scaled_dot_product_attention(tokens, tokens, tokens, moved)
