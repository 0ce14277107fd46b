"""Diffusion engines that sleep, take LoRA updates, and sample trajectories that a trainer can replay exactly."""

import importlib
from typing import TYPE_CHECKING, Any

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

# A name's module is imported when the name is first used, so that `lorasync --help` does not wait for torch.
_MODULES = {
    "rollout.cluster.group": ("EngineGroup", "connect", "launch"),
    "rollout.engine": ("Engine",),
    "rollout.errors": ("Cancelled", "EngineAsleep", "NoTrajectory", "ReplayMismatch", "StaleVersion"),
    "rollout.families": ("register_family",),
    "rollout.families.denoisers": ("Denoisers",),
    "rollout.families.family": ("Family",),
    "rollout.families.text": ("TextFamily",),
    "rollout.checks.family": ("check_family",),
    "rollout.request": ("Request",),
    "rollout.result.rollout": ("Rollout",),
    "rollout.runtime.pending": ("Pending",),
    "rollout.sampling.samplers": ("Sampler", "register_sampler"),
    "rollout.sampling.schedule": ("Schedule",),
    "rollout.trainer.diagnosis": ("Diagnosis", "diagnose"),
    "rollout.trainer.replaying": ("Replayed", "predict", "replay"),
}

if TYPE_CHECKING:
    from rollout.checks.family import check_family
    from rollout.cluster.group import EngineGroup, connect, launch
    from rollout.engine import Engine
    from rollout.errors import Cancelled, EngineAsleep, NoTrajectory, ReplayMismatch, StaleVersion
    from rollout.families import register_family
    from rollout.families.denoisers import Denoisers
    from rollout.families.family import Family
    from rollout.families.text import TextFamily
    from rollout.request import Request
    from rollout.result.rollout import Rollout
    from rollout.runtime.pending import Pending
    from rollout.sampling.samplers import Sampler, register_sampler
    from rollout.sampling.schedule import Schedule
    from rollout.trainer.diagnosis import Diagnosis, diagnose
    from rollout.trainer.replaying import Replayed, predict, replay
else:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
