"""A group's logic, on fake replicas. They fail any work that they are given asleep, or on a version that they lack."""

import asyncio
import threading

import pytest

import rollout
from rollout.cluster.protocols import InputLost, ReplicaDied
from tests.support.fake_replicas import published, until, with_group
from weightsync import UpdateError


def samples(parts):
    return [sample for part in parts for sample in part.samples]


def versions(parts):
    return {part.version for part in parts}


async def held_in(replica, method):
    replica.held.add(method)
    await until(lambda: method in replica.inside)


@with_group(max_batch_size=2)
async def test_a_slow_replica_keeps_one_batch_and_the_other_does_the_rest(group):
    slow, fast = group.replicas.values()
    pending = group.generate(20)
    await held_in(slow, "run")
    await until(lambda: len(fast.batches) == 9)
    (running,) = (await group.send("status"))["running"]
    assert (running["samples"], running["finished"], running["progress"]) == (20, 18, 0.95)
    slow.held.clear()
    assert (samples(await pending), slow.batches) == (list(range(20)), [2])


@with_group(max_batch_size=2)
async def test_an_overtaking_push_waits_for_no_batch_and_no_replica_waits_for_it(group):
    slow, fast = group.replicas.values()
    fast.held.add("run")
    begun, queued = group.generate(8), [group.generate(2) for _ in range(3)]
    await held_in(slow, "run")
    assert (await group.push(1, overtake=True)).receipt.version == 1
    fast.held.clear()
    assert [versions(parts) for parts in await asyncio.gather(*queued)] == [{1}] * 3
    assert not begun.done()
    slow.held.clear()
    assert (versions(await begun), samples(await begun)) == ({0}, list(range(8)))
    await until(lambda: group.versions() == [[1], [1]])


@with_group(max_batch_size=2)
async def test_a_plain_push_keeps_its_place(group):
    slow, fast = group.replicas.values()
    before, push, after = [group.generate(4), group.generate(4)], group.push(1), group.generate(4)
    await held_in(slow, "run")
    await until(lambda: len(fast.batches) == 3)
    assert ((await group.send("status"))["queue_depth"], push.done()) == (1, False)
    slow.held.clear()
    assert [versions(await pending) for pending in (*before, after)] == [{0}, {0}, {1}]


@with_group()
async def test_a_thousand_waiting_requests_hold_no_thread_and_do_not_hold_up_a_push(group):
    threads = set(threading.enumerate())  # earlier tests' may end meanwhile
    waiting = [group.generate(1, wait=600, min_version=2) for _ in range(1000)]
    await group.push(1)
    assert ((await group.send("status"))["queue_depth"], set(threading.enumerate()) - threads) == (1000, set())
    await group.push(2)
    assert all(versions(parts) == {2} for parts in await asyncio.gather(*waiting))


@with_group(replicas=1, max_batch_size=8, merges=True)
async def test_small_requests_that_reach_an_idle_group_together_share_batches(group):
    await asyncio.gather(*(group.generate(1) for _ in range(32)))
    assert group.replicas[0].batches == [8] * 4


@with_group(max_batch_size=2)
async def test_cancelling_stops_every_replica_and_the_next_request_is_served(group):
    for replica in group.replicas.values():
        replica.held.add("run")
    pending = group.generate(20)
    await until(lambda: all("run" in replica.inside for replica in group.replicas.values()))
    assert await group.coordinator.cancel(pending.stamp)
    assert isinstance(await pending, rollout.Cancelled)
    for replica in group.replicas.values():
        assert (replica.inside, replica.batches) == ([], [])
        replica.held.clear()
    assert samples(await group.generate(3)) == [0, 1, 2]


@with_group()
async def test_a_change_can_be_cancelled_until_it_begins(group):
    first = group.push(1)
    await held_in(group.replicas[0], "stage")
    second = group.push(2)
    assert [await group.coordinator.cancel(push.stamp) for push in (first, second)] == [False, True]
    group.replicas[0].held.clear()
    await first
    assert isinstance(await second, rollout.Cancelled)
    assert group.versions() == [[1], [1]]


