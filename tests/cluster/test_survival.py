"""How a group meets each kind of fault, on fake replicas, with the default timeouts and in virtual time."""

import asyncio

import pytest

import rollout
from rollout.backends.executor import IdentityMismatch
from rollout.cluster.protocols import ReplicaDied
from tests.support import virtual_time
from tests.support.fake_replicas import FakeGroup, published, until, with_group
from tests.support.virtual_time import now
from weightsync import UpdateError
from weightsync.on_ray.refs import StoreFull


async def served(group):
    """The version of a request's samples."""
    (version,) = {part.version for part in await group.generate(4)}
    return version


async def weights_served(group):
    """The version and the values that a request's samples have, on all the replicas."""
    await asyncio.sleep(5)
    parts = await group.generate(4)
    assert {part.replica for part in parts} == set(group.replicas)
    ((version, values),) = {(part.weights_version, part.weights) for part in parts}
    return version, {name.removeprefix("unet."): value for name, value in values}


def kill_all(group):
    for replica in group.replicas.values():
        replica.dead = True


def lose_the_groups_copies(group):
    for blob in group.store.kept:
        blob.lost = True


@with_group()
async def test_a_replacement_with_other_weights_never_serves_and_is_tried_again_later(group):
    group.base, group.replicas[1].dead = "newer", True
    await asyncio.sleep(5)
    assert await group.shown("state") == ["awake", "failed"]
    assert "other base weights for unet" in (await group.shown("error"))[1]
    assert {part.base for part in await group.generate(4)} == {"base"}
    with pytest.raises(IdentityMismatch):
        await group.send("add_replicas", 1, None, None)
    group.base = "base"
    await asyncio.sleep(305)
    assert (await group.shown("state"), group.rooms) == (["awake", "awake"], [[0, 1]])


def test_a_replacement_gets_the_starting_adapter_that_was_read_at_launch():
    async def scenario():
        group = FakeGroup(lora_path=published(0, "first"))
        await group.send("add_replicas", 1, None, None)
        group.lora_path = published(0, "overwritten")
        kill_all(group)
        return [(part.version, part.digest) for part in await group.generate(1)]

    assert virtual_time.run(scenario()) == [(None, "first")]


@pytest.mark.parametrize("verb", ["sleep", "wake"])
@with_group()
async def test_a_change_whose_caller_is_cancelled_is_made_whole(group, verb):
    await group.send("sleep", 1, False)
    group.replicas[1].held.add(verb)
    call = group.send("sleep", 2, False) if verb == "sleep" else group.send("wake")
    await until(lambda: verb in group.replicas[1].inside)
    call.cancel()
    group.replicas[1].held.clear()
    await asyncio.sleep(1)
    level = 2 if verb == "sleep" else 0
    assert ((await group.send("status"))["level"], await group.shown("level")) == (level, [level] * 2)


@with_group()
async def test_a_deeper_sleep_that_one_replica_refuses_leaves_all_at_their_level(group):
    await group.send("sleep", 1, False)
    group.replicas[1].faults["sleep"] = OSError("the disk is full")
    with pytest.raises(OSError, match="full"):
        await group.send("sleep", 2, False)
    assert ((await group.send("status"))["level"], await group.shown("level")) == (1, [1, 1])


@with_group()
async def test_a_wake_that_kills_the_replicas_fails_and_starts_no_crash_loop(group):
    await group.send("sleep", 2, False)
    for faults in (group.faults_of_all, *(replica.faults for replica in group.replicas.values())):
        faults["wake"] = ReplicaDied()
    with pytest.raises(RuntimeError, match="every replica died during wake"):
        await group.send("wake")
    await asyncio.sleep(600)
    assert (await group.shown("level"), await group.shown("restarts")) == ([2, 2], [2, 2])
    with pytest.raises(rollout.EngineAsleep):
        await group.generate(1)


@with_group(replicas=1)
async def test_a_replica_that_dies_whenever_it_catches_up_fails_and_the_group_can_still_sleep(group):
    group.faults_of_all["wake"] = ReplicaDied()
    kill_all(group)
    with pytest.raises(RuntimeError, match="no replica can serve: the replica died as it caught up"):
        await group.generate(1)
    assert await group.shown("state") == ["failed"]
    await group.send("sleep", 1, False)
    await asyncio.sleep(2)
    assert await group.shown("state") == ["asleep"]


