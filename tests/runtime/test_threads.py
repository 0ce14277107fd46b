"""The engine's thread changes nothing that a program could count on without one."""

import gc
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import torch

import rollout
import weightsync
from tests.support import devices, engines, tiny
from tests.support.cluster import eventually
from tests.support.engines import request, same
from tests.support.watched import Watched

ASK = request("ddpm")


def test_a_dropped_engine_finishes_its_work_and_is_freed_with_its_thread():
    pipeline, threads = tiny.make("ddpm"), set(threading.enumerate())
    engine, model = rollout.Engine(pipeline, device="cpu"), weakref.ref(pipeline.unet)
    pending, stream = engine.submit.generate(ASK), engine.stream(ASK)
    (thread,) = (one for one in set(threading.enumerate()) - threads if one.name == "lorasync")
    del engine, pipeline
    assert same(pending.result(), next(stream))
    eventually(lambda: gc.collect() >= 0 and model() is None and not thread.is_alive(), 30)


def test_a_blocking_call_on_an_idle_engine_runs_on_the_callers_thread():
    watched, seen = Watched(), set()
    watched.on_call = lambda _: seen.add(threading.current_thread())
    watched.engine.generate(ASK)
    assert seen == {threading.current_thread()}


def test_the_engines_thread_takes_the_callers_thread_count_and_neither_takes_its_modes():
    watched, seen, threads = Watched(), set(), torch.get_num_threads()
    expected = watched.engine.submit.generate(ASK).result()
    with torch.autocast("cpu"), torch.inference_mode():
        assert same(watched.engine.generate(ASK), expected)
    watched.on_call = lambda _: seen.add(torch.get_num_threads())
    try:
        torch.set_num_threads(threads + 1)
        watched.engine.submit.generate(ASK).result()
    finally:
        torch.set_num_threads(threads)
    watched.engine.wake()
    assert (seen, torch.get_num_threads()) == ({threads + 1}, threads)


def test_an_engine_computes_with_its_own_device_current_and_leaves_the_callers(sim):
    seen = []
    with devices.sim().new_process():
        torch.accelerator.set_device_index(2)
        watched = Watched(device="sim:1")
        watched.on_call = lambda _: seen.append(torch.accelerator.current_device_index())
        watched.engine.submit.generate(ASK).result()
        watched.engine.generate(ASK)
        watched.engine.close()
        assert (seen, devices.sim().contexts(), torch.accelerator.current_device_index()) == ([1] * 8, {1, 2}, 2)


@pytest.mark.parametrize("offload", ["none", "layerwise"])
def test_an_engine_touches_no_card_while_it_starts_asleep_and_then_only_its_own(sim, offload, tmp_path):
    gc.collect()
    with devices.sim().caching(), devices.sim().new_process():
        with engines.engine("ddpm", device="sim:1", asleep=True, offload=offload, sleep_dir=tmp_path) as engine:
            engine.sleep(2)
            engine.status()
            assert devices.sim().contexts() == set()
            engine.wake()
            engine.update_lora(weightsync.pack(engines.adapter("ddpm"), version=0))
            engine.generate(ASK)
            engine.update_weights(weightsync.pack_weights({"conv_out.bias": torch.ones(3)}, version=0))
            engine.sleep()
            engine.sleep(release_lora=True)
        del engine
        gc.collect()
        assert (devices.sim().contexts(), torch.accelerator.current_device_index()) == ({1}, 0)


def test_calls_from_many_threads_are_each_whole():
    engine, made = engines.engine("ddpm", 0, max_batch_size=3, batch_invariant=True), {}
    asks = [request("ddpm", seed=seed, steps=2) for seed in range(8)]

    def work(ask):
        made[ask.seed] = engine.generate(ask)
        engine.status()

    threads = [threading.Thread(target=work, args=(ask,)) for ask in asks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(same(made[ask.seed], engine.generate(ask)) for ask in asks)


def test_closing_cancels_what_is_left():
    watched = Watched()
    running = watched.pause_in(1, lambda: watched.engine.submit.generate(ASK))
    queued = watched.engine.stream(ASK)
    closing = threading.Thread(target=watched.engine.close)
    closing.start()
    with pytest.raises(rollout.Cancelled, match="closed"):
        next(queued)
    watched.resume()
    closing.join()
    with pytest.raises(rollout.Cancelled, match="closed"):
        running.result(timeout=0)
    assert len(watched.calls) == 1


def test_a_call_from_inside_the_engines_own_work_is_refused_rather_than_hang():
    watched = Watched()
    watched.on_call = lambda _: watched.engine.sleep()
    with pytest.raises(RuntimeError, match="use submit"):
        watched.engine.generate(ASK)


PROGRAM = """
import os, signal, time
import rollout
import weightsync
from tests.support.engines import request, same
from tests.support.watched import Watched

watched = Watched()
engine, short, endless = watched.engine, request("ddpm"), request("ddpm", steps=1000, group_size=64)
expected = engine.generate(short)

def interrupted(verb):
    due = len(watched.calls) + 3
    watched.on_call = lambda _: len(watched.calls) == due and os.kill(os.getpid(), signal.SIGINT)
    try:
        verb()
    except KeyboardInterrupt:
        return True

for verb in (
    lambda: engine.generate(endless),
    lambda: engine.generate(endless, progress=True),
    lambda: list(engine.stream(endless)),
):
    print(interrupted(verb), same(engine.generate(short), expected), len(watched.calls) < 500)

def sleep_behind_a_request():
    running.append(engine.submit.generate(endless))
    engine.sleep()

running = []
print(interrupted(sleep_behind_a_request), running[0].cancel(), same(engine.generate(short), expected))
watched.pause_in(1, lambda: engine.submit.generate(request("ddpm", steps=1000, group_size=256)))
watched.resume()
"""


@pytest.mark.slow
def test_ctrl_c_cancels_a_blocking_verb_and_a_program_ends_with_work_in_hand():
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (background jobs ignore it)
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, preexec_fn=restore)
    assert (done.stdout.splitlines(), done.returncode) == (["True True True"] * 4, 0), done.stderr
