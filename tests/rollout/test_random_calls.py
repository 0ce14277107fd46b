"""Features in combination: seeded sequences of calls, and the planted faults that they must catch."""

import pytest

import rollout
from rollout.backends.diffusers.prompt_cache import PromptCache
from rollout.backends.diffusers.shortcuts import Shortcuts
from rollout.result import base_weights
from rollout.runtime.scheduler import Scheduler
from tests.support.needs import soak_unless
from tests.support.random_calls import Run
from weightsync.receiver import Receiver
from weightsync.versions import Versions

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*same digest", "ignore:Already found a `peft")]
MODELS = ("ddpm", "sd", "sdxl", "sd35", "flux", "qwen", "wan22")
SEARCHED = range(30)


@pytest.mark.parametrize("seed", soak_unless(range(60), lambda seed: seed < 2))
def test_any_sequence_of_calls_gives_what_a_new_engine_and_peft_give(seed, tmp_path):
    assert Run(seed, tmp_path, models=MODELS).go(rounds=5)["rollouts"]


@pytest.mark.parametrize("seed", soak_unless(SEARCHED, lambda seed: seed == 0))
def test_the_sequences_that_search_for_planted_faults_pass_without_them(seed, tmp_path):
    assert Run(seed, tmp_path, models=["sd"]).go(rounds=5)["rollouts"]


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(100, 112))
def test_on_a_device_too(device, seed, tmp_path):
    assert Run(seed, tmp_path, device=device).go(rounds=5)["rollouts"]


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(200, 204))
def test_in_a_group_too(ray, seed, tmp_path):
    assert Run(seed, tmp_path, replicas=2).go(rounds=6)["rollouts"]


def overtakes_everything(scheduler, barrier, add=Scheduler._add_barrier):
    if barrier.overtakes:
        scheduler._count_barriers(1)
        adapters = [at for at, one in enumerate(scheduler._queue, 1) if getattr(one, "adapter", None) in ADAPTERS]
        scheduler._insert(max(adapters, default=0), [barrier])
    else:
        add(scheduler, barrier)


def ignores_the_encoders(cache, pipeline, encoders, real=PromptCache.for_request):
    return real(cache, pipeline, None)


def in_sorted_order(receiver, scales, real=Receiver.activate):
    real(receiver, dict(sorted(scales.items(), key=lambda entry: entry[0].name)))


ADAPTERS = ("policy", "ema", "style")
PLANTED = {
    "a stale base": (base_weights, "with_digests", lambda base, digests: base),
    "a stale prompt": (PromptCache, "for_request", ignores_the_encoders),
    "stale folded weights": (Shortcuts, "follow", lambda shortcuts, adapters: None),
    "copies taken from a running batch": (Shortcuts, "release_if_idle", Shortcuts.release),
    "an adapter ahead of its weights": (Scheduler, "_add_barrier", overtakes_everything),
    "an abandoned adapter": (Versions, "abandoned_by", lambda versions, pushed: []),
    "a stack in another order": (Receiver, "activate", in_sorted_order),
}


@pytest.mark.parametrize("fault", soak_unless(PLANTED, "a stale base".__eq__))
def test_a_planted_fault_is_caught(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(*PLANTED[fault])

    def many_runs():
        for seed in SEARCHED:
            Run(seed, tmp_path / str(seed), models=["sd"]).go(rounds=5)

    with pytest.raises((AssertionError, rollout.ReplayMismatch)) as caught:
        many_runs()
    print(f"{caught.value!s:.200}, within {len(list(tmp_path.iterdir()))} seeds")
