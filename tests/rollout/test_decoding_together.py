"""Decoding small pictures together, and doing without that where memory is short."""

import pytest

import rollout
from rollout.backends.diffusers import family_runner
from tests.support import engines, tiny
from tests.support.devices import peak, room_for
from tests.support.engines import request, same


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
    monkeypatch.setattr(family_runner, "_PIXELS", pixels or family_runner._PIXELS)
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