@with_group()
async def test_a_version_outlives_its_publisher_and_every_replica(group):
    refs = published(1)
    await group.send("push", refs, False, False, None)
    refs.buffer.lost = True
    kill_all(group)
    assert await served(group) == 1


@with_group(checkpoints=True)
async def test_a_version_that_is_lost_all_the_same_comes_back_from_its_checkpoint(group):
    lose_the_groups_copies(group)
    kill_all(group)
    assert await served(group) == 0


@pytest.mark.parametrize(("remedy", "version"), [("same", 0), ("newer", 1), ("remove", None)])
@with_group()
async def test_with_no_checkpoint_the_next_push_mends_the_group(group, remedy, version):
    lose_the_groups_copies(group)
    kill_all(group)
    with pytest.raises(RuntimeError, match="the next push of 'policy' will mend the group: version 0 is lost"):
        await group.generate(1)
    await (group.send("remove_lora", "policy") if remedy == "remove" else group.push(version))
    assert await served(group) == version


@with_group()
async def test_a_replica_that_missed_some_weights_serves_nothing_until_it_has_their_sum(group):
    group.replicas[1].faults["commit"] = OSError("the disk is full")
    await group.push_weights(1, a=1, b=1)
    await group.push_weights(2, b=2)
    group.replicas[1].faults["commit"] = OSError("and again as it catches up")
    assert {part.replica for part in await group.generate(4)} == {0}
    assert (await weights_served(group), group.replicas[1].staged) == ((2, {"a": 1, "b": 2}), {})


@with_group(checkpoints=True)
async def test_a_lost_sum_of_weights_comes_back_from_its_checkpoint_to_be_added_to(group):
    await group.push_weights(1, a=1, b=1)
    lose_the_groups_copies(group)
    await group.push_weights(2, b=2)
    kill_all(group)
    assert await weights_served(group) == (2, {"a": 1, "b": 2})


@with_group()
async def test_with_no_checkpoint_a_lost_sum_is_mended_only_by_all_its_weights(group):
    await group.push_weights(1, a=1, b=1)
    group.store.kept[-1].lost = True
    with pytest.raises(UpdateError, match="the next push of all the weights that have been updated"):
        await group.push_weights(2, b=2)
    assert await weights_served(group) == (1, {"a": 1, "b": 1})
    kill_all(group)
    await group.push_weights(2, a=2, b=2)
    assert await weights_served(group) == (2, {"a": 2, "b": 2})


@with_group()
async def test_weights_that_there_is_no_room_to_sum_are_refused_for_that(group):
    await group.push_weights(1, a=1, b=1)
    group.store.faults["added"] = StoreFull("the store is full")
    with pytest.raises(UpdateError, match=r"^the store is full"):
        await group.push_weights(2, b=2)
    assert await weights_served(group) == (1, {"a": 1, "b": 1})


@pytest.mark.parametrize("step", ["keep", "draft", "publish"])
@with_group(checkpoints=True)
async def test_an_update_that_cannot_be_stored_displaces_nothing(group, step):
    group.store.faults[step] = UpdateError("no room")
    with pytest.raises(UpdateError, match="no room"):
        await group.push(1)
    assert (group.store.stored["policy"].version, group.versions(), await served(group)) == (0, [[0], [0]], 0)


@pytest.mark.parametrize(
    ("where", "why"), [("run", "calls before it"), ("stage", "not ready"), ("start", "not ready"), ("draft", "written")]
)
@with_group(replicas=1, checkpoints=True)
async def test_a_timeout_bounds_the_whole_of_a_push_which_then_never_stands(group, where, why):
    holds = (group.replicas[0].held, group.store.held, group.held_by_all)
    for held in holds:
        held.add(where)
    if where == "start":
        kill_all(group)
    before, start = group.generate(1) if where == "run" else asyncio.sleep(0), now()
    with pytest.raises(UpdateError, match=f"timed out after 2 s, and nothing has changed: .*{why}"):
        await group.push(1, timeout=2)
    assert now() - start == pytest.approx(2)
    for held in (*holds, group.replicas[0].held):
        held.clear()
    await before
    assert (await served(group), group.store.stored["policy"].version, group.replicas[0].staged) == (0, 0, {})


@with_group()
async def test_a_push_that_stands_is_acknowledged_by_its_timeout_though_a_replica_is_slow_to_commit(group):
    group.replicas[1].held.add("commit")
    start = now()
    assert (await group.push(1, timeout=2)).receipt.version == 1
    assert (now() - start, await served(group)) == (pytest.approx(2), 1)
    group.replicas[1].held.clear()


