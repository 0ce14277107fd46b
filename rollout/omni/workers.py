"""Our verbs on the workers of a running vLLM-Omni engine."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from lora.errors import check_flags
from rollout.omni.calls import calls_for
from rollout.omni.parcels import Parcel, Post
from rollout.omni.rpc import LocalRanks
from rollout.omni.weights.spool import Spool
from rollout.policy import Policy
from rollout.request import Request, check_float, check_int, check_scales
from rollout.result import Rollout
from rollout.runtime.batch import GenerateCall, Rows, Share
from rollout.runtime.stack import Stack
from rollout.sampling.batches import batches
from weightsync import Receipt, Update, UpdateRefs
from weightsync.refs import TIMEOUT, as_update
from weightsync.weights import refs as weights_refs
from weightsync.weights.refs import WeightsRefs
from weightsync.weights.update import WeightsUpdate


class Workers:
    """For an `Omni` made with `worker_extension_cls=WORKER_EXTENSION`. Requests use "policy" once it is pushed."""

    def __init__(self, omni: Any) -> None:
        self._ranks = LocalRanks(omni)
        self._post = Post()
        self._parcels: dict[str, Parcel] = {}  # by adapter

    def generate(
        self, request: Request, *, samples: Sequence[int] | None = None, max_batch_size: int | None = None
    ) -> Rollout:
        """As `Engine.generate` on this back end, under the request's own adapter. What `select` chose stays chosen."""
        call, size = GenerateCall.of(request, samples), request.group_size
        if max_batch_size is not None:
            check_int("max_batch_size", max_batch_size, 1)
        served = self._ranks.call("resolve", dict(request.scales), request.min_version)[0]
        share = Share(call.ticket, call.samples, len(call.samples), Stack.decode(served))
        groups = calls_for(request, share, self._ranks.call("outline")[0])
        self._ranks.call("select_version", served)
        parts: list[Rollout] = []
        try:
            weights_version, others = self._ranks.call("weights_version")[0], self._ranks.others()
            policy = Policy(self._ranks.base(), share.stack.applied(), weights_version=weights_version, others=others)
            for batch in batches(call.samples, max_batch_size, lambda sample: sample // size):
                rows, group = Rows(call.ticket.call, sum(map(len, parts)), batch, size), groups[batch[0] // size]
                output = self._ranks.generate(group.prompt, group.sampling_parameters(rows))
                parts.append(group.rollout(output, rows, policy, self._ranks.call("finite")[0]))
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the failure may have stopped vLLM-Omni
                self._ranks.call("deselect_version")
            raise
        self._ranks.call("deselect_version")
        return Rollout.concat(parts)

    def update_lora(self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float = TIMEOUT) -> Receipt:
        """Every rank verifies it and keeps its own shard. If one refuses, none changes."""
        check_flags(rewind=rewind)
        update = as_update(update, timeout)
        parcel = self._post.pack(update.buffer)
        send = functools.partial(self._ranks.update_lora, update.manifest, rewind=rewind)
        receipt = Receipt(**self._post.send(parcel, send)[0])
        if replaced := self._parcels.get(receipt.name):
            self._post.take_back(replaced)
        self._parcels[receipt.name] = parcel
        return receipt

    def update_weights(
        self, update: WeightsUpdate | WeightsRefs, *, rewind: bool = False, timeout: float = TIMEOUT
    ) -> Receipt:
        """As `Engine.update_weights`, on all the ranks or none. Each bucket has `timeout` seconds to come.

        The ranks read it from a temporary file, which lasts for this call.
        """
        check_flags(rewind=rewind)
        spool = Spool()
        held = spool.hold(weights_refs.as_update(weights_refs.checked(update), timeout))
        self._ranks.update_weights(update.manifest, spool.address(held.held), rewind)
        return held.manifest.receipt

    def remove_lora(self, name: str) -> None:
        """Drop an adapter on every rank."""
        self._ranks.call("remove", name)
        self._parcels.pop(name, None)

    def select(
        self, name: str | Mapping[str, float] | None, scale: float = 1.0, *, min_version: int | None = None
    ) -> Receipt | None:
        """Choose an adapter or a stack for the requests that follow. Returns the last, or None for the base model."""
        served = self._ranks.call("select", dict(check_scales(name)), check_float("scale", scale), min_version)[0]
        return served and Receipt(**served)

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> None:
        """As `Engine.sleep`, on all the ranks or none."""
        check_flags(release_lora=release_lora)
        self._ranks.call("sleep", level, release_lora)

    def wake(self) -> None:
        """As `Engine.wake`, on all the ranks or none."""
        self._ranks.call("wake")

    def status(self) -> dict[str, Any]:
        """As an engine's, with bytes summed over the ranks and each one's own under "ranks"."""
        return self._ranks.status()