@pytest.mark.parametrize("method", ["stage", "commit", "sleep", "wake", "prepare", "run"])
@with_group(max_batch_size=2)
async def test_a_death_in_any_verb_costs_only_that_replica_which_comes_back_up_to_date(group, method):
    doomed = group.replicas[1]
    doomed.faults[method] = ReplicaDied()
    await asyncio.gather(group.send("sleep", 1, False), group.push(1), group.send("wake"))
    parts = await group.generate(7)
    assert ([part.samples for part in parts], versions(parts)) == ([[0, 1], [2, 3], [4, 5], [6]], {1})
    assert doomed.dead
    await until(lambda: group.versions() == [[1], [1]] and not group.replicas[1].state.level)
    assert [one["restarts"] for one in (await group.send("status"))["replicas"]] == [0, 1]


@with_group(replicas=1, max_batch_size=2)
async def test_a_replacement_gets_the_overtaken_version_that_a_request_still_needs(group):
    begun = group.generate(4)
    await held_in(group.replicas[0], "run")
    await group.push(1, overtake=True)
    await group.replicas[0].kill()
    assert (versions(await begun), versions(await group.generate(1))) == ({0}, {1})
    assert group.versions() == [[1]]


@with_group(max_batch_size=2)
async def test_lost_inputs_are_prepared_again(group):
    group.replicas[0].faults["run"] = InputLost()
    assert samples(await group.generate(8)) == list(range(8))
    assert not group.replicas[0].faults


@with_group()
async def test_one_replicas_refusal_changes_none(group):
    group.replicas[1].faults["stage"] = UpdateError("no")
    with pytest.raises(UpdateError, match="no"):
        await group.push(1)
    assert (group.versions(), group.replicas[0].staged) == ([[0], [0]], {})

    await group.send("sleep", 1, False)
    group.replicas[1].faults["wake"] = MemoryError()
    with pytest.raises(MemoryError):
        await group.send("wake")
    assert [replica.state.level for replica in group.replicas.values()] == [1, 1]


@with_group()
async def test_a_replica_that_fails_to_commit_serves_nothing_until_it_has_caught_up(group):
    group.replicas[1].faults["commit"] = MemoryError()
    await group.push(1)
    assert {(part.version, part.replica) for part in await group.generate(4)} == {(1, 0)}
    await until(lambda: group.versions() == [[1], [1]])


@with_group(replicas=1)
async def test_a_replacement_is_logged(group, caplog):
    await group.replicas[0].kill()
    await group.generate(1)
    assert "replica 0 died, and is being replaced" in caplog.text


@with_group()
async def test_a_replica_that_catches_up_during_a_status_call_is_shown_as_it_then_is(group):
    slow, dead = group.replicas.values()
    dead.dead = True
    await until(lambda: group.replicas[1] is not dead)
    slow.held.add("status")
    status = group.send("status")
    await until(lambda: group.replicas[1].state.adapters and not group.replicas[1].state.level)
    await asyncio.sleep(0.01)
    slow.held.clear()
    shown = (await status)["replicas"][1]
    assert (shown["state"], shown["restarts"], list(shown["adapters"])) == ("awake", 1, ["policy"])


@with_group(replicas=1, max_batch_size=2, loaded=["turbo"])
async def test_a_replacement_goes_on_with_a_stack_whose_lower_adapter_was_overtaken(group):
    await group.send("push", published(3, name="style"), False, False, None)
    first = group.replicas[0]
    begun = group.generate(4, adapter={"turbo": 1, "style": 1, "policy": 1})
    await held_in(first, "run")
    await group.send("push", published(4, name="style"), False, True, None)
    group.held_by_all.add("run")
    await first.kill()
    await until(lambda: group.replicas[0] is not first and "run" in group.replicas[0].inside)
    assert group.versions() == [[3, 4, 0]]
    group.replicas[0].held.clear()
    assert samples(await begun) == list(range(4))
    await until(lambda: group.versions() == [[4, 0]])
