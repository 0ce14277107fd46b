import random
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import rollout
import weightsync
from rollout.result.rollout import samples_of
from tests.support import engines, workers
from tests.support.cluster import ended, eventually, healthy, kill
from tests.support.engines import adapter, request, same


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore:.*same digest")
def test_two_hundred_cycles_with_replicas_and_publishers_killed(ray):
    dice, publisher_class = random.Random(0), ray.remote(num_cpus=0)(workers.Publisher)
    replica_kills = dict(zip(dice.sample(range(200), 8), ["update", "wake", "generate", "sleep"] * 2, strict=True))
    publisher_kills = dict(zip(dice.sample(range(200), 4), ["before", "after"] * 2, strict=True))
    publisher, fresh, killed = publisher_class.remote(), engines.engine("ddpm", max_batch_size=2), 0

    with rollout.launch(engines.factory("ddpm"), replicas=2, max_batch_size=2, threads=1) as group:

        def run(version, phase, send):
            """The kill lands somewhere around the call: before, during or just after."""
            nonlocal killed
            if replica_kills.get(version) != phase:
                return send().result()
            victims = dice.sample([one["pid"] for one in healthy(group)["replicas"]], 2 if killed == 3 else 1)
            killed += len(victims)
            timer = threading.Timer(dice.random() * 0.01, lambda: [kill(pid) for pid in victims])
            timer.start()
            result = send().result()
            timer.join()
            eventually(lambda: sum(one["restarts"] for one in group.status()["replicas"]) == killed)
            return result

        for version in range(200):
            current = adapter("ddpm", version % 7, r=128 if version % 3 else 4)
            published, pid = ray.get(publisher.publish.remote(current, version))
            if publisher_kills.get(version) == "before":
                kill(pid)
                publisher = publisher_class.remote()
                try:
                    group.update_lora(published, timeout=5)
                except weightsync.UpdateError:
                    assert group.status()["adapters"]["policy"]["version"] == version - 1
                published, pid = ray.get(publisher.publish.remote(current, version))
            run(version, "update", lambda: group.submit.update_lora(published))  # noqa: B023
            if publisher_kills.get(version) == "after":
                kill(pid)
                publisher = publisher_class.remote()
            run(version, "wake", group.submit.wake)
            ask = request("ddpm", group_size=4, steps=2, seed=version)
            batch = run(version, "generate", lambda: group.submit.generate(ask))  # noqa: B023
            run(version, "sleep", group.submit.sleep)

            assert (batch.version, batch.digest) == (version, current.digest)
            fresh.update_lora(weightsync.pack(current, version=version))
            with samples_of(batch)[0].spec.precision.applied(torch.device("cpu")):
                assert same(batch, fresh.generate(ask))
        assert [one["adapters"]["policy"]["version"] for one in healthy(group)["replicas"]] == [199, 199]
        assert killed == 9


DRIVER = """
import rollout
from tests.support import engines
group = rollout.launch(engines.factory("ddpm"), name="interrupted", sleep_dir={folder!r})
group.sleep(2)
print(group.status()["replicas"][0]["pid"], flush=True)
group.generate(engines.request("ddpm"), wait=600)
"""


def test_ctrl_c_leaves_no_actor_or_file_on_a_cluster_that_lives_on(ray, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    command = [sys.executable, "-c", DRIVER.format(folder=str(tmp_path))]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (background jobs ignore it)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as driver:
        pid = int(next(line for line in driver.stdout if line.strip().isdigit()))
        assert psutil.pid_exists(pid)
        assert list(tmp_path.iterdir())
        driver.send_signal(signal.SIGINT)
    eventually(lambda: ended(pid) and not rollout.cluster.group.group_names(), 30)
    assert not list(tmp_path.iterdir())
