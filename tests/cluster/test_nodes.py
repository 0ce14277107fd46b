"""A head, on which groups are launched, and worker nodes with one CPU each, which stands for a GPU."""

import pytest
import torch

import rollout
import weightsync
from tests.support import engines, tiny, workers
from tests.support.cluster import coordinator_pid, ended, eventually, kill, of_each, require_ray, without_gpus
from tests.support.engines import adapter, request, same

ASK = request("ddpm")


def add_node(cluster, **options):
    with without_gpus():
        return cluster.add_node(object_store_memory=80 << 20, **options)


@pytest.fixture(scope="module")
def cluster():
    ray = require_ray()
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        add_node(cluster, num_cpus=0, include_dashboard=False)
        add_node(cluster, num_cpus=1)
        ray.init(address=cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def ray(cluster):
    import ray

    return ray


def test_a_version_survives_the_node_of_its_publisher_and_of_every_replica(ray, cluster):
    """The weights are three times the size of a node's object store."""

    def make():
        pipeline = tiny.make("ddpm")
        pipeline.unet.ballast = torch.nn.ParameterList(torch.zeros(10 << 20) for _ in range(6))
        return pipeline

    def weights(_, version, numbers):
        values = {f"ballast.{number}": torch.arange(10.0 * 2**20) + number + version for number in numbers}
        return weightsync.publish_weights(values, version=version)

    (worker,) = cluster.worker_nodes
    with rollout.launch(make, cpus_per_replica=1) as group:
        coordinator = ray.get_actor(group.name, namespace="lorasync")
        its_node = coordinator.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        assert ray.get(its_node) == cluster.head_node.node_id
        trainer = ray.remote(**rollout.cluster.on_ray.probes.on_node(worker.node_id))(workers.Publisher).remote()
        refs, _ = ray.get(trainer.publish.remote(adapter("ddpm", r=256), 1))  # too large to be inlined
        group.update_lora(refs)
        group.update_weights(weights(None, 1, range(6)))
        group.update_weights(ray.get(trainer.__ray_call__.remote(weights, 2, range(1, 6))))
        before = group.generate(ASK)
        assert of_each(group, "node") == [worker.node_id]

        cluster.remove_node(worker, allow_graceful=False)
        other = add_node(cluster, num_cpus=1)
        after = group.submit.generate(ASK).result(300)
        assert (after.version, after.digest, of_each(group, "node")) == (1, refs.digest, [other.node_id])
        assert same(after, before)
    for number, tensor in enumerate((trained := make()).unet.ballast):
        tensor.data = torch.arange(10.0 * 2**20) + number + (2 if number else 1)
    with rollout.Engine(trained, device="cpu") as fresh:
        assert (after.weights_version, after.base, before.base) == (2, *[fresh.generate(ASK).base] * 2)


def test_a_dead_coordinator_leaves_its_room_and_its_checkpoints_to_the_next_launch(ray, tmp_path):
    options = {"name": "samplers", "cpus_per_replica": 1, "checkpoint_dir": tmp_path}
    group = rollout.launch(engines.factory("ddpm"), **options)
    group.update_lora(weightsync.pack(adapter("ddpm"), version=3))
    with (
        engines.engine("ddpm", checkpoint_dir=tmp_path) as second,
        pytest.raises(weightsync.UpdateError, match="in use"),
    ):
        second.update_lora(weightsync.pack(adapter("ddpm", 1), version=4))
    (replica,), worker = of_each(group, "pid"), ray.remote(num_cpus=0)(workers.Visitor).remote()
    assert ray.get(worker.version.remote("samplers")) == 3
    with pytest.raises(ValueError, match="already running"):
        rollout.launch(engines.factory("ddpm"), **options)
    kill(coordinator_pid(ray, group))
    with pytest.raises(RuntimeError, match="coordinator"):
        group.wake()
    eventually(lambda: ended(replica) and ray.available_resources().get("CPU") == 1, 60)
    with rollout.launch(engines.factory("ddpm"), **options) as resumed:
        group.close()
        assert resumed.generate(ASK).version == 3
        assert resumed.update_lora(weightsync.pack(adapter("ddpm", 1), version=4)).version == 4
        assert ray.get(worker.version.remote("samplers")) == 4
