"""Streams, cancelling, shared batches and overtaking, on real replicas."""

import asyncio
import functools
import gc
import threading

import pytest
import torch

import rollout
import weightsync
from tests.support import engines, workers
from tests.support.cluster import eventually, healthy, kill, stored_bytes, waiting
from tests.support.engines import adapter, request, same

pytestmark = [pytest.mark.filterwarnings("ignore:.*same digest"), pytest.mark.usefixtures("one_thread")]
ASK = request("ddpm", group_size=24)  # six batches of four steps


def refs(version):
    return weightsync.publish(adapter("ddpm", version), version=version)


def expected(ask=ASK, version=0):
    engine = engines.engine("ddpm", batch_invariant=True)
    engine.update_lora(weightsync.pack(adapter("ddpm", version), version=version))
    return engine.generate(ask)


def calls(controls):
    return [int(rows) for rows in (controls / "calls").read_text().split()]


@pytest.fixture(scope="module")
def pair(ray, controls):
    make = functools.partial(workers.controlled, controls)
    with rollout.launch(make, replicas=2, max_batch_size=4, batch_invariant=True, threads=1) as group:
        yield group


@pytest.fixture
def group(healthy_pair):
    healthy_pair.update_lora(refs(0), rewind=True)
    return healthy_pair


def hold_one(group, controls):
    hold = controls / f"hold-{group.status()['replicas'][1]['pid']}"
    hold.touch()
    return hold


def test_a_stream_yields_before_a_slow_replica_is_done_and_the_other_takes_its_batches(group, controls, capsys):
    hold = hold_one(group, controls)
    stream = group.stream(ASK, progress=True)
    first = next(stream)
    eventually(lambda: group.status()["running"][0]["finished"] == 20)
    hold.unlink()
    assert same(rollout.Rollout.concat([first, *stream]), expected())
    assert "96/96" in capsys.readouterr().err
    assert (calls(controls), group.status()["running"]) == ([4] * 24, [])


@pytest.mark.parametrize("how", ["cancel", "drop"])
def test_cancelling_stops_the_replicas_within_a_step_and_leaves_nothing_stored(ray, group, controls, how):
    ask = request("ddpm", group_size=24, steps=200)  # its batches are too large to pass inline
    before = stored_bytes(ray)
    hold = hold_one(group, controls)
    call = group.submit.generate(ask) if how == "cancel" else group.stream(ask)
    eventually(lambda: group.status()["running"][0]["finished"] and stored_bytes(ray) > before + 100_000)
    (controls / "hold").touch()
    waiting(controls, 2)
    made = len(calls(controls))
    if how == "cancel":
        assert call.cancel()
    else:
        del call
    for _ in range(2):  # these follow the cancellation to the coordinator, and then to the replicas
        group.status()
    (controls / "hold").unlink()
    hold.unlink()
    if how == "cancel":
        with pytest.raises(rollout.Cancelled):
            call.result()
    eventually(lambda: not group.status()["running"] and stored_bytes(ray) <= before, 10)
    assert len(calls(controls)) == made
    assert same(group.generate(ASK), expected())


def test_a_refused_call_leaves_nothing_stored(ray, group):
    before, large = stored_bytes(ray), {"latents": torch.zeros(10**6)}
    for call, message in [
        (lambda: group.update_lora(weightsync.publish(adapter("ddpm", r=256), version=0)), "already pushed"),
        (lambda: group.update_lora(weightsync.publish(adapter("sd3", r=256), version=1)), "transformer"),
        (lambda: group.generate(request("ddpm", inputs=large)), "latents must have"),
        (lambda: group.generate(request("ddpm", inputs=large, min_version=5)), "version 5"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
        eventually(lambda: gc.collect() >= 0 and stored_bytes(ray) <= before, 10)


def test_small_requests_share_batches_with_their_bits_unchanged_and_a_bad_one_fails_alone(group, controls):
    asks = [request("ddpm", group_size=1, seed=seed) for seed in range(32)]
    group.sleep()
    pending = [group.submit.generate(ask, wait=600) for ask in asks[:16]]
    bad = group.submit.generate(request("ddpm", group_size=1, sampler="flow"), wait=600)
    pending += [group.submit.generate(ask, wait=600) for ask in asks[16:]]
    group.wake()
    assert all(same(one.result(), expected(ask)) for one, ask in zip(pending, asks, strict=True))
    assert len(calls(controls)) <= 4 * (32 // 4 + 1)
    with pytest.raises(ValueError, match="flow"):
        bad.result()


def test_an_overtaking_push_is_acknowledged_and_served_while_a_replica_is_in_mid_step(group, controls):
    hold = hold_one(group, controls)
    (controls / "hold").touch()
    begun, queued = group.submit.generate(ASK), group.submit.generate(ASK)
    slow = int(hold.name.partition("-")[2])
    waiting(controls, 2)
    assert group.update_lora(refs(1), overtake=True).version == 1
    (controls / "hold").unlink()
    assert same(queued.result(), expected(version=1))
    assert not begun.done()
    kill(slow)  # its batch is done again, on the version that was overtaken
    assert same(begun.result(), expected(version=0))
    assert (begun.result().version, queued.result().version) == (0, 1)
    assert [one["adapters"]["policy"]["version"] for one in healthy(group)["replicas"]] == [1, 1]


def test_a_thousand_awaited_requests_hold_no_thread_and_no_push(group):
    async def main():
        await group.submit.status()
        threads = threading.active_count()
        pending = [group.submit.generate(request("ddpm", min_version=9), wait=600) for _ in range(1000)]
        outcomes = asyncio.gather(*pending, return_exceptions=True)
        assert (await group.submit.update_lora(refs(1))).version == 1
        assert ((await group.submit.status())["queue_depth"], threading.active_count()) == (1000, threads)
        assert all(one.cancel() for one in pending)
        return await outcomes

    assert {type(error) for error in asyncio.run(main())} == {rollout.Cancelled}
    assert group.status()["queue_depth"] == 0
