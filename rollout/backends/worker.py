"""One process's model with its adapters, its pushed weights and its sleep, under every back end."""

import contextlib
import logging
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn

from lora import Manager
from lora.manager import addresses_in
from lora.names import components_of
from lora.placement import is_out_of_memory
from rollout.runtime.state import SleepDepth, State
from rollout.runtime.work import Stack
from sleepwake import Sleeper, SleepError
from sleepwake.errors import WeightChanged
from sleepwake.offload import foreign_offload
from sleepwake.replacement import Replacement, Values
from sleepwake.sleeper import back_to_host, commit_replacement, host_copy_of, prepare_replacement
from sleepwake.transfer import return_device_memory, synchronize
from weightsync import Receipt, Update, UpdateError
from weightsync.base import base_tensors
from weightsync.receiver import Receiver, Staged
from weightsync.versions import WeightsReceipt
from weightsync.weights.binding import WeightsBinding, refuse
from weightsync.weights.manifest import Entry, WeightsManifest
from weightsync.weights.update import Reader, WeightsUpdate

# CUDA's sticky errors. Every later call in the process fails in the same way.
_STICKY = re.compile(
    r"CUDA.*(illegal (memory access|instruction)|device-side assert|unspecified launch failure|misaligned address"
    r"|uncorrectable (ECC|NVLink) error|launch timed out|hardware stack error)"
)

_THREADS = 2  # each holds a bucket, and a chunk that its twin on another replica may turn out to have
logger = logging.getLogger(__name__)


class StagedWeights(NamedTuple):
    """An update of weights that has been verified, and is ready to commit."""

    receipt: WeightsReceipt
    names: Sequence[str]  # the engine's, for each of the update's entries
    replacement: Replacement
    digests: Mapping[int, str]  # those of the new values that are known already, by the id of their tensor


class Worker:
    """The base of each back end's executor: it takes updates, activates adapters, sleeps and wakes."""

    def __init__(self, model: Any, device: torch.device, sleeper: Sleeper, fused_lora: bool) -> None:
        self.device = device
        self.sleeper = sleeper
        self.state = State()
        self.changed = _ChangedWeights()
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
        """Serve the staged weights. A back end extends this to renew whatever it has derived from the old ones."""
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
        """Go to that depth of sleep. If that fails, go back; if that fails too, record the depth that was reached."""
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
        """Return the names of the components that have one of the stack's adapters."""
        return {name for receipt in stack.receipts for name in self._receiver.components(receipt)}

    def encoder_key(self, stack: Stack, denoisers: Sequence[str], loaded: Sequence[str] = ()) -> str | None:
        """Return what cached prompts depend on: the new weights and the adapters that reach beyond the denoisers."""
        reaching = [
            f"{receipt.digest} at scale {scale}"
            for receipt, scale in stack.entries
            if not self._receiver.components(receipt) <= set(denoisers)
        ]
        return ", then ".join([*self.weights_outside(denoisers), *loaded, *reaching]) or None

    def weights_outside(self, denoisers: Collection[str]) -> list[str]:
        """Describe each component but the denoisers whose weights are no longer those that were loaded."""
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
        """Reallocate new adapter buffers with torch's cache empty, by moving them through the host once.

        A buffer that was cut from a large cached block, such as an activation's, keeps all of it from the driver.
        Later pushes write over the buffer, and it stays where it is.
        """
        if self.lora_addresses <= self._seated:
            return
        self._manager.release()
        return_device_memory([self.device])
        try:
            self._manager.restore()
        except RuntimeError as error:  # another process has taken the memory, so they wait on the host until wake
            if not is_out_of_memory(error):
                raise
        self._seated = self.lora_addresses

    def _release_lora(self) -> None:
        on_device = self._manager.memory()["device"]
        self._lora_on_host = True
        self._manager.release()
        if self.device.type != "cpu" and on_device:
            self._freed["device"] += on_device
            return_device_memory([self.device])