@pytest.mark.parametrize("seen", ["stopped", "idle", "nothing, as its node is silent too"])
@with_group()
async def test_a_silent_replica_shows_in_status_gets_no_work_and_is_replaced_within_a_minute(group, seen):
    silent, start = group.replicas[1], now()
    silent.stopped, silent.seen = True, seen
    silent.held |= {"condition"} if "node" in seen else set()
    await asyncio.sleep(12)
    assert await group.shown("state") == ["awake", "unresponsive"]
    assert {part.replica for part in await group.generate(4)} == {0}
    await group.push(1)
    await until(lambda: group.replicas[1] is not silent and group.versions() == [[1], [1]])
    assert now() - start < 60


@pytest.mark.parametrize("slowness", ["a long step", "a step that keeps Python's lock", "many steps"])
@with_group(replicas=1)
async def test_a_slow_replica_is_left_alone(group, slowness):
    slow = group.replicas[0]
    slow.held.add("run")
    pending = group.generate(1)
    await until(lambda: "run" in slow.inside)
    slow.stopped, slow.seen = "lock" in slowness, "computing"
    for _ in range(3 if slowness == "many steps" else 1):
        await asyncio.sleep(1700)
        slow.steps += 1
    slow.held.clear()
    slow.stopped = False
    await pending
    assert (slow.dead, slow.batches) == (False, [1])


@with_group(replicas=1)
async def test_a_long_load_is_left_alone_even_if_it_is_silent(group):
    group.held_by_all.add("start")
    first = group.replicas[0]
    kill_all(group)
    await until(lambda: group.replicas[0] is not first)
    await asyncio.sleep(1)
    loading = group.replicas[0]
    loading.stopped, loading.seen = True, "idle"
    await asyncio.sleep(1700)
    loading.held.clear()
    loading.stopped = False
    assert (await served(group), loading.dead) == (0, False)


@with_group(replicas=1)
async def test_a_step_that_never_ends_costs_its_replica_at_the_step_timeout(group, caplog):
    group.replicas[0].held.add("run")
    assert (await served(group), round(now(), -1)) == (0, 1800)
    assert "no progress for 1800 s" in caplog.text


@with_group(replicas=1)
async def test_a_replica_that_never_loads_fails_the_calls_that_wait_for_it(group):
    group.held_by_all.add("start")
    kill_all(group)
    with pytest.raises(TimeoutError, match="no replica came back within 1800 s"):
        await group.generate(1)


@with_group()
async def test_a_replica_too_busy_to_report_is_shown_with_the_adapter_that_it_has(group):
    group.replicas[0].held.add("status")
    await group.push(1)
    assert [adapters["policy"]["version"] for adapters in await group.shown("adapters")] == [1, 1]


@with_group()
async def test_a_call_that_never_arrives_holds_up_its_callers_next_ones_for_ten_seconds(group):
    group.stamp()
    start = now()
    pushed, version = await asyncio.gather(group.push(1), served(group))
    assert (pushed.receipt.version, version, round(now() - start)) == (1, 1, 10)


@pytest.mark.parametrize("verb", ["generate", "push", "sleep"])
@with_group(replicas=1)
async def test_a_call_whose_only_replica_finds_no_room_is_served_by_one_that_is_added(group, verb):
    group.held_by_all |= {"pulse", "start"}
    kill_all(group)
    await asyncio.sleep(35)
    assert (await group.shown("state"), "no room" in (await group.shown("error"))[0]) == (["restarting"], True)
    call = {"generate": lambda: group.generate(1), "push": lambda: group.push(1)}.get(
        verb, lambda: group.send("sleep", 1, False)
    )()
    await asyncio.sleep(5)
    group.held_by_all.clear()
    async with asyncio.timeout(5):
        await asyncio.gather(group.send("add_replicas", 1, None, None), call)
    assert await group.shown("state") == ["restarting", "asleep" if verb == "sleep" else "awake"]
    assert group.versions()[1] == [int(verb == "push")]


@pytest.mark.parametrize(("timeout", "seconds"), [(2, 2), (None, 1800)])
@with_group(checkpoints=True)
async def test_a_disk_that_hangs_fails_the_push_and_holds_up_nothing_else(group, timeout, seconds):
    group.store.held.add("draft")
    began = now()
    with pytest.raises(UpdateError, match=r"nothing has changed.*checkpoint"):
        await group.push(1, timeout=timeout)
    assert (await served(group), now() - began) == (0, pytest.approx(seconds, abs=0.5))
