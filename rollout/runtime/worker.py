"""One process's model with its adapters and its sleep, under every back end."""

import contextlib
import logging
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch

from lora import Manager
from lora.manager import addresses_in
from lora.names import components_of
from lora.placement import is_full
from rollout.runtime.new_weights import ChangedWeights, StagedWeights
from rollout.runtime.stack import Stack
from rollout.runtime.state import SleepDepth, State
from sleepwake import Sleeper
from sleepwake.sleeper import back_to_host, commit_replacement
from sleepwake.transfer import return_device_memory
from weightsync import Receipt, Update
from weightsync.receiver import Receiver, Staged

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, model: Any, device: torch.device, sleeper: Sleeper, fused_lora: bool) -> None:
        self.device = device
        self.sleeper = sleeper
        self.state = State()
        self.changed = ChangedWeights()
        self._model = model
        self._manager = Manager(model, device=device, max_cached_adapters=sys.maxsize, fused=fused_lora)
        self._receiver = Receiver(self._manager)
        self._lora_on_host = False
        self._seated: set[int] = set()  # the adapters' buffers that were allocated with torch's cache empty
        self._freed = {"device": 0, "host": 0}

    def stage(self, update: Update, *, versioned: bool = True) -> Staged:
        return self._receiver.stage(update, versioned=versioned)

    def commit(self, staged: Staged | StagedWeights, in_use: Collection[Receipt]) -> None:
        if isinstance(staged, StagedWeights):
            self.commit_weights(staged)
            return
        replaced = self.state.displaced_by(staged.receipt, in_use)
        self._receiver.commit(staged, replaced, on_host=self._lora_on_host)
        name = staged.receipt.name
        if name in self.state.loaded and name not in self.state.adapters:
            logger.warning("the pushed %r goes on top of the pipeline's own adapter of that name, which stays", name)
        self.state.record(staged.receipt, in_use)

    def commit_weights(self, staged: StagedWeights) -> None:
        """A back end follows it with whatever it has worked out from the old ones."""
        commit_replacement(self.sleeper, staged.replacement)
        self.changed.note(staged, components_of(self._model))
        self.state.record(staged.receipt, ())

    def discard(self, staged: Staged | StagedWeights) -> None:
        if isinstance(staged, StagedWeights):
            staged.replacement.discard()

    def release(self, receipt: Receipt) -> None:
        if self.state.release(receipt):
            self._receiver.remove(receipt)

    def remove(self, name: str) -> None:
        self._receiver.remove(self.state.named(name))
        del self.state.adapters[name]

    @property
    def depth(self) -> SleepDepth:
        return SleepDepth(self.sleeper.level, self._lora_on_host)

    @property
    def lora_addresses(self) -> set[int]:
        return addresses_in(self._manager)

    def sleep(self, level: int, release_lora: bool) -> None:
        self.set_depth(self.depth.deepened(level, release_lora))

    def wake(self) -> None:
        self.set_depth(SleepDepth())

    def set_depth(self, depth: SleepDepth) -> None:
        """If that fails it goes back, or failing that too, stays truly as deep as it got."""
        before = self.depth
        try:
            self._move_to(depth)
        except BaseException:
            with contextlib.suppress(Exception):
                self._move_to(before)
            raise
        finally:
            self.state.level = self.sleeper.level

    def activate(self, stack: Stack) -> None:
        """Make the model compute with these adapters, and no other that was pushed."""
        self.state.check_awake()
        self.sleeper.wake()  # new weights that the device refused are still on the host
        self._receiver.activate(dict(stack.entries))

    def reached_by(self, stack: Stack) -> set[str]:
        """The names of the components that have one of its adapters."""
        return {name for receipt in stack.receipts for name in self._receiver.components(receipt)}

    def encoder_key(self, stack: Stack, denoisers: Sequence[str], loaded: Sequence[str] = ()) -> str | None:
        """What cached prompts depend on: the new weights and the adapters that reach anything but the denoisers."""
        reaching = [
            f"{receipt.digest} at scale {scale}"
            for receipt, scale in stack.entries
            if not self._receiver.components(receipt) <= set(denoisers)
        ]
        return ", then ".join([*self.weights_outside(denoisers), *loaded, *reaching]) or None

    def weights_outside(self, denoisers: Collection[str]) -> list[str]:
        """A line for each other component whose weights are no longer those that were loaded."""
        return self.changed.outside(denoisers)

    def measure(self) -> dict[str, Any]:
        weights, adapters = self.sleeper.memory(), self._manager.memory()
        if self.device.type == "cpu":
            adapters = {"device": 0, "host": sum(adapters.values())}
        sizes = {f"{place}_bytes": nbytes + adapters.get(place, 0) for place, nbytes in weights.items()}
        sizes["lora_device_bytes"] = adapters["device"]
        for place, nbytes in self._freed.items():
            sizes[f"freed_{place}_bytes"] = nbytes if self.sleeper.asleep else 0
        return {"device": str(self.device), **sizes}

    def close(self) -> None:
        self._manager.detach()
        self.sleeper.close()

    def _move_to(self, depth: SleepDepth) -> None:
        was_asleep = self.sleeper.asleep
        if not was_asleep:
            self._freed = {"device": 0, "host": 0}
        if depth.level == 0:
            self.sleeper.wake()
        elif depth.level < self.sleeper.level:
            back_to_host(self.sleeper)
            self._freed["host"] = 0
        else:
            for place, nbytes in self.sleeper.sleep(depth.level).items():
                self._freed[place] += nbytes
        if depth.lora_released:
            self._release_lora()
        elif self._lora_on_host or (was_asleep and depth.level == 0):
            self._manager.restore()
            self._lora_on_host = False
        if depth.level:
            self._reseat_lora()

    def _reseat_lora(self) -> None:
        """A buffer that was cut from a large cached block, such as an activation's, keeps all of it from the driver.

        So each new one goes through the host once. Later pushes write over it, and it stays where it is.
        """
        if self.lora_addresses <= self._seated:
            return
        self._manager.release()
        return_device_memory([self.device])
        try:
            self._manager.restore()
        except RuntimeError as error:  # another process has taken the memory, so they wait on the host until wake
            if not is_full(error):
                raise
        self._seated = self.lora_addresses

    def _release_lora(self) -> None:
        on_device = self._manager.memory()["device"]
        self._lora_on_host = True
        self._manager.release()
        if self.device.type != "cpu" and on_device:
            self._freed["device"] += on_device
            return_device_memory([self.device])
