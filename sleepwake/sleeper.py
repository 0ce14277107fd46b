"""The states of a model's weights: awake, on the host (level 1), or on disk (level 2)."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from sleepwake import tensors, transfer
from sleepwake.chunk import SHARED_MEMORY, Chunk
from sleepwake.errors import SleepError
from sleepwake.offload import STRATEGIES, Offloader, foreign_offload
from sleepwake.replacement import Replacement, Values, at_risk
from sleepwake.shared_memory import sweep
from sleepwake.weights import Weights

logger = logging.getLogger(__name__)


class Sleeper:
    """A controller that moves a model's weights to the host or to disk to free the device, and brings them back.

    An engine has its own `sleep` and `wake`. Use this class for any other model, such as a trainer's frozen base model
    that shares a GPU with the engine. The GPU then needs room for the larger of the two models with its activations,
    plus both adapters and both CUDA contexts. The host needs room for both models.

    The weights are copied to the host once, at the first sleep, or immediately if you set `offload`. From then on the
    parameters count as frozen. If you replace or write to one, asleep or awake, the next sleep, wake or offload move
    raises `SleepError` and leaves your values in place. This includes writes through `.data` or NumPy, as in an EMA
    copy or a PEFT merge. Call `accept_changes` to keep the new values. Changed buffers and new layers need no such
    call, and are copied automatically.

    Tensors stay the same objects, so compiled graphs survive, and it is safe to read a weight while it sleeps. But
    their memory is replaced, as with `.to()`. A `state_dict()` or a NumPy view that you took before sleeping keeps the
    old memory alive and no longer refers to the model.

    Args:
        model: A module, a pipeline, or a mapping of names to modules.
        device: The device to which `wake` or offloading moves parameters and buffers that started on the host. By
            default, `wake` returns each tensor to where it was, and offloading uses the device that the model is
            already on.
        offload: How much of the model is on the device while it is awake. The outputs are identical in every mode.

            - `"none"` keeps everything there.
            - `"model"` keeps one component there at a time.
            - `"layerwise"` keeps only part of that component there: the running block, the next block, and whatever is
              outside its module lists.

            A model that already has accelerate's or diffusers' offload hooks needs `"none"`, and can sleep only at
            level 1. A pipeline that takes its device from its weights, such as `LDMPipeline`, also needs `"none"`.
        directory: The folder for the files of sleep level 2. It should be on a real disk, not in memory. The default is
            the system's temporary folder.
        keep_trainable: Set it for a trainer's model. All of PEFT's adapters and every parameter that requires grad then
            stay on the device, with their gradients and optimiser state, and may change at any time.

            If you pass `device` and the model is still on the host, the trainable parameters move there immediately,
            and the rest starts asleep until you call `wake`. Load the optimiser's state after you make the `Sleeper`,
            so that the state goes to the device too.

            This option needs `offload="none"`. It refuses a model under FSDP, which holds its own shards; use FSDP's
            CPU offload instead.
        shared: A function that tells whether a tensor's memory is another model's too. Such a tensor is never moved,
            and `memory` does not count it.
    """

    def __init__(
        self,
        model: Any,
        *,
        device: torch.device | str | None = None,
        offload: str = "none",
        directory: str | os.PathLike[str] | None = None,
        keep_trainable: bool = False,
        shared: Callable[[torch.Tensor], bool] = lambda tensor: False,
    ) -> None:
        if offload not in STRATEGIES:
            raise ValueError(f"offload must be one of {STRATEGIES}, not {offload!r:.200}")
        if not isinstance(keep_trainable, bool):
            raise ValueError(f"keep_trainable must be True or False, not {keep_trainable!r:.200}")
        self._model, self._shared = model, shared
        self._directory = Path(directory or tempfile.gettempdir())
        self._level = 0
        roots = tensors.components_of(model)
        home = None if device is None else transfer.with_device_index(device)
        self._home, self._keep_trainable = home, keep_trainable
        if keep_trainable:
            self._check_trainer(offload)
        self._offloader = None if offload == "none" else Offloader(roots, offload == "layerwise")
        for folder in (SHARED_MEMORY, self._directory):
            sweep(folder)
        if self._offloader is None:
            self._weights = Weights(home, lambda members: "all")
            if keep_trainable and home and any(ref.weight and ref.tensor.device != home for ref in self._tensors()):
                self._bring_trainable()
                self.sleep()
            return
        if any(foreign_offload(root) for root in roots.values()):
            raise ValueError(
                f"offload={offload!r} cannot be combined with the offload hooks that the model already has"
            )
        present = self._tensors()
        if home is None:
            accelerators = (ref.tensor.device for ref in present if not ref.tensor.is_cpu)
            home = next(accelerators, torch.device("cpu"))
        self._weights = Weights(home, self._offloader.offload_group_of)
        self._weights.update(present)
        self._weights.evict_all()
        self._offloader.attach(self._weights, home, self._update)

    @property
    def asleep(self) -> bool:
        """Whether the weights are asleep. After `sleep`, it stays `True` until `wake` succeeds."""
        return self._level > 0

    @property
    def level(self) -> int:
        """The sleep level: 0 when awake, 1 when the weights sleep on the host, and 2 when they sleep on disk."""
        return self._level

    def sleep(self, level: int = 1) -> dict[str, int]:
        """Move the weights off the device, and empty torch's cache of device memory.

        In a trainer, call this after the backward pass, because a live autograd graph keeps the weights' memory in use.
        You can go from level 1 to level 2 without waking. The call does nothing if the weights are already at the given
        level or a deeper one.

        Args:
            level: 1 keeps the weights on the host, which frees nothing if the model runs on the CPU. 2 writes them to
                files under `directory`, and frees their host memory too.

        Returns:
            A dict of the bytes that this call freed, with the keys `"device"` and `"host"`.

        Raises:
            SleepError: A frozen parameter has changed since it was copied to the host. Level 2 also raises it if the
                files cannot be written, or if the model has accelerate's or diffusers' offload hooks.
        """
        if level not in (1, 2):
            raise ValueError(f"the sleep level must be 1 or 2, not {level!r:.200}")
        if level <= self._level:
            return {"device": 0, "host": 0}
        roots = tensors.components_of(self._model)
        foreign = {}
        for name, root in roots.items():
            if evict := foreign_offload(root):
                foreign[name] = evict
        if foreign and level == 2:
            raise SleepError(
                f"level 2 cannot free {list(foreign)}, whose weights accelerate or diffusers offloads; "
                'use offload="model" or "layerwise" in place of their hooks'
            )
        self._update()
        if level == 2:
            self._weights.write(self._directory)
        on_device = (region for region in self._weights.regions() if not region.views[0].ref.tensor.is_cpu)
        freed = {
            "device": sum(region.nbytes for region in on_device),
            "host": sum(chunk.nbytes for chunk in self._weights.chunks) if level == 2 else 0,
        }
        try:
            self._go_down(level, foreign.values())
        except BaseException:  # weights have begun to move, so the only consistent state is the new one
            self._go_down(level, foreign.values())
            raise
        return freed

    def wake(self) -> None:
        """Bring the weights back so that the model can run. This does nothing if they are already awake.

        With `offload`, the weights stay on the host and go to the device as the model needs them. If waking fails, for
        example because the device is out of memory, the weights stay asleep and you can try again.

        Raises:
            SleepError: A frozen parameter has changed, or a file from sleep level 2 is damaged.
        """
        if not self._level:
            return
        if self._weights.disturbed(set(self._weights.regions())):
            self._update()
        self._come_up(0)

    def evict(self) -> None:
        """Move the weights that offloading has left on the device back to the host.

        The model stays awake, and its next forward pass loads what it needs. With `offload="none"` this does nothing.

        Raises:
            SleepError: A frozen parameter has changed since it was copied to the host.
        """
        if self._offloader is not None:
            if self._offloader.eviction_would_lose(self._weights):
                self._update()
            self._weights.keep_only(())

    def accept_changes(self) -> None:
        """Keep the changes that you made to frozen parameters, by copying the new values to the host.

        Call it after a deliberate change, such as merging an adapter, or after a `SleepError` has reported one.
        """
        if not self._weights.chunks:  # none has been copied yet
            return
        self._weights.update(self._tensors(), accept_changes=True)
        if self._level or self._offloader:
            self._weights.evict_all()

    def memory(self) -> dict[str, int]:
        """Return the bytes that the model's weights take up in each place.

        Returns:
            A dict with the keys `"device"`, `"host"` and `"disk"`. Tensors on the CPU always count as `"host"`. A
            weight can count in several places, because its copies on the host and on disk are kept after waking.
        """
        chunks = self._weights.chunks
        memory = {
            "device": 0,
            "host": sum(chunk.nbytes for chunk in chunks if chunk.host is not None),
            "disk": sum(chunk.nbytes for chunk in chunks if chunk.on_disk),
        }
        copied = {id(view.ref.tensor) for view in self._weights.views()}
        counted = set()
        for name, root in tensors.components_of(self._model).items():
            for ref in tensors.tensors_in(name, root):
                tensor = ref.tensor
                if tensor._base is not None or tensor.data_ptr() in counted or self._shared(tensor):
                    continue
                counted.add(tensor.data_ptr())
                if not tensor.is_cpu:
                    memory["device"] += tensor.nbytes
                elif id(tensor) not in copied:
                    memory["host"] += tensor.nbytes
        return memory

    def close(self) -> None:
        """Release the sleeper's files and remove its offload hooks.

        The weights stay valid, but sleeping weights are not moved back, so call `wake` first if you want them on the
        device. With `offload`, the weights are left on the host.
        """
        if self._offloader is not None:
            if self._offloader.eviction_would_lose(self._weights):
                self.accept_changes()
            self._weights.keep_only(())
            self._offloader.detach()
            self._offloader = None
        self._weights.close()

    def _go_down(self, level: int, foreign: Collection[Callable[[], object]] = ()) -> None:
        """Move the weights to this sleep level. It can be repeated, and `wake` undoes any part of it.

        The calls in `foreign` evict what other libraries offload.
        """
        self._level = level
        for evict in foreign:
            evict()
        self._weights.evict_all()
        for root in tensors.components_of(self._model).values():
            tensors.clear_caches(root)
        if level == 2:
            self._weights.drop_host()
        devices = self._weights.devices
        accelerator = torch.accelerator.current_accelerator(check_available=True) if foreign else None
        if accelerator:
            devices = devices | {self._home or accelerator}
        transfer.return_device_memory(devices)

    def _come_up(self, level: int) -> None:
        """Bring the weights up to this level, or raise and go back to the present one."""
        before = self._level
        try:
            self._weights.restore_host()
            if level == 0 and self._offloader is None:
                self._weights.load("all")
                self._weights.wait("all")
                transfer.synchronize(self._weights.devices)
                self._bring_trainable()
            self._level = level
        except BaseException:
            self._go_down(before)
            raise

    def _update(self) -> None:
        self._weights.update(self._tensors())

    def _tensors(self) -> list[tensors.TensorRef]:
        """Return the tensors of every component that no other library offloads, less what is trained or shared."""
        kept = set(map(id, self._trainable()))
        refs: list[tensors.TensorRef] = []
        for name, root in tensors.components_of(self._model).items():
            if not foreign_offload(root):
                refs += [ref for ref in tensors.tensors_in(name, root) if not {id(ref.outer), id(ref.tensor)} & kept]
        return [ref for ref in refs if not self._shared(ref.tensor)]

    def _trainable(self) -> list[torch.nn.Parameter]:
        return tensors.trainable_in(tensors.components_of(self._model)) if self._keep_trainable else []

    def _check_trainer(self, offload: str) -> None:
        if offload != "none":
            raise ValueError(f"keep_trainable=True cannot go with offload={offload!r}, which has no backward pass")
        if not any(ref.weight for ref in self._tensors()):
            raise ValueError("every parameter of this model requires grad, so with keep_trainable=True none can sleep")

    def _bring_trainable(self) -> None:
        """Move the trainable parameters to the device.

        PEFT puts an adapter that is added during sleep where the base weights then are.
        """
        if home := self._home or next(iter(self._weights.devices), None):
            tensors.move_to_device(self._trainable(), home)


@contextlib.contextmanager
def computing(sleeper: Sleeper) -> Iterator[None]:
    """Wrap a run of forward passes between which nobody writes to a parameter, and evict at its end.

    Offloading then looks for writes to each weight once, on the host, and need not wait for the device to check it.
    """
    with sleeper._offloader.caller_away() if sleeper._offloader else contextlib.nullcontext():
        try:
            yield
        finally:
            sleeper.evict()


def back_to_host(sleeper: Sleeper) -> None:
    """Go from level 2 to level 1 without touching the device, to undo a deeper sleep."""
    if sleeper.level == 2:
        sleeper._come_up(1)


def prepare_replacement(sleeper: Sleeper, targets: Iterable[torch.Tensor], values: Values, threads: int) -> Replacement:
    """Build new values for these weights, ready to be committed at the present level. The model does not change."""
    present = sleeper._tensors()
    targets = list(targets)
    if sleeper._weights.disturbed(at_risk(sleeper._weights.regions(), targets)):
        sleeper._weights.update(present)
    folder = sleeper._directory if sleeper.level == 2 else None
    return Replacement(sleeper._weights, present, targets, values, folder, threads)


def commit_replacement(sleeper: Sleeper, replacement: Replacement) -> None:
    """Swap the new values in. Weights on a device take them in place; if that fails, the sleeper is left at level 1."""
    sleeper.evict()
    new = replacement.chunks
    replacement.chunks = []
    sleeper._weights.swap(replacement.moving, new)
    for root in tensors.components_of(sleeper._model).values():
        tensors.clear_caches(root)
    changed = [(chunk, region) for chunk in new for region in chunk.regions if region in replacement.changed]
    try:
        for chunk, region in changed:
            if not region.views[0].ref.tensor.is_cpu:
                region.write_from(chunk.stored())
    except RuntimeError as error:
        for chunk, region in changed:  # or sleep would take what is half written for a change
            chunk.point_at_host([region])
        logger.warning("new weights could not be copied to the device, and wait on the host: %.500r", error)
        sleeper.sleep()


def host_copy_of(sleeper: Sleeper) -> list[Chunk]:
    """Return the chunks that hold the sleeper's off-device copy of the weights."""
    return list(sleeper._weights.chunks)
