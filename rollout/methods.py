"""The methods that an engine and a group share.

`Submit` checks a call's arguments and hands it to a transport. `EngineMethods` does so through `Submit`, and waits.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self

from torch import Tensor

from lora.errors import brief_errors
from lora.validation import check_choice, check_flags, check_seconds
from rollout.request import Request
from rollout.result.rollout import Rollout, decoding
from rollout.runtime.pending import Outcome, Pending, Stream, as_is, blocking, delivered, delivered_media
from rollout.runtime.updates import Pushed
from rollout.runtime.work import GenerateCall
from weightsync import Receipt, Update, UpdateRefs
from weightsync.update import AnyUpdate, checked_adapter
from weightsync.weights.update import WeightsRefs, WeightsUpdate, checked_weights


class Transport(Protocol):
    """Carries checked calls to a scheduler: `LocalTransport` in this process, and `RayTransport` to a group.

    With `awaited`, the caller is about to wait for the call, so its thread may do the work.
    """

    def push(
        self, update: AnyUpdate, rewind: bool, overtake: bool, timeout: float | None, *, awaited: bool
    ) -> Outcome: ...

    def remove_lora(self, name: str, *, awaited: bool) -> Outcome: ...

    def sleep(self, level: int, release_lora: bool, *, awaited: bool) -> Outcome: ...

    def wake(self, *, awaited: bool) -> Outcome: ...

    def generate(self, call: GenerateCall, *, awaited: bool) -> Outcome: ...

    def stream(self, call: GenerateCall) -> tuple[Iterator[Rollout], Callable[[], None]]:
        """Return the batches as they come, and a function that cancels the rest."""

    def status(self) -> Outcome: ...

    def close(self) -> None: ...


@brief_errors
class EngineMethods:
    """The methods of `Engine` and `EngineGroup`. `submit` has the same methods, returning at once."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._awaited = Submit(transport, awaited=True)

    def update_lora(
        self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float | None = None, overtake: bool = False
    ) -> Receipt:
        """Verify an adapter and serve a copy of it, asleep or awake.

        If it is refused, on any replica, what was serving still is.
        `update` is what `weightsync.pack` or `publish` returns. `rewind` lets its version go back, as after a restart.
        With `overtake` it goes ahead of the requests that have not begun. Those that have keep their own version.
        `timeout` bounds the whole call. Without one it waits its turn, and up to 30 s for the update's bytes.
        """
        return blocking(self._awaited.update_lora(update, rewind=rewind, timeout=timeout, overtake=overtake))

    def update_weights(
        self, update: WeightsUpdate | WeightsRefs, *, rewind: bool = False, timeout: float | None = None
    ) -> Receipt:
        """Change the weights that the update names, asleep or awake. The others stay, and so do the adapters.

        If it is refused, on any replica, what was serving still is.
        `update` is what `weightsync.pack_weights` or `publish_weights` returns. `rewind` lets its version go back.
        It waits for the requests before it, as two versions of the weights do not fit on a device.
        `timeout` bounds the whole call. Without one, each bucket has 30 s to come.
        """
        return blocking(self._awaited.update_weights(update, rewind=rewind, timeout=timeout))

    def remove_lora(self, name: str) -> None:
        """Drop the adapter called `name`. Its checkpoints stay on disk, and are not resumed."""
        blocking(self._awaited.remove_lora(name))

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> None:
        """Free the weights' device memory, and at level 2 their host memory too.

        `release_lora` also frees the adapters' device memory. In a group, all the replicas sleep or none does.
        """
        blocking(self._awaited.sleep(level, release_lora=release_lora))

    def wake(self) -> None:
        """Bring the weights and adapters back to the device. If they do not fit, on any replica, all stay asleep."""
        blocking(self._awaited.wake())

    def generate(
        self, request: Request, *, samples: Sequence[int] | None = None, wait: float = 0.0, progress: bool = False
    ) -> Rollout:
        """Sample a request. In a group, each batch goes to whichever replica is free.

        `samples` picks some of the request's samples, with the noise that they have in the full request.
        `wait` is for a group: the request waits up to that many seconds for wake and `min_version`, rather than fail.
        `progress` shows a bar. Ctrl-C cancels the request.
        """
        return blocking(self._awaited.generate(request, samples=samples, wait=wait, progress=progress))

    def stream(
        self, request: Request, *, samples: Sequence[int] | None = None, wait: float = 0.0, progress: bool = False
    ) -> Stream:
        """Yield what `generate` would return, a batch at a time and in order.

        The arguments are those of `generate`. Closing or dropping the stream cancels the rest.
        """
        call = _checked_call(request, samples, wait, progress)
        parts, abandon = self._transport.stream(call)
        return Stream(parts, abandon, call, progress)

    def decode(self, rollout: Rollout, latents: Tensor, *, wait: float = 0.0) -> Tensor:
        """Return the pixels of any latents of the shape of `rollout.final_latents`, laid out as `rollout.media`.

        `wait` is for a group: the call waits up to that many seconds for wake.
        """
        return blocking(self._awaited.decode(rollout, latents, wait=wait))

    def status(self) -> dict[str, Any]:
        """Return the sleep level, adapters, memory, queue depth and running requests. It waits for no other call.

        A group sums the bytes over its replicas, and has each one's own status under "replicas".
        """
        return self._awaited.status().result()

    def close(self) -> None:
        """Drop the adapters and delete what sleep has stored. All but a blocking call that has begun is cancelled."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@brief_errors
class Submit:
    """The methods of an engine or a group, returning at once. Calls take effect in the order that they were made."""

    def __init__(self, transport: Transport, *, awaited: bool = False) -> None:
        self._transport = transport
        self._awaited = awaited

    def update_lora(
        self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float | None = None, overtake: bool = False
    ) -> Pending[Receipt]:
        """Start `update_lora`."""
        check_flags(rewind=rewind, overtake=overtake)
        timeout = _checked_timeout(timeout)
        outcome = self._transport.push(checked_adapter(update), rewind, overtake, timeout, awaited=self._awaited)
        return Pending(outcome, Pushed.acknowledged)

    def update_weights(
        self, update: WeightsUpdate | WeightsRefs, *, rewind: bool = False, timeout: float | None = None
    ) -> Pending[Receipt]:
        """Start `update_weights`."""
        check_flags(rewind=rewind)
        timeout = _checked_timeout(timeout)
        outcome = self._transport.push(checked_weights(update), rewind, False, timeout, awaited=self._awaited)
        return Pending(outcome, Pushed.acknowledged)

    def remove_lora(self, name: str) -> Pending[None]:
        """Start `remove_lora`."""
        return Pending(self._transport.remove_lora(name, awaited=self._awaited), as_is)

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> Pending[None]:
        """Start `sleep`."""
        check_flags(release_lora=release_lora)
        level = check_choice("the sleep level", level, (1, 2))
        return Pending(self._transport.sleep(level, release_lora, awaited=self._awaited), as_is)

    def wake(self) -> Pending[None]:
        """Start `wake`."""
        return Pending(self._transport.wake(awaited=self._awaited), as_is)

    def generate(
        self, request: Request, *, samples: Sequence[int] | None = None, wait: float = 0.0, progress: bool = False
    ) -> Pending[Rollout]:
        """Start `generate`. The bar shows while `result` waits."""
        call = _checked_call(request, samples, wait, progress)
        # A thread that draws the bar cannot also do the work.
        outcome = self._transport.generate(call, awaited=self._awaited and not progress)
        return Pending(outcome, delivered, call.steps * len(call.samples) if progress else None)

    def decode(self, rollout: Rollout, latents: Tensor, *, wait: float = 0.0) -> Pending[Tensor]:
        """Start `decode`."""
        call = _checked_call(decoding(rollout, latents), None, wait, False)
        return Pending(self._transport.generate(call, awaited=self._awaited), delivered_media)

    def status(self) -> Pending[dict[str, Any]]:
        """Ask for `status`."""
        return Pending(self._transport.status(), as_is)


def _checked_call(request: Request, samples: Any, wait: float, progress: bool) -> GenerateCall:
    check_flags(progress=progress)
    wait = check_seconds("wait", wait)
    return dataclasses.replace(GenerateCall.of(request, samples), wait=wait)


def _checked_timeout(timeout: float | None) -> float | None:
    return None if timeout is None else check_seconds("timeout", timeout)
