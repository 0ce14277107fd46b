"""Requests that share batches, and pushes that overtake requests, in one process."""

import asyncio
import itertools
import threading

import pytest
import torch

import rollout
import weightsync
from rollout.runtime import transport
from rollout.runtime.work import Control
from tests.support import devices, engines, tiny
from tests.support.adapters import trainer_for
from tests.support.engines import request, same
from tests.support.watched import Watched


def queued_together(watched, requests):
    """Behind another, which takes two calls of the denoiser."""
    blocker = rollout.Request(**vars(requests[0]) | {"steps": 2, "window": None, "tail_steps": None})
    watched.pause_in(1, lambda: watched.engine.submit.generate(blocker))
    watched.engine.submit.remove_lora("none such")  # a barrier, so that nothing joins the blocker
    pending = [watched.engine.submit.generate(ask) for ask in requests]
    watched.resume()
    return pending


def update(version, name="ddpm"):
    return weightsync.pack(engines.adapter(name, version), version=version)


@pytest.mark.parametrize(("invariant", "sizes"), [(True, [8] * 16), (False, [1] * 128)])
def test_thirty_two_requests_of_one_sample_take_the_calls_of_one_request_of_thirty_two(invariant, sizes):
    watched = Watched(max_batch_size=8, batch_invariant=invariant)
    asks = [request("ddpm", group_size=1, seed=seed) for seed in range(32)]
    made = [pending.result() for pending in queued_together(watched, asks)]
    assert watched.calls[2:] == sizes
    assert all(same(batch, watched.engine.generate(ask)) for ask, batch in zip(asks, made, strict=True))


def test_in_a_shared_batch_only_the_requests_that_ask_get_predictions():
    watched = Watched(max_batch_size=8)
    asks = [request("ddpm", seed=seed, window=(seed, 4), keep_predictions=seed != 1) for seed in range(3)]
    first, plain, last = (pending.result() for pending in queued_together(watched, asks))
    assert watched.calls[2:] == [6] * 4
    for ask, batch in ((asks[0], first), (asks[2], last)):
        assert torch.equal(batch.predictions, watched.engine.generate(ask).predictions)
    with pytest.raises(ValueError, match="has no predictions"):
        plain.predictions  # noqa: B018


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:diffusers.schedulers")
@pytest.mark.parametrize("name", ["sdxl", "sd35", "flux", "qwen", "wan22"])
def test_requests_with_their_own_prompts_samplers_and_windows_keep_their_bits_and_replay(name):
    watched = Watched(name, max_batch_size=8, batch_invariant=True)
    asks = [
        request(name, prompts=["a cat"], seed=1),
        request(name, prompts=["two dogs on a long beach", "a"], group_size=1, eta=0.3, window=(2, 4)),
        request(name, prompts=["a red fox"], group_size=3, window=(1, 2), shared_noise=True),
    ]
    made = [pending.result() for pending in queued_together(watched, asks)]
    together, watched.calls = max(watched.calls), []
    for ask, batch in zip(asks, made, strict=True):
        assert same(batch, watched.engine.generate(ask))
        assert (batch.prompts[0], batch.seeds[0][0]) == (ask.prompts[0], ask.seed)
    assert together > max(watched.calls)
    trainer, joined = tiny.make(name), rollout.Rollout.concat(made)
    trainer_for(trainer, seed=0, r=4)
    assert torch.equal(rollout.replay(trainer, joined), joined.log_probs)


def test_tails_branches_and_undecoded_requests_share_a_batch_and_keep_their_bits():
    watched = Watched(max_batch_size=8, batch_invariant=True)
    asks = [
        request("ddpm", steps=6, window=(0, 2), tail_steps=tail, seed=[tail], decode=tail > 1) for tail in (1, 2, 3)
    ]
    asks.append(watched.engine.generate(asks[1]).branch(1, seed=4))
    made = [pending.result() for pending in queued_together(watched, asks)]
    assert max(watched.calls) == 8
    for ask, batch in zip(asks, made, strict=True):
        assert torch.equal(batch.final_latents, watched.engine.generate(ask).final_latents)


