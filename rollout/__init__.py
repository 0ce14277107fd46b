"""Diffusion engines that sleep, take LoRA updates, and sample trajectories that a trainer can replay exactly."""

from rollout.cluster.group import EngineGroup, connect, launch
from rollout.engine import Engine
from rollout.errors import Cancelled, EngineAsleep, NoTrajectory, ReplayMismatch, StaleVersion
from rollout.families import Denoisers, Family, TextFamily, register_family
from rollout.family_check.stages import check_family
from rollout.request import Request
from rollout.result import Rollout
from rollout.runtime.pending import Pending
from rollout.sampling.samplers import register_sampler
from rollout.sampling.schedule import Schedule
from rollout.sampling.stepping import Sampler
from rollout.trainer.diagnosis import Diagnosis, diagnose
from rollout.trainer.replaying import Replayed, predict, replay

__all__ = [
    "Cancelled",
    "Denoisers",
    "Diagnosis",
    "Engine",
    "EngineAsleep",
    "EngineGroup",
    "Family",
    "NoTrajectory",
    "Pending",
    "ReplayMismatch",
    "Replayed",
    "Request",
    "Rollout",
    "Sampler",
    "Schedule",
    "StaleVersion",
    "TextFamily",
    "check_family",
    "connect",
    "diagnose",
    "launch",
    "predict",
    "register_family",
    "register_sampler",
    "replay",
]
