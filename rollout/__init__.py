"""Diffusion engines that sleep, take LoRA updates, and sample trajectories that a trainer can replay exactly."""

from rollout.cluster.group import EngineGroup, connect, launch
from rollout.cluster.pending import Pending
from rollout.engine import Engine
from rollout.errors import EngineAsleep, NoTrajectory, StaleVersion
from rollout.families import Denoisers, Family, register_family
from rollout.replaying import Replayed, predict, replay
from rollout.request import Request
from rollout.result import Rollout
from rollout.sampling.schedule import Schedule

__all__ = [
    "Denoisers",
    "Engine",
    "EngineAsleep",
    "EngineGroup",
    "Family",
    "NoTrajectory",
    "Pending",
    "Replayed",
    "Request",
    "Rollout",
    "Schedule",
    "StaleVersion",
    "connect",
    "launch",
    "predict",
    "register_family",
    "replay",
]
