"""Real signals, kills and cancels, on one node."""

import asyncio
import functools
import math
import os
import shutil
import threading
import time

import psutil
import pytest

import rollout
import weightsync
from rollout.cli.main import main
from rollout.cluster.on_ray.store import RayStore
from tests.support import engines, tiny, workers
from tests.support.cluster import coordinator_pid, ended, eventually, healthy, kill, of_each, waiting
from tests.support.engines import adapter, request, same
from weightsync.checkpoints import adapters

pytestmark = pytest.mark.filterwarnings("ignore:.*same digest")
ASK = request("ddpm", group_size=4)
STALL_SECONDS = 6


def update(version, seed=0):
    return weightsync.pack(adapter("ddpm", seed), version=version)


@pytest.fixture(scope="module")
def pair(ray, controls):
    make = functools.partial(workers.controlled, controls)
    with rollout.launch(make, replicas=2, max_batch_size=2, stall_timeout=STALL_SECONDS) as group:
        yield group


@pytest.fixture
def group(healthy_pair):
    healthy_pair.update_lora(update(1), rewind=True)
    healthy_pair.wake()
    return healthy_pair


@pytest.fixture(scope="module")
def expected():
    return engines.engine("ddpm", 1, max_batch_size=2).generate(ASK)


@pytest.mark.parametrize(("verb", "state"), [("sleep", "asleep"), ("wake", "awake")])
def test_a_change_whose_callers_task_is_cancelled_is_made_on_all(ray, group, controls, verb, state):
    if verb == "wake":
        group.sleep()
    (hold := controls / f"hold-{verb}").touch()
    task = ray.remote(num_cpus=0)(lambda engine: getattr(engine, verb)()).remote(group)
    waiting(controls, 2)
    ray.cancel(task)
    with pytest.raises(ray.exceptions.TaskCancelledError):
        ray.get(task)
    hold.unlink()
    group.update_lora(update(2))  # it follows that change
    assert [group.status()["state"], *of_each(group, "state")] == [state] * 3


def test_a_deeper_sleep_that_one_replica_refuses_changes_none(group, controls, expected):
    group.sleep(1)
    (controls / f"full-sleep-{of_each(group, 'pid')[1]}").touch()
    with pytest.raises(RuntimeError, match="No space"):
        group.sleep(2)
    assert [group.status()["level"], *of_each(group, "level")] == [1] * 3
    group.wake()
    assert same(group.generate(ASK), expected)


def test_an_error_that_cannot_be_pickled_reaches_the_caller_and_costs_no_replica(group, controls):
    pids = of_each(group, "pid")
    (controls / "fussy").touch()
    with pytest.raises(workers.Fussy) as raised:
        group.generate(request("ddpm"))
    assert (str(raised.value), raised.value.code) == ("the kernel failed with code 7", 7)
    assert "in denoising" in raised.value.__notes__[-1]
    assert of_each(group, "pid") == pids


def test_an_error_that_is_not_an_exception_reaches_the_caller(group, controls, expected):
    (controls / "cancelled").touch()
    with pytest.raises(asyncio.CancelledError, match="inside the model"):
        group.submit.generate(request("ddpm")).result(timeout=30)
    assert same(group.generate(ASK), expected)


def test_nan_is_no_number_of_seconds(group):
    with pytest.raises(ValueError, match="wait must be"):
        group.generate(ASK, wait=math.nan)
    for option in ("placement_timeout", "start_timeout", "stall_timeout", "step_timeout"):
        with pytest.raises(ValueError, match=f"{option} must be"):
            rollout.launch("unread", **{option: math.nan})


@pytest.mark.soak
def test_a_replica_that_is_silent_as_it_computes_is_left_alone(group, controls, expected):
    pids = of_each(group, "pid")
    (controls / f"spin-{pids[0]}").write_text(str(2.5 * STALL_SECONDS))
    pending = group.submit.generate(ASK)
    eventually(lambda: of_each(group, "state")[0] == "unresponsive")
    assert same(pending.result(), expected)
    eventually(lambda: of_each(group, "pid") == pids, 10)


def test_a_stopped_replica_shows_holds_up_no_timeout_and_is_replaced(group, expected, capsys):
    pid, restarts = of_each(group, "pid")[1], of_each(group, "restarts")
    psutil.Process(pid).suspend()
    with pytest.raises(weightsync.UpdateError, match="timed out after 1 s, and nothing has changed"):
        group.update_lora(update(2, seed=1), timeout=1)
    eventually(lambda: of_each(group, "state")[1] == "unresponsive", 10)
    assert main(["status", group.name]) == 0
    assert f"process {pid} has not answered" in capsys.readouterr().out
    assert same(group.generate(ASK), expected)
    eventually(lambda: ended(pid), 60)
    assert [one["adapters"]["policy"]["version"] for one in healthy(group)["replicas"]] == [1, 1]
    assert of_each(group, "restarts") == [restarts[0], restarts[1] + 1]


