"""What is computed once for all steps, and what is decoded together. Replay reuses nothing, so it is the reference."""

import collections

import pytest
import torch
from torch import nn

import rollout
import weightsync
from rollout.runners import decoding
from rollout.sampling.reuse import Reuse
from tests.support import engines, tiny
from tests.support.adapters import trainer_for
from tests.support.devices import peak, room_for
from tests.support.engines import request, same


@pytest.fixture
def calls(monkeypatch):
    """How often each linear layer has run. A hook would itself stop the reuse."""
    counts, forward = collections.Counter(), nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda layer, x: counts.update([layer]) or forward(layer, x))
    return counts


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("name", "once", "each_step"),
    [
        ("wan", "transformer.blocks.1.attn2.to_k", "transformer.blocks.1.attn2.to_q"),
        ("sdxl", "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_v", "unet.time_embedding.linear_1"),
        ("sd35", "transformer.context_embedder", "transformer.transformer_blocks.0.attn.add_k_proj"),
        ("qwen", "transformer.txt_in", "transformer.img_in"),
    ],
)
def test_the_texts_layers_run_at_the_first_step_alone_and_replay_is_exact(calls, name, once, each_step, invariant):
    pipeline, trainer = tiny.make(name), tiny.make(name)
    engine = rollout.Engine(pipeline, device="cpu", batch_invariant=invariant)
    engine.update_lora(weightsync.pack(trainer_for(trainer), version=0))
    batch = engine.generate(request(name, steps=4))
    parts = nn.ModuleDict({key: one for key, one in pipeline.components.items() if isinstance(one, nn.Module)})
    assert 4 * calls[parts.get_submodule(once)] == calls[parts.get_submodule(each_step)] > 0
    assert rollout.replay(trainer, batch).equal(batch.log_probs)
    assert not any("_call_impl" in vars(module) for module in parts.modules())


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("name", ["wan", "hunyuan15"])
def test_rotary_tables_are_made_once_and_replay_is_exact(monkeypatch, name, invariant):
    pipeline, trainer, made = tiny.make(name), tiny.make(name), []
    kind = type(pipeline.transformer.rope)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda layer, x: made.append(None) or forward(layer, x))
    batch = rollout.Engine(pipeline, device="cpu", batch_invariant=invariant).generate(request(name, steps=4))
    assert len(made) == 1
    assert rollout.replay(trainer, batch).equal(batch.log_probs)


def test_a_users_hook_sees_every_step():
    pipeline, seen = tiny.make("sd35"), []
    pipeline.transformer.context_embedder.register_forward_hook(lambda *_: seen.append(None))
    rollout.Engine(pipeline, device="cpu").generate(request("sd35", steps=4))
    assert len(seen) == 4


class Counting(nn.Linear):
    def forward(self, x):
        self.count = getattr(self, "count", 0) + 1
        return super().forward(x) + self.count


@pytest.mark.parametrize(
    "model",
    [
        lambda first, second, text: second(first(text).mul_(2)),
        lambda first, second, text: second(first(text.add_(1))),
        lambda first, second, text: second(first(text)[:1].add_(1)) + first(text),
        lambda first, second, text: first(text[:1]) + first(text[1:]) + first(text.T.T),
        lambda first, second, text: nn.SiLU(inplace=True)(first(text)),
    ],
    ids=["writes a result", "writes the text", "writes through a view", "views", "an activation in place"],
)
@pytest.mark.parametrize("kind", [nn.Linear, Counting])
@torch.no_grad()
def test_a_model_that_writes_or_counts_gives_what_it_would_without(model, kind):
    def results(constants):
        torch.manual_seed(0)
        layers, text = [kind(3, 3), nn.Linear(3, 3)], torch.randn(2, 3)
        reuse = Reuse(layers, constants(text), lambda _: True)
        for _ in range(3):
            with reuse.step():
                yield model(*layers, text).tolist()

    assert list(results(lambda text: [text])) == list(results(lambda _: []))


@torch.no_grad()
def test_no_more_is_kept_than_there_is_room_for(calls):
    layers, text = [nn.Linear(4, 4) for _ in range(3)], torch.ones(2, 4)
    reuse = Reuse(layers, [text], lambda nbytes: nbytes <= 2 * text.nbytes)
    for _ in range(3):
        with reuse.step():
            for layer in layers:
                layer(text)
    assert [calls[layer] for layer in layers] == [1, 1, 3]


@pytest.mark.parametrize(
    ("name", "options", "pixels", "expected"),
    [
        ("sd35", {}, None, [4]),
        ("sd35", {}, 3 * 16 * 8, [3, 1]),
        ("sd35", {}, 1, [1] * 4),
        ("sd35", {"max_batch_size": 2}, None, [2, 2]),
        ("sd35", {"batch_invariant": None}, None, [1] * 4),
        ("sd35", {"batch_invariant": None, "shortcuts": ["fold"]}, None, [4]),
        ("wan", {}, None, [4]),
        ("wan", {}, 1, [1] * 4),
    ],
)
def test_small_pictures_are_decoded_together(monkeypatch, name, options, pixels, expected):
    pipeline, sizes = tiny.make(name), []
    pipeline.vae.post_quant_conv.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    monkeypatch.setattr(decoding, "_PIXELS", pixels or decoding._PIXELS)
    rollout.Engine(pipeline, device="cpu", **{"batch_invariant": False} | options).generate(request(name, steps=1))
    assert sizes == expected


@pytest.mark.parametrize("shortcuts", [False, ["fold"]])
def test_a_request_that_only_fits_without_spare_memory_is_run_without(sim, caplog, shortcuts):
    ask = request("sd35", group_size=4, window=(0, 1), steps=2, height=32, width=32)
    frugal, engine = (
        engines.engine("sd35", 0, device=sim, shortcuts=shortcuts, batch_invariant=False) for _ in range(2)
    )
    with engines.without_spare_memory():
        expected, needed = frugal.generate(ask), peak(lambda: frugal.generate(ask))
    with room_for(needed):
        assert same(engine.generate(ask), expected)
    assert "no longer spends any on speed" in caplog.text
    assert engine.status()["folded_bytes"] == 0