def test_a_bad_request_fails_alone_whether_it_is_refused_or_breaks_the_batch(caplog):
    watched = Watched(max_batch_size=8, batch_invariant=True)
    shape = watched.engine.generate(request("ddpm")).final_latents.shape
    poisoned = request("ddpm", inputs={"latents": torch.full(shape, 1e6)})
    asks = [request("ddpm", seed=1), request("ddpm", sampler="flow"), poisoned, request("ddpm", seed=2)]

    def refuse_poison(latents):
        if latents.max() > 1e5:
            raise ArithmeticError("poisoned")

    watched.on_call = refuse_poison
    first, refused, broken, last = queued_together(watched, asks)
    with pytest.raises(ValueError, match="flow"):
        refused.result()
    with pytest.raises(ArithmeticError, match="poisoned"):
        broken.result()
    assert same(first.result(), watched.engine.generate(asks[0]))
    assert same(last.result(), watched.engine.generate(asks[3]))
    assert "a batch of 3 requests failed" in caplog.text


def test_a_cancelled_request_leaves_a_shared_batch_at_the_next_step():
    watched = Watched(max_batch_size=8, batch_invariant=True)
    asks, pending = [request("ddpm", seed=seed) for seed in range(3)], []
    watched.on_call = lambda _: len(watched.calls) == 2 + 2 and pending[1].cancel()
    watched.pause_in(1, lambda: watched.engine.submit.generate(request("ddpm", steps=2)))
    pending += map(watched.engine.submit.generate, asks)
    watched.resume()
    with pytest.raises(rollout.Cancelled):
        pending[1].result()
    made = [pending[0].result(), pending[2].result()]
    assert watched.calls[2:] == [6, 6, 4, 4]
    assert all(same(batch, watched.engine.generate(ask)) for batch, ask in zip(made, asks[::2], strict=True))


@pytest.mark.parametrize("overtake", [False, True])
def test_a_push_leaves_what_has_begun_on_its_version_and_then_frees_that(device, overtake):
    watched, ask = Watched(device=device, max_batch_size=2), request("ddpm", group_size=4)
    engine = watched.engine
    old, before = engine.generate(ask), devices.allocated()
    begun = watched.pause_in(2, lambda: engine.submit.generate(ask))
    queued, push = engine.submit.generate(ask), engine.submit.update_lora(update(1), overtake=overtake)
    acknowledged = []
    watched.on_call = lambda _: acknowledged.append(push.done())
    watched.resume()
    push.result()
    new = engine.generate(ask)
    assert acknowledged[: 6 + 8] == [overtake] * (6 + 8)
    assert (begun.result().version, queued.result().version, new.version) == (0, int(overtake), 1)
    assert same(begun.result(), old)
    assert same(queued.result(), new if overtake else old)
    assert not same(old, new)
    assert devices.allocated() == before


def test_a_thousand_awaited_requests_take_one_thread_and_a_push_goes_before_them():
    watched, threads = Watched(batch_invariant=True), threading.active_count()
    ask = request("ddpm", group_size=1, steps=2)

    async def main():
        begun = watched.pause_in(1, lambda: watched.engine.submit.generate(ask))
        waiting = [watched.engine.submit.generate(ask) for _ in range(1000)]
        outcomes = asyncio.gather(*waiting, return_exceptions=True)
        await asyncio.sleep(0.1)
        assert threading.active_count() <= threads + 1
        push = watched.engine.submit.update_lora(update(1), overtake=True)
        for pending in waiting[1:]:
            pending.cancel()
        watched.resume()
        return await push, await begun, await outcomes

    receipt, begun, (first, *rest) = asyncio.run(main())
    assert (receipt.version, begun.version, first.version) == (1, 0, 1)
    assert {type(error) for error in rest} == {rollout.Cancelled}


def test_versions_are_joined_only_on_request_and_each_sample_keeps_its_own(tmp_path):
    engine, made = engines.engine("ddpm"), []
    for version in (1, 2):
        engine.update_lora(update(version))
        made.append(engine.generate(request("ddpm")))
    with pytest.raises(ValueError, match="mixed=True"):
        rollout.Rollout.concat(made)
    rollout.Rollout.concat(made, mixed=True).save(tmp_path / "mixed")
    mixed = rollout.Rollout.load(tmp_path / "mixed")
    assert (mixed.version, mixed.versions, mixed.group.tolist()) == (None, [1, 1, 2, 2], [0, 0, 1, 1])
    assert (mixed[2:].version, mixed[2:].digest, mixed[2:].adapters) == (2, made[1].digest, made[1].adapters)

    trainer = tiny.make("ddpm")
    trainer_for(trainer, seed=2, r=4)
    exact = (rollout.replay(trainer, mixed) == mixed.log_probs).all(1)
    assert exact.tolist() == [False, False, True, True]
    assert (
        str(rollout.diagnose(trainer, mixed)) == "replay is exact on the newest version (2 older samples were left out)"
    )
    with pytest.raises(IndexError, match="a lone False"):
        mixed[mixed.versions == 2]
    with pytest.raises(TypeError, match="is a Pending"):
        rollout.Rollout.concat([engine.submit.status()])


