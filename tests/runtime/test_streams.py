"""Streaming, progress and cancelling, in one process."""

import diffusers
import pytest

import rollout
import weightsync
from tests.support import devices, engines, tiny
from tests.support.engines import request, same
from tests.support.watched import Watched

ASK = request("ddpm", group_size=6)  # three batches of four steps


@pytest.mark.parametrize("name", ["ddpm", pytest.param("sd35", marks=pytest.mark.soak), "qwen"])
@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"offload": "model"}], ids=str)
def test_a_streams_parts_are_what_generate_returns(name, options):
    engine = engines.engine(name, 3, max_batch_size=2, **options)
    ask = request(name, group_size=3, window=(1, 3), shared_noise=True)
    whole, parts = engine.generate(ask), list(engine.stream(ask))
    joined = rollout.Rollout.concat(parts)
    assert [len(part) for part in parts] == [len(part) for part in whole.batches()]
    assert same(joined, whole)
    assert (joined.group.tolist(), joined.prompts, joined.version) == (whole.group.tolist(), whole.prompts, 3)
    some = range(1, 3)
    assert same(rollout.Rollout.concat(engine.stream(ask, samples=some)), engine.generate(ask, samples=some))


def test_a_batch_arrives_and_status_answers_while_the_next_is_sampled():
    watched = Watched(max_batch_size=2)
    stream = watched.pause_in(7, lambda: watched.engine.stream(ASK))
    queued = watched.engine.submit.generate(ASK)
    assert len(next(stream)) == 2
    status = watched.engine.status()
    (running,) = status["running"]
    assert (running["version"], running["samples"], running["finished"], running["progress"]) == (0, 6, 2, 0.5)
    assert (status["queue_depth"], status["state"], queued.done()) == (1, "awake", False)
    with pytest.raises(TimeoutError):
        queued.result(timeout=0.01)
    watched.resume()
    assert same(rollout.Rollout.concat(list(stream)), queued.result()[2:])
    assert (watched.engine.status()["queue_depth"], watched.engine.status()["running"]) == (0, [])


def test_a_bar_shows_only_when_asked_for(capsys):
    engine = engines.engine("ddpm", max_batch_size=2)
    engine.generate(ASK)
    assert capsys.readouterr().err == ""
    engine.generate(ASK, progress=True)
    assert "24/24" in capsys.readouterr().err
    list(engine.stream(ASK, progress=True))
    assert "24/24" in capsys.readouterr().err


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
@pytest.mark.parametrize("offload", ["none", "model"])
def test_cancelling_takes_no_further_step_and_leaves_nothing_on_the_device(device, how, offload):
    watched = Watched(device=device, max_batch_size=2, offload=offload)
    engine = watched.engine
    expected, before = engine.generate(ASK), devices.allocated()
    call = watched.pause_in(6, lambda: engine.submit.generate(ASK) if how == "cancel" else engine.stream(ASK))
    if how == "cancel":
        assert call.cancel()
    elif how == "close":
        call.close()
    else:
        del call
    watched.resume()
    engine.wake()  # it comes after whatever is running
    assert (len(watched.calls), devices.allocated()) == (12 + 6, before)
    if how == "cancel":
        with pytest.raises(rollout.Cancelled):
            call.result()
    assert same(engine.generate(ASK), expected)


def test_what_is_queued_is_cancelled_at_once_and_what_has_ended_not_at_all():
    watched = Watched()
    submit = watched.engine.submit
    running = watched.pause_in(1, lambda: submit.generate(ASK))
    update = weightsync.pack(engines.adapter("ddpm", 1), version=1)
    for queued in (submit.generate(ASK), submit.sleep(), submit.update_lora(update)):
        assert queued.cancel()
        with pytest.raises(rollout.Cancelled):
            queued.result(timeout=0)
    watched.resume()
    assert (len(running.result()), running.cancel(), len(running.result())) == (6, False, 6)
    assert (watched.engine.generate(ASK).version, len(watched.calls)) == (0, 8)


def test_a_stream_raises_its_requests_error():
    engine = engines.engine("ddpm", asleep=True)
    with pytest.raises(rollout.EngineAsleep):
        list(engine.stream(ASK))


def test_a_pipeline_with_no_family_streams_and_is_cancelled_within_a_step():
    components = tiny.make("sd", time_cond_proj_dim=8).components
    pipeline = diffusers.LatentConsistencyModelPipeline(**components, requires_safety_checker=False)
    pipeline.scheduler = diffusers.LCMScheduler()
    watched = Watched("sd", pipeline, max_batch_size=1)
    ask = rollout.Request(["a cat"], group_size=2, steps=4, seed=0)
    stream = watched.pause_in(6, lambda: watched.engine.stream(ask))
    first = next(stream)
    stream.close()
    watched.resume()
    watched.engine.wake()
    assert len(watched.calls) == 6
    assert first.media.equal(watched.engine.generate(ask).media[:1])