class _ChangedWeights:
    """The hash of each weight that updates have set. It is the same for a late joiner, which took them at once."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._components: dict[str, str] = {}

    def note(self, staged: StagedWeights, components: Mapping[str, nn.Module]) -> None:
        """Record the hashes of a committed update. Weights that share memory with the update's have changed too."""
        changed = {id(view.ref.outer) for region in staged.replacement.changed for view in region.views}
        for tensor in base_tensors(components):
            if id(tensor.stored) not in changed:
                continue
            digest = staged.digests.get(id(tensor.stored)) or tensor.digest()
            if digest:
                self.digests[tensor.name] = digest
        hashers: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        for name, digest in sorted(self.digests.items()):
            hashers[name.partition(".")[0]].update(f"{name} {digest}".encode())
        self._components = {component: hasher.hexdigest() for component, hasher in hashers.items()}

    def outside(self, denoisers: Collection[str]) -> list[str]:
        """Describe each changed component that is not one of `denoisers`."""
        return [f"the weights {digest} in {name}" for name, digest in self._components.items() if name not in denoisers]


def stage(
    update: WeightsUpdate,
    manifest: WeightsManifest,
    bindings: Sequence[WeightsBinding],
    components: Mapping[str, nn.Module],
    sleeper: Sleeper,
) -> StagedWeights:
    """Verify an update of weights, and build their new host copy. Nothing that serves is touched."""
    names = [target.name for _, target in bindings]
    _refuse_offloaded(manifest, names, components)
    entries: dict[int, list[Entry]] = defaultdict(list)
    for entry, target in bindings:
        entries[id(target.stored)].append(entry)
    readers: dict[int, Reader] = defaultdict(lambda: Reader(manifest, update.buckets))
    digests = {}

    def values(tensor: torch.Tensor) -> Iterator[np.ndarray]:
        reader = readers[threading.get_ident()]
        entry, *tied = entries[id(tensor)]
        yield from reader.read(entry, tensor.dtype)
        digests[id(tensor)] = reader.digests[entry]
        for other in tied:  # any of them may be the one that is kept for late joiners
            reader.verify(other)

    targets = [target.stored for _, target in bindings]
    return StagedWeights(
        manifest.receipt, names, build_replacement(manifest, sleeper, targets, values, _THREADS), digests
    )


def build_replacement(
    manifest: WeightsManifest, sleeper: Sleeper, targets: Sequence[torch.Tensor], values: Values, threads: int
) -> Replacement:
    """Build the sleeper's replacement for `targets`. If the sleeper refuses, raise `UpdateError`."""
    try:
        return prepare_replacement(sleeper, targets, values, threads)
    except WeightChanged:
        raise
    except SleepError as error:
        raise UpdateError(f"{manifest.title} is refused: {error}") from None


def on_host(committed: StagedWeights, sleeper: Sleeper) -> dict[int, torch.Tensor | None]:
    """Return the host copy of each tensor that an update changed, by the tensor's id. None means it is on disk."""
    copies: dict[int, torch.Tensor | None] = {}
    for chunk in host_copy_of(sleeper):
        for region in filter(committed.replacement.changed.__contains__, chunk.regions):
            storage = None if chunk.host is None else region.storage_in(chunk.host.untyped_storage())
            copies |= {id(view.ref.outer): None if storage is None else view.over(storage) for view in region.views}
    return copies


def _refuse_offloaded(manifest: WeightsManifest, names: Sequence[str], components: Mapping[str, nn.Module]) -> None:
    foreign = {name for name, root in components.items() if foreign_offload(root)}
    advice = 'accelerate or diffusers offloads it; use offload="model" or "layerwise" in place of their hooks'
    refuse(manifest, [f"{name}: {advice}" for name in names if name.partition(".")[0] in foreign])


def usable_after(error: Exception, device: torch.device) -> bool:
    """Return whether the device can still compute after an error.

    A library may report a sticky error in words of its own, so the device is asked too.
    """
    if not isinstance(error, RuntimeError) or is_out_of_memory(error):
        return True
    if _STICKY.search(str(error)[:2000]):
        return False
    try:
        synchronize([device])
    except RuntimeError as failure:
        return is_out_of_memory(failure)
    return True
