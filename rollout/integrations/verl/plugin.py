"""The entry point that `import verl` loads. It puts our name in verl's two registries."""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from rollout.integrations.verl import NAME


def _replica_class() -> type:
    from rollout.integrations.verl.replica import VerlReplica

    return VerlReplica


_ROLLOUT_REGISTRY[NAME, "async"] = "rollout.integrations.verl.client.Client"
RolloutReplicaRegistry.register(NAME, _replica_class)
