"""Which GPU a replica gets and uses. Ray schedules pretend GPUs as it does real ones; torch's answers are stubbed."""

import asyncio
import collections
import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import rollout
import weightsync
from rollout.cluster.on_ray.gpus import on_assigned_gpu, torch_indices
from rollout.cluster.on_ray.placement import Placement, PlacementGroups
from rollout.cluster.on_ray.replica import Replica, ReplicaConfig
from rollout.config import EngineConfig
from rollout.runtime.state import SleepDepth
from rollout.sampling.precision import Precision
from tests.support import cluster, devices, engines, tiny
from tests.support.cluster import eventually
from weightsync.on_ray.connection import connected_ray

pytestmark = pytest.mark.filterwarnings("error:Ray gave a replica no GPU")

CARDS = ["3", "1", "GPU-8f6d"]  # the node's own CUDA_VISIBLE_DEVICES


@pytest.mark.parametrize(
    ("assigned", "visible", "indices"),
    [
        (["2"], "2", [0]),  # Ray has narrowed it
        ([2], "2", [0]),
        ([2], None, [2]),  # Ray has left it alone
        ([10, 9], None, [9, 10]),
        (["6"], "4,5,6,7", [2]),
        (["0"], "3,1,0", [2]),
        (["1"], "10,11,1", [2]),
        ([" 5"], "4, 5", [1]),
        (["GPU-b", "MIG-c"], "GPU-a,MIG-c,GPU-b", [1, 2]),
    ],
)
def test_rays_ids_become_torchs_indices(assigned, visible, indices):
    assert torch_indices(assigned, visible) == indices


@pytest.mark.parametrize(("assigned", "visible"), [([2], "0,1"), ([0], ""), (["GPU-a"], None)])
def test_a_card_that_is_hidden_is_an_error(assigned, visible):
    with pytest.raises(RuntimeError, match="but its CUDA_VISIBLE_DEVICES is"):
        torch_indices(assigned, visible)


