"""A failure names its seed, and `simulate(seed)` repeats it."""

import asyncio
import collections

import pytest

from rollout.cluster import replica_set
from rollout.cluster.health import ReplicaProcess
from rollout.cluster.replica_set import GroupTransaction
from rollout.cluster.sequencer import Sequencer
from rollout.runtime.scheduler import Scheduler
from rollout.runtime.updates import Deadline
from tests.support import fake_replicas
from tests.support.needs import soak_unless
from tests.support.simulation.promises import UNHEARD
from tests.support.simulation.schedule import simulate
from weightsync.weights.update import WeightsRefs

pytestmark = pytest.mark.slow


def ending(call):
    return "unheard" if call.outcome is UNHEARD else type(call.outcome).__name__ if call.failed else "done"


def test_three_hundred_schedules_keep_the_promises_and_meet_every_kind_of_ending():
    endings = collections.defaultdict(set)
    for seed in range(300):
        for call in simulate(seed):
            endings[call.verb].add(ending(call))
    for verb in ("generate", "update_lora", "update_weights", "sleep", "wake"):
        assert endings[verb] >= {"done", "unheard", "Cancelled", "Refusal"}, verb
    assert endings["generate"] >= {"EngineAsleep", "StaleVersion", "AdapterError"}
    assert "UpdateError" in endings["update_lora"] & endings["update_weights"]


@pytest.mark.parametrize("first", soak_unless(range(1000, 11_000, 1000), lambda first: first < 3000))
def test_a_thousand_more_schedules_keep_the_promises(first):
    for seed in range(first, first + 1000):
        assert simulate(seed)


def test_a_seed_fixes_the_whole_schedule():
    def story(seed):
        return [(call.verb, call.began, call.ended, ending(call)) for call in simulate(seed)]

    stories = [story(seed) for seed in range(20)]
    assert stories == [story(seed) for seed in range(20)]
    assert len(set(map(tuple, stories))) == 20


async def nothing(*_):
    pass


async def the_publishers_refs(store, source, timeout):
    return source


async def the_last_alone(replicas, update):
    return update


async def stopped(life):
    return "stopped"


async def however_long(transaction, answers):
    if answers:
        await asyncio.wait(answers)


def survivors_or_not(outcomes, real=replica_set._survivors_results):
    return real(outcomes) or [None]


PLANTED = {
    "a replica with other weights serves": (replica_set.Roster, "check_identity", lambda *_: None),
    "the group keeps no copy of its own": (fake_replicas.FakeStore, "keep", the_publishers_refs),
    "a refused checkpoint stays": (fake_replicas.FakeDraft, "withdraw", nothing),
    "a refused sleep is not undone": (replica_set, "_change_each", nothing),
    "a refused update stays staged": (GroupTransaction, "discard", nothing),
    "a replica that failed to commit goes on serving": (ReplicaProcess, "change", ReplicaProcess.call),
    "a wake that killed every replica succeeds": (replica_set, "_survivors_results", survivors_or_not),
    "a stopped replica is never noticed": (ReplicaProcess, "_watch", nothing),
    "a slow replica is killed": (ReplicaProcess, "_condition", stopped),
    "an update that timed out still stands": (Deadline, "enter", lambda *_: None),
    "a timeout does not bound the commit": (GroupTransaction, "_wait_until_deadline", however_long),
    "a running request loses its version": (Scheduler, "adapters_in_use", lambda _: set()),
    "calls take effect as they arrive": (Sequencer, "admit", nothing),
    "a late joiner gets only the last update of weights": (replica_set.ReplicaSet, "weights_after", the_last_alone),
    "weights are kept under the publisher's names": (WeightsRefs, "renamed", lambda refs, names: refs),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    monkeypatch.setattr(*PLANTED[fault])
    with pytest.raises(AssertionError, match=r"^seed \d+: "):
        list(map(simulate, range(300)))
