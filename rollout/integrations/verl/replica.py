"""A replica as verl's controller sees it: one server, placed on the node and the card of one of verl's ranks."""

from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutReplica

from rollout.integrations.verl import NAME, server_name
from rollout.integrations.verl.options import Options
from rollout.integrations.verl.server import Server

_CONCURRENCY = 1 << 16  # more than an engine queues, so that samples never keep an abort or a resume out


class RankLocation(NamedTuple):
    """A rank's node and device, with the environment and options of a server that shares them."""

    node: str
    device: str
    environment: dict[str, str]
    options: Options


class VerlReplica(RolloutReplica):
    """verl's handle on one `Server`, which it starts beside the replica's rank."""

    async def launch_servers(self) -> None:
        if self.is_reward_model or self.is_teacher_model:
            raise ValueError(f"{NAME} samples from the policy, and cannot serve a reward model or a teacher")
        location = await self.workers[0].__ray_call__.remote(_location_of, self.config, self.model_config)
        name = server_name(self.replica_rank)
        actor = ray.remote(Server).options(
            name=name,
            max_concurrency=_CONCURRENCY,
            scheduling_strategy=NodeAffinitySchedulingStrategy(location.node, soft=False),
            runtime_env={"env_vars": location.environment},
        )
        server = actor.remote(location.options, location.device)
        await server.status.remote()
        self.servers, self._server_handle, self._server_address = [server], server, name

    async def abort_request(self, request_id: str) -> dict[str, Any]:
        return await self.server_handle.abort_request.remote(request_id)

    async def _nothing_to_do(self, **_: Any) -> None:
        """Do nothing: there is no KV cache, and a profiler is refused at start."""

    clear_kv_cache = release_kv_cache = resume_kv_cache = start_profile = stop_profile = _nothing_to_do


def _location_of(_worker: Any, config: Any, model_config: Any) -> RankLocation:
    """Return where a rank is. This runs in the rank, as each node has its own copy of the model.

    The rank holds Ray's share of the card, so the server reserves none. It is shown that card alone from its start,
    and Ray is told to leave that be. So its first device is the right one on every thread, whatever the rank sees.
    """
    options = Options.read(config, omega_conf_to_dataclass(model_config))
    platform = get_platform()
    context = ray.get_runtime_context()
    cards = context.get_accelerator_ids().get(platform.ray_resource_name())
    if not cards:
        raise RuntimeError(f"Ray gave this rank no {platform.ray_resource_name()}, so {NAME} has no card to share")
    environment = dict.fromkeys(platform.ray_noset_envvars(), "1")
    environment[platform.visible_devices_envvar()] = str(cards[0])
    return RankLocation(context.get_node_id(), platform.device_name, environment, options)