@pytest.fixture
def node(monkeypatch):
    """Says what torch sees. Whatever would make a CUDA context fails."""

    def sees(visible, count, build="12.8", error="No CUDA GPUs are available"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        for name in ("init", "set_device", "current_device"):
            monkeypatch.setattr(torch.cuda, name, mock.Mock(side_effect=RuntimeError(error)))

    with mock.patch.dict(os.environ):
        yield sees


def device_for(assigned, **options):
    return on_assigned_gpu(EngineConfig.of("model", **options), assigned).device


@pytest.mark.parametrize(
    ("device", "used"),
    [
        (None, torch.device("cuda", 2)),
        ("cuda", torch.device("cuda", 2)),
        (torch.device("cuda"), torch.device("cuda", 2)),
        ("cuda:1", "cuda:1"),
        ("cuda:0", "cuda:0"),
        ("cpu", "cpu"),
    ],
)
def test_the_assigned_card_is_used_unless_device_names_another(node, device, used):
    node("4,5,6,7", 4)
    assert device_for(["6"], device=device) == used
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"


@pytest.mark.parametrize("options", [{}, {"device": "cuda"}, {"device": "cuda:0"}, {"backend": "vllm-omni"}])
def test_a_gpu_that_torch_cannot_use_is_refused_with_the_cause(node, options):
    node("0", 0, build=None)
    with pytest.raises(RuntimeError, match=r'GPU 0, but .* CPU build\. Install a CUDA build.* device="cpu"'):
        device_for([0], **options)
    node("0", 0, error="The NVIDIA driver on your system is too old (found version 11040).")
    with pytest.raises(RuntimeError, match=r"too old \(found version 11040\).* CUDA 12\.8, update it"):
        device_for([0], **options)
    assert device_for([0], device="cpu") == "cpu"


def test_an_index_beyond_what_torch_sees_is_refused(node):
    node("1", 1)
    with pytest.raises(RuntimeError, match=r"device='cuda:1' .* sees 1 GPU.* Leave the device's index out"):
        device_for([1], device="cuda:1")
    node(None, 2)
    with pytest.raises(RuntimeError, match=r"Ray's GPU 3 is cuda:3, .* sees 2"):
        device_for([3])


def test_a_replica_with_no_gpu_takes_none_in_silence(node):
    for count, device in ((1, None), (2, None), (2, "cuda")):
        node(None, count)
        with pytest.warns(UserWarning, match="no GPU, so it takes the first.* gpus_per_replica"):
            assert device_for([], device=device) == torch.device("cuda", 0)
    assert device_for([], device="cuda:1") == "cuda:1"
    node(None, 1)
    assert device_for([], device="cuda") == torch.device("cuda", 0)
    node("", 0)
    assert device_for([]) is None
    with pytest.raises(RuntimeError, match=r"shows it none\. Pass gpus_per_replica"):
        device_for([], device="cuda")


@pytest.mark.parametrize(
    ("visible", "assigned", "shown"), [(None, [3, 2], "2,3"), ("7,5,6,4", ["4", "6"], "6,4"), ("3,2", [2, 3], "3,2")]
)
def test_vllm_omni_sees_only_the_assigned_cards(node, visible, assigned, shown):
    node(visible, 2)
    assert device_for(assigned, backend="vllm-omni", tensor_parallel_size=2) is None
    assert os.environ["CUDA_VISIBLE_DEVICES"] == shown
    with pytest.raises(ValueError, match="pass gpus_per_replica=4"):
        device_for(assigned, backend="vllm-omni", tensor_parallel_size=2, cfg_parallel_size=2)


def test_a_replica_has_its_device_on_every_thread_and_makes_no_context_until_it_wakes(sim):
    seen = []

    def noting(function):
        return lambda *arguments: seen.append(torch.accelerator.current_device_index()) or function(*arguments)

    def on_a_new_thread(method, *arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(method, *arguments).result()

    with mock.patch.dict(os.environ), mock.patch("ray.get_runtime_context"), mock.patch("ray.get_gpu_ids"):
        replica = Replica()
    config = ReplicaConfig(EngineConfig(noting(engines.factory("ddpm")), device="sim:1"), [], {}, Precision.current())
    update = weightsync.pack(engines.adapter("ddpm"), version=0)
    with devices.sim().new_process():
        on_a_new_thread(replica.start, config, True, False)
        assert devices.sim().contexts() == set()
        on_a_new_thread(replica.set_depth, SleepDepth())
        with mock.patch.object(weightsync.Update, "fetched", noting(weightsync.Update.fetched)):
            on_a_new_thread(replica.stage, 0, update, 1, True)
        on_a_new_thread(replica.commit, 0, ())
        on_a_new_thread(replica.status)
        on_a_new_thread(replica.close)
        assert (seen, devices.sim().contexts()) == ([1, 1], {1})


STARTING = """
import contextlib, json, os, torch
from unittest import mock

seen = []
for question in ("is_available", "device_count"):
    setattr(torch.cuda, question, lambda: seen.append(os.environ["CUDA_VISIBLE_DEVICES"]) or 0)
from rollout.cluster.on_ray.replica import Replica, ReplicaConfig
from rollout.config import EngineConfig

with mock.patch("ray.get_runtime_context"), mock.patch("ray.get_gpu_ids", return_value=[2]):
    replica = Replica()
precision = mock.Mock(install=torch.cuda.is_available)  # as importing diffusers 0.40 does
with contextlib.suppress(Exception):  # there is no card
    replica.start(ReplicaConfig(EngineConfig("model", backend="vllm-omni"), [], {}, precision), True, False)
print(json.dumps([sorted(set(seen)), "RANK" in os.environ]))
"""


@pytest.mark.cluster
def test_a_replica_narrows_its_cards_before_anything_asks_cuda_and_is_no_rank_of_the_job_that_started_ray():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "96,97,2", "RANK": "3"}
    output = subprocess.check_output([sys.executable, "-c", STARTING], env=environment, text=True)
    assert json.loads(output.splitlines()[-1]) == [["2"], False]


@pytest.fixture(scope="module")
def ray():
    """With three pretend GPUs, which it leaves visible to every worker, as under verl."""
    ray = cluster.require_ray()
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(CARDS), "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    variables["RAY_OVERRIDE_RESOURCES"] = json.dumps({"GPU": len(CARDS), "CPU": 3})
    with mock.patch.dict(os.environ, variables):
        connected_ray()
    yield ray
    ray.shutdown()


def reserved(ray):
    return [room for room in ray.util.placement_group_table().values() if room["state"] != "REMOVED"]


@pytest.fixture
def place(ray):
    """Reserves room, and says on which card a stand-in for each replica runs. All must be free in the end."""
    look = ray.remote(max_calls=0)(lambda: ray.get_gpu_ids()[0])
    releases = []

    def place(placement, count, group=None, bundles=None):
        options, release = asyncio.run(placement.reserve(count, group, bundles))
        releases.append(release)
        return [ray.get(look.options(**one).remote(), timeout=60) for one in options]

    yield place
    for release in releases:
        release()
    assert not reserved(ray)
    eventually(lambda: ray.available_resources().get("GPU") == len(CARDS))


def placement(gpus, cpus=0, strategy="PACK", timeout=60):
    return Placement(gpus, cpus, strategy, timeout, PlacementGroups("test", "launch"))


def test_two_replicas_cannot_share_a_bundle_that_was_made_for_one():
    with pytest.raises(ValueError, match=r"2 replicas need one each of the group's 2 bundles, not \[0, 0\]"):
        asyncio.run(placement(1).reserve(2, None, [0, 0]))


@pytest.mark.parametrize(("cpus", "strategy"), [(0, "PACK"), (1, "SPREAD"), (0, "STRICT_PACK")])
def test_halves_go_on_different_cards_and_leave_the_rest_of_each(ray, place, cpus, strategy):
    assert sorted(place(placement(0.5, cpus, strategy), 3)) == sorted(CARDS)
    wanted = {"GPU": 0.5} | ({"CPU": cpus} if cpus else {})
    assert [room["bundles"] for room in reserved(ray)] == [{0: wanted}] * 3
    assert sorted(place(placement(0.5), 3)) == sorted(CARDS)  # as a trainer would


def test_added_replicas_take_the_emptiest_cards_and_more_than_there_are_cards_fit(place):
    own = placement(0.3)
    cards = place(own, 2) + place(own, 1)
    assert sorted(cards) == sorted(CARDS)
    assert sorted(collections.Counter(cards + place(own, 2)).values()) == [1, 2, 2]


def test_they_spread_beside_a_trainer_that_came_first(ray, place):
    assert sorted(place(placement(0.6), 3)) == sorted(CARDS)
    assert sorted(place(placement(0.2), 3)) == sorted(CARDS)


def test_a_given_placement_group_is_used_as_it_is(ray, place):
    room = ray.util.placement_group([{"GPU": 1}] * 2)
    first, second, third = place(placement(0.25), 3, room, [1, 1, 0])
    assert first == second != third
    assert len(reserved(ray)) == 1
    ray.util.remove_placement_group(room)


def test_a_reservation_that_fails_or_is_cancelled_leaves_nothing(ray):
    with pytest.raises(TimeoutError, match="no room for 7 replicas"):
        asyncio.run(placement(0.5, timeout=0.2).reserve(7, None, None))

    async def cancelled_half_way():
        reserving = asyncio.ensure_future(placement(0.1).reserve(3, None, None))
        while len(reserved(ray)) < 3:
            await asyncio.sleep(0.01)
        reserving.cancel()
        await reserving

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled_half_way())
    assert not reserved(ray)


