"""One process's model with its adapters and its sleep: the state machine under every back end."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lora import AdapterError, Manager
from rollout.errors import EngineAsleep, StaleVersion
from sleepwake import Sleeper
from weightsync import Receipt, Update
from weightsync.receiver import Receiver

POLICY = "policy"


class ManagedModel:
    def __init__(self, model: Any, device: torch.device, sleeper: Sleeper, fused_lora: bool) -> None:
        self.device = device
        self.sleeper = sleeper
        self.manager = Manager(model, device=device, max_cached_adapters=sys.maxsize, fused=fused_lora)
        self.receiver = Receiver(self.manager)
        self._released = False
        self._freed = {"device": 0, "host": 0}

    @property
    def held(self) -> dict[str, Receipt]:
        return self.receiver.held

    def stage(self, update: Update, *, rewind: bool, versioned: bool = True) -> Receipt:
        return self.receiver.stage(update, rewind=rewind, versioned=versioned)

    def commit(self) -> Receipt:
        return self.receiver.commit(on_host=self._released)

    def discard(self) -> None:
        self.receiver.discard()

    def remove(self, name: str) -> None:
        self.receiver.remove(name)

    def sleep(self, level: int, release_lora: bool) -> None:
        was_asleep = self.sleeper.asleep
        freed = self.sleeper.sleep(level)
        if release_lora and not self._released:
            freed["device"] += self.manager.memory()["device"] if self.device.type != "cpu" else 0
            self.manager.release()
            self._released = True
            if self.device.type != "cpu":
                torch.accelerator.empty_cache()
        self._freed = {place: freed[place] + (self._freed[place] if was_asleep else 0) for place in self._freed}

    def wake(self) -> None:
        if not (level := self.sleeper.level):
            return
        self.sleeper.wake()
        try:
            self.manager.restore()
        except BaseException:
            self.manager.release()
            self.sleeper.sleep(level)
            raise
        self._released = False

    def serve(self, name: str | None, scale: float = 1.0, min_version: int | None = None) -> Receipt | None:
        """Make `name` the adapter that the model computes with. Returns it, or None for the base model."""
        receipt = admit(self.sleeper.asleep, self.held, name, min_version)
        if receipt is None or scale == 0:
            self.manager.deactivate()
            return None
        self.manager.activate(receipt.name, scale)
        return receipt

    def encoder_state(self, served: Receipt | None, scale: float, denoisers: Sequence[str]) -> tuple[str, float] | None:
        """What cached prompts depend on: the adapter, if it reaches anything but the denoisers."""
        if served is None or self.receiver.components[served.name] <= set(denoisers):
            return None
        return served.digest, scale

    def status(self) -> dict[str, Any]:
        weights, adapters = self.sleeper.memory(), self.manager.memory()
        if self.device.type == "cpu":
            adapters = {"device": 0, "host": sum(adapters.values())}
        return {
            "state": "asleep" if self.sleeper.asleep else "awake",
            "level": self.sleeper.level,
            "device": str(self.device),
            "adapters": describe(self.held),
            **{f"{place}_bytes": weights[place] + adapters.get(place, 0) for place in weights},
            "lora_device_bytes": adapters["device"],
            **{f"freed_{place}_bytes": freed if self.sleeper.asleep else 0 for place, freed in self._freed.items()},
        }

    def close(self) -> None:
        self.manager.detach()
        self.sleeper.close()


def admit(asleep: bool, held: Mapping[str, Receipt], name: str | None, min_version: int | None) -> Receipt | None:
    """The adapter that a request gets, or why it cannot be served now."""
    if asleep:
        raise EngineAsleep("the engine is asleep; call wake() first")
    if name is None:
        return None
    receipt = held.get(name)
    version = receipt.version if receipt else None
    if min_version is not None and (version is None or version < min_version) and (receipt or name == POLICY):
        has = "no version" if version is None else f"version {version}"
        raise StaleVersion(f"the request needs version {min_version} of {name!r} or later, and the engine has {has}")
    if receipt is None and name != POLICY:
        raise AdapterError(f"there is no adapter named {name!r}; the engine has {list(held)}")
    return receipt


def describe(held: Mapping[str, Receipt]) -> dict[str, dict[str, Any]]:
    return {name: {"version": one.version, "digest": one.digest, "layers": one.layers} for name, one in held.items()}