def test_an_unusable_device_costs_its_replica_and_not_the_request(group, controls, expected):
    pid = of_each(group, "pid")[0]
    (controls / f"sticky-{pid}").touch()
    assert same(group.generate(ASK), expected)
    eventually(lambda: ended(pid), 30)


def test_a_timeout_holds_even_if_the_coordinator_has_stopped(ray, group, monkeypatch):
    monkeypatch.setattr(rollout.cluster.on_ray.transport, "_GRACE_SECONDS", 1)
    pids, coordinator = of_each(group, "pid"), psutil.Process(coordinator_pid(ray, group))
    coordinator.suspend()
    try:
        with pytest.raises(weightsync.UpdateError, match="no word from the group's coordinator"):
            group.update_lora(update(2), timeout=1)
        time.sleep(STALL_SECONDS)
    finally:
        coordinator.resume()
    assert group.update_lora(update(3)).version == 3
    assert of_each(group, "pid") == pids  # its own pause is held against no replica


@pytest.mark.soak
def test_a_wake_that_kills_the_replica_fails_and_leaves_the_group_asleep(ray, tmp_path):
    with rollout.launch(functools.partial(workers.controlled, tmp_path), asleep=True) as group:
        (tmp_path / "die-wake").touch()
        with pytest.raises(RuntimeError, match="every replica died during wake"):
            group.wake()
        with pytest.raises(rollout.EngineAsleep):
            group.generate(ASK)
        assert [(one["state"], one["restarts"]) for one in healthy(group)["replicas"]] == [("asleep", 2)]
        (tmp_path / "die-wake").unlink()
        group.wake()
        assert len(group.generate(ASK)) == 4


@pytest.mark.soak
def test_a_replacement_has_the_weights_and_the_adapter_of_the_launch_or_does_not_serve(ray, tmp_path):
    (pipeline := tiny.make("ddpm")).save_pretrained(model := tmp_path / "model")
    adapter("ddpm").save(latest := tmp_path / "latest")
    with rollout.launch(model, lora_path=latest) as group:
        before = group.generate(ASK)
        adapter("ddpm", 1).save(latest)
        model.rename(tmp_path / "launched")
        pipeline.unet.conv_out.bias.data[0] += 1e-3
        pipeline.save_pretrained(model)
        kill(of_each(group, "pid")[0])
        eventually(lambda: of_each(group, "state") == ["failed"])
        assert "other base weights for unet" in of_each(group, "error")[0]

        shutil.rmtree(model)
        os.rename(tmp_path / "launched", model)
        after = group.generate(ASK)
    assert same(after, before)
    assert (after.digest, after.base) == (adapter("ddpm").digest, before.base)


@pytest.mark.soak
def test_a_removed_placement_group_fails_its_replica_and_another_can_be_added(ray):
    room = ray.util.placement_group([{"memory": 1 << 20}])
    with rollout.launch(engines.factory("ddpm"), placement_group=room, gpus_per_replica=0) as group:
        group.update_lora(update(1))
        ray.util.remove_placement_group(room)
        eventually(lambda: of_each(group, "state") == ["failed"])
        with pytest.raises(RuntimeError, match="placement group has been removed"):
            group.generate(ASK)
        group.add_replicas()
        assert group.generate(ASK).version == 1


def test_a_checkpoint_that_was_given_up_is_withdrawn_before_the_next_is_written(ray, tmp_path, monkeypatch):
    entered, disk_is_back = threading.Event(), threading.Event()
    monkeypatch.setattr(adapters, "flush", lambda path: entered.set() or disk_is_back.wait())
    store = RayStore("launcher", adapters.Checkpoints(tmp_path), False)

    async def scenario():
        first = asyncio.ensure_future(store.draft(update(1).published()))
        await asyncio.to_thread(entered.wait)
        first.cancel()
        second = asyncio.ensure_future(store.draft(update(2).published()))
        await asyncio.sleep(0.2)
        disk_is_back.set()
        await (await second).publish()
        await store.close()

    asyncio.run(scenario())
    assert [path.name[:9] for path in tmp_path.glob("*/*")] == ["v00000002"] * 2