def test_a_queued_request_keeps_the_inputs_that_it_was_sent_with():
    watched = Watched()
    latents = watched.engine.generate(request("ddpm")).final_latents
    ask, sent = request("ddpm", inputs={"latents": latents}), latents.clone()
    watched.pause_in(1, lambda: watched.engine.submit.generate(request("ddpm")))
    pending, stream = watched.engine.submit.generate(ask), watched.engine.stream(ask)
    latents.zero_()
    watched.resume()
    assert pending.result(float("inf")).latents[:, 0].equal(sent)
    assert next(stream).latents[:, 0].equal(sent)


def bias(value, version):
    return weightsync.pack_weights({"conv_out.bias": torch.full((3,), value)}, version=version)


def test_an_adapter_does_not_overtake_the_weights_that_it_was_trained_with():
    watched, ask = Watched(), request("ddpm", group_size=1, steps=2)
    submit = watched.engine.submit
    watched.pause_in(1, lambda: submit.generate(ask))
    before = submit.generate(ask)
    submit.update_weights(bias(0.5, 1))
    after = submit.generate(ask)
    submit.update_lora(update(1), overtake=True)
    watched.resume()
    assert [(one.result().version, one.result().weights_version) for one in (before, after)] == [(0, None), (1, 1)]


@pytest.mark.parametrize("adapter", ["policy", None])
def test_min_version_counts_the_weights_where_no_adapter_is_pushed(adapter):
    engine, ask = engines.engine("ddpm"), request("ddpm", group_size=1, steps=2, min_version=3, adapter=adapter)
    engine.update_weights(bias(0.1, 2))
    with pytest.raises(rollout.StaleVersion, match="version 3 of the weights or later, and the engine has version 2"):
        engine.generate(ask)
    engine.update_weights(bias(0.2, 3))
    assert engine.generate(ask).weights_version == 3


@pytest.mark.parametrize("adapter", ["policy", None])
def test_a_push_that_overtakes_at_every_step_leaves_a_folded_batch_its_copies(adapter, monkeypatch):
    engine = engines.engine("sd", 0, shortcuts=["fold"])
    ask = request("sd", False, steps=2, window=(0, 0), adapter=adapter)
    alone, versions, check = engine.generate(ask), itertools.count(1), Control.check

    def overtaken(control):
        engine.submit.update_lora(weightsync.pack(engines.adapter("sd", 1), version=next(versions)), overtake=True)
        check(control)

    monkeypatch.setattr(Control, "check", overtaken)
    assert same(engine.generate(ask), alone)
    assert engine.status()["adapters"]["policy"]["version"] > 3


def test_a_submitted_request_has_its_own_copy_of_what_is_nested_in_its_inputs_or_its_parent():
    watched, ask = Watched("sd"), request("sd", False, steps=2)
    parent = watched.engine.generate(ask)
    wanted = watched.engine.generate(branch := parent.branch(0, seed=1))
    watched.pause_in(1, lambda: watched.engine.submit.generate(ask))
    pending = watched.engine.submit.generate(branch)
    parent.conditioning[0]["prompt_embeds"].zero_()
    watched.resume()
    assert same(pending.result(), wanted)
    nested = {"masks": [mask := torch.ones(2)]}
    with_masks = rollout.Request(steps=1, seed=0, inputs={"cross_attention_kwargs": nested})
    call = transport._local_call(transport.GenerateCall.of(with_masks, None), awaited=False)
    mask.zero_()
    nested["scale"] = 2
    assert call.request.inputs["cross_attention_kwargs"].keys() == {"masks"}
    assert call.request.inputs["cross_attention_kwargs"]["masks"][0].all()
