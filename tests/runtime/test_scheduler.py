"""The scheduler's decisions, with no model, thread or tensor. A batch's result is its samples and its version."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lora
import rollout
from rollout.runtime import limits
from rollout.runtime.job import Barrier, BatchTask, Job, PrepareTask
from rollout.runtime.scheduler import ATTEMPTS, Scheduler
from rollout.runtime.state import State
from rollout.runtime.work import BatchPlan, GenerateCall
from weightsync import Receipt


class Asked:
    def __init__(self, size, wait=0.0, **fields):
        call = GenerateCall.of(rollout.Request(group_size=size, **{"steps": 2, "seed": 0} | fields), None)
        self.size, self.parts, self.ends = size, [], []
        self.job = Job(dataclasses.replace(call, wait=wait), self.parts.append, self.ends.append)

    @property
    def samples(self):
        return [sample for samples, _ in self.parts for sample in samples]

    @property
    def versions(self):
        return {version for _, version in self.parts}


class Bench:
    """A scheduler, driven by hand."""

    def __init__(self, most=4, mergeable=False, replicas=1):
        self.state = State()
        self.state.record(Receipt("policy", 0, "0", 1), ())
        self.scheduler = Scheduler(self.state, most)
        self.scheduler.replicas = replicas
        self.plan = BatchPlan({0: "kind"}, most, mergeable)
        self.sizes = []

    def ask(self, size, **fields):
        asked = Asked(size, **fields)
        self.scheduler.add(asked.job)
        return asked

    def change(self, action, adapter=None, overtakes=False):
        barrier = Barrier(action, lambda result: None, lambda reason: None, adapter, overtakes)
        self.scheduler.add(barrier)
        return barrier

    def push(self, version, overtakes=False, name="policy"):
        receipt = Receipt(name, version, str(version), 1)
        return self.change(lambda: self.state.record(receipt, self.scheduler.adapters_in_use()), name, overtakes)

    def level(self, level):
        return self.change(lambda: setattr(self.state, "level", level))

    def barriers(self):
        for receipt in self.scheduler.unneeded_adapters():
            self.state.release(receipt)
        while barrier := self.scheduler.next_barrier():
            barrier.action()
            self.scheduler.end_barrier()

    def finish(self, task):
        if isinstance(task, PrepareTask):
            return self.scheduler.prepared(task, self.plan, {0: "inputs"})
        adapter = task.work.stack.last
        assert task.abandoned or set(task.work.stack.receipts) <= set(self.state.held())
        self.sizes.append(sum(len(rows.samples) for rows in task.work.rows))
        self.scheduler.finished(task, [(list(rows.samples), adapter and adapter.version) for rows in task.work.rows])

    def batch(self, executors=1):
        """The next one, left running."""
        while isinstance(task := self.scheduler.next_task(executors), PrepareTask):
            self.finish(task)
        return task

    def drain(self):
        while True:
            self.barriers()
            task = self.scheduler.next_task()
            if task is None:
                self.barriers()
                assert self.scheduler.idle
                return
            self.finish(task)


def test_batches_that_finish_out_of_order_are_delivered_in_order_and_no_later():
    bench = Bench(most=2, replicas=3)
    asked = bench.ask(6)
    first, second, third = (bench.batch(3) for _ in range(3))
    bench.finish(second)
    assert asked.samples == []
    bench.finish(first)
    assert (asked.samples, asked.ends) == ([0, 1, 2, 3], [])
    bench.finish(third)
    assert (asked.samples, asked.ends) == ([0, 1, 2, 3, 4, 5], [None])


@pytest.mark.parametrize(("overtakes", "versions"), [(False, [{0}, {0}, {1}]), (True, [{0}, {1}, {1}])])
def test_a_push_overtakes_only_if_asked_and_only_what_has_not_begun(overtakes, versions):
    bench = Bench()
    begun, queued = bench.ask(8), bench.ask(8)
    running = bench.batch()
    bench.push(1, overtakes)
    later = bench.ask(8)
    bench.barriers()
    assert [receipt.version for receipt in bench.state.held()] == ([0, 1] if overtakes else [0])
    bench.finish(running)
    bench.drain()
    assert [one.versions for one in (begun, queued, later)] == versions
    assert [receipt.version for receipt in bench.state.held()] == [1]


@pytest.mark.parametrize("earlier", ["policy", "turbo"])
def test_pushes_never_pass_each_other(earlier):
    bench = Bench()
    first = bench.ask(1)
    bench.push(1, name=earlier)
    second = bench.ask(1)
    bench.push(2, overtakes=True)
    bench.drain()
    assert (first.versions, second.versions, bench.state.adapters["policy"].version) == ({0}, {2}, 2)


@pytest.mark.parametrize(("mergeable", "sizes"), [(True, [8] * 4), (False, [1] * 32)])
def test_small_requests_fill_batches_only_where_bits_do_not_depend_on_the_batch(mergeable, sizes):
    bench = Bench(most=8, mergeable=mergeable)
    asked = [bench.ask(1, seed=seed) for seed in range(32)]
    bench.drain()
    assert bench.sizes == sizes
    assert all((one.samples, one.ends) == ([0], [None]) for one in asked)


@pytest.mark.parametrize("other", [{"steps": 3}, {"lora_scale": 0.5}, {"adapter": None}, {"height": 64}])
def test_unlike_requests_share_no_batch_and_do_not_part_like_ones(other):
    bench = Bench(mergeable=True)
    for fields in ({}, other, {}, other, {}):
        bench.ask(1, **fields)
    bench.drain()
    assert bench.sizes == [3, 2]


def test_no_batch_is_filled_from_beyond_a_barrier():
    bench = Bench(mergeable=True)
    bench.ask(1)
    bench.level(1)
    after = bench.ask(1)
    bench.drain()
    assert (bench.sizes, type(after.ends[0])) == ([1], rollout.EngineAsleep)


def test_one_executor_leaves_the_others_their_part_of_small_requests():
    bench = Bench(most=8, mergeable=True, replicas=2)
    for _ in range(8):
        bench.ask(1)
    assert [len(bench.batch(2).pieces) for _ in range(2)] == [4, 4]


def test_the_error_of_a_shared_batch_goes_to_the_request_that_fails_alone():
    bench, error = Bench(mergeable=True), ValueError()
    asked = [bench.ask(1) for _ in range(3)]
    while task := bench.batch():
        bench.scheduler.failed(task, error) if asked[1].job in task.jobs else bench.finish(task)
    assert [one.ends for one in asked] == [[None], [error], [None]]


def test_a_cancelled_request_ends_when_its_executor_stops_and_at_once_if_that_goes_on_for_others():
    bench, reason = Bench(mergeable=True), rollout.Cancelled()
    one, other = bench.ask(1), bench.ask(1)
    task = bench.batch()
    assert bench.scheduler.cancel(one.job, reason)
    assert (one.ends, task.abandoned) == ([reason], False)
    assert bench.scheduler.cancel(other.job, reason)
    assert (other.ends, task.abandoned) == ([], True)
    bench.scheduler.failed(task, rollout.Cancelled())
    assert (other.ends, bench.scheduler.idle, bench.scheduler.cancel(other.job, reason)) == ([reason], True, False)


def test_work_that_keeps_killing_its_executor_fails():
    bench = Bench()
    asked = bench.ask(8)
    for _ in range(ATTEMPTS):
        assert not asked.ends
        task = bench.batch()
        assert list(task.work.rows[0].samples) == [0, 1, 2, 3]
        bench.scheduler.lost(task)
    assert f"{ATTEMPTS} times" in str(asked.ends[0])


def test_a_patient_request_holds_nothing_up_and_misses_no_wake():
    bench = Bench()
    bench.level(1)
    patient, hopeless = bench.ask(1, wait=60), bench.ask(1, wait=60, min_version=5)
    bench.level(0)
    bench.level(1)
    bench.drain()
    assert (patient.ends, bench.state.level, bench.scheduler.describe()["queue_depth"]) == ([None], 1, 1)
    bench.scheduler.expire(hopeless.job)
    assert "waited 60 s" in str(hopeless.ends[0])


def test_a_full_queue_refuses_requests_and_still_takes_a_push():
    bench, call = Bench(), Asked(1).job.call
    for _ in range(limits.QUEUE):
        bench.scheduler.add(Job(call, print, pytest.fail))
    assert "the queue is full" in str(bench.ask(1).ends[0])
    bench.push(1, overtakes=True)
    bench.barriers()
    assert bench.state.adapters["policy"].version == 1


EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["ask"] * 3 + ["start", "finish"] * 5 + ["push", "overtake", "cancel", "lose", "lose inputs"]),
        st.integers(0, 8),
    ),
    min_size=20,
    max_size=120,
)


@settings(max_examples=300)
@given(EVENTS, st.sampled_from([None, 1, 3]), st.booleans(), st.integers(1, 3))
def test_whatever_happens_each_request_ends_once_with_its_samples_in_order_on_one_version(
    events, most, mergeable, replicas
):
    bench, asked, running, version, cancelled = Bench(most, mergeable, replicas), [], [], 0, []
    for event, number in events:
        if event == "ask":
            asked.append((bench.ask(number + 1, steps=2 + number % 2), version))
        elif event in ("push", "overtake"):
            version += 1
            bench.push(version, event == "overtake")
        elif event == "cancel" and asked:
            cancelled.append(asked[number % len(asked)][0])
            bench.scheduler.cancel(cancelled[-1].job, rollout.Cancelled())
        elif event == "start" and len(running) < replicas:
            running += filter(None, [bench.scheduler.next_task(replicas)])
        elif event == "finish" and running:
            bench.finish(running.pop(number % len(running)))
        elif event.startswith("lose") and running:
            task = running.pop(number % len(running))
            bench.scheduler.lost(task, inputs_too=event != "lose" and isinstance(task, BatchTask))
        bench.barriers()
    for task in running:
        bench.finish(task)
    bench.drain()

    overtaken = any(event == "overtake" for event, _ in events)
    for one, pushed_before in asked:
        (end,) = one.ends
        assert end is None or one in cancelled or f"{ATTEMPTS} times" in str(end)
        assert one.samples == list(range(len(one.samples) if end else one.size))
        assert len(one.versions) <= 1
        assert all(got >= pushed_before if overtaken else got == pushed_before for got in one.versions)
    assert not most or max(bench.sizes, default=0) <= most
    assert [receipt.version for receipt in bench.state.held()] == [version]


def stacked(**options):
    bench = Bench(**options)
    bench.state.record(Receipt("turbo", 5, "5", 1), ())
    return bench


def test_every_entry_of_a_stack_is_fixed_when_it_begins_and_held_until_it_ends():
    bench = stacked()
    for _ in range(2):
        bench.ask(8, adapter={"turbo": 2, "policy": 1}, lora_scale=0.5)
    tasks = [bench.batch()]
    bench.push(6, overtakes=True, name="turbo")
    bench.push(1, overtakes=True)
    held = []
    for _ in range(3):
        bench.barriers()
        held.append([receipt.version for receipt in bench.state.retired])
        bench.finish(tasks[-1])
        tasks.append(bench.batch())
    applied = [[(receipt.version, scale) for receipt, scale in task.work.stack.entries] for task in tasks]
    assert applied == [[(5, 1), (0, 0.5)]] * 2 + [[(6, 1), (1, 0.5)]] * 2
    assert held == [[5, 0], [5, 0], []]


@pytest.mark.parametrize(
    ("other", "sizes"),
    [
        ({"adapter": {"turbo": 2, "policy": 2}, "lora_scale": 0.5}, [2]),
        ({"adapter": {"policy": 1, "turbo": 1}}, [1, 1]),
        ({"adapter": {"turbo": 2, "policy": 1}}, [1, 1]),
        ({}, [1, 1]),
    ],
)
def test_only_equal_stacks_share_a_batch(other, sizes):
    bench = stacked(mergeable=True)
    bench.ask(1, adapter={"turbo": 1, "policy": 1})
    bench.ask(1, **other)
    bench.drain()
    assert bench.sizes == sizes


def test_a_stack_needs_all_its_names_and_only_the_last_ones_version():
    bench = stacked()
    stale = bench.ask(1, adapter={"turbo": 1, "policy": 1}, min_version=5)
    fresh = bench.ask(1, adapter={"policy": 1, "turbo": 1}, min_version=5)
    bench.change(lambda: bench.state.adapters.pop("turbo"), "turbo")
    late = bench.ask(1, adapter={"turbo": 1, "policy": 1})
    bench.drain()
    assert [type(one.ends[0]) for one in (stale, fresh, late)] == [rollout.StaleVersion, type(None), lora.AdapterError]


@pytest.mark.parametrize(("version", "abandoned"), [(0, False), (3, True), (4, True), (500, True)])
def test_a_rewind_of_the_policy_stops_what_followed_it_until_that_is_pushed_again(version, abandoned):
    bench = Bench()
    bench.push(6)
    bench.push(version, name="ema")
    bench.push(3)
    before = bench.ask(1, adapter="ema")
    bench.push(3, name="ema")
    after = bench.ask(1, adapter="ema")
    bench.drain()
    assert isinstance(before.ends[0], rollout.StaleVersion) == abandoned
    assert after.versions == {3}