def test_launch_asks_for_a_gpu_for_each_of_vllm_omnis_ranks(ray):
    with pytest.raises(TimeoutError, match=r"no room for 1 replicas of .*'GPU': 4"):  # the cluster has three
        rollout.launch("model", backend="vllm-omni", cfg_parallel_size=2, ulysses_degree=2, placement_timeout=1)


def test_a_real_replica_from_its_launch_to_its_coordinators_death(ray, tmp_path):
    """All that needs a real replica is here, as one is slow to start."""

    def start_again(replica):
        config = ReplicaConfig(EngineConfig(None), [], {}, Precision.current())
        errors = []
        for cards in (0, 3):
            with (
                mock.patch("torch.cuda.is_available", return_value=bool(cards)),
                mock.patch("torch.accelerator.is_available", return_value=bool(cards)),
                mock.patch("torch.cuda.device_count", return_value=cards),
                mock.patch("rollout.cluster.on_ray.replica.start_executor", lambda config: {}[str(config.device)]),
                pytest.raises(Exception) as caught,  # noqa: PT011
            ):
                replica.start(config, True, False)
            errors.append(str(caught.value))
        return errors

    tiny.make("ddpm").to(torch.bfloat16).save_pretrained(tmp_path)
    trainer = ray.util.placement_group([{"GPU": 1}] * 2)
    assert trainer.wait(60)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        group = rollout.launch(tmp_path, device="cpu", gpus_per_replica=0.5)
    with group:
        ray.util.remove_placement_group(trainer)
        (warning,) = [one for one in caught if 'dtype="auto"' in str(one.message)]
        assert (warning.filename, str(warning.message).split()[0]) == (__file__, "unet")

        with rollout.Engine(tmp_path, device="cpu", dtype="float32") as engine:
            shape = engine.generate(engines.request("ddpm")).final_latents.shape
            latents = (torch.randn(50, *shape[1:], requires_grad=True) * 1)[7:9]
            request = engines.request("ddpm", inputs={"latents": latents})
            assert engines.same(group.generate(request), engine.generate(request))

        refusal, device = ray.get(group.actors[0].__ray_call__.remote(start_again))
        assert refusal.startswith("Ray gave this replica GPU GPU-8f6d, but its torch")
        assert device == "'cuda:2'"

        assert len(reserved(ray)) == 1
        cluster.kill(cluster.coordinator_pid(ray, group))
        eventually(lambda: not reserved(ray))
