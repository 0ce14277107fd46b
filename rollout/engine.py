"""One model in this process: the verbs, one at a time."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch

from lora import Adapter
from rollout.backends.backend import Backend
from rollout.backends.diffusers_backend import DiffusersBackend
from rollout.backends.managed import POLICY
from rollout.groups import Ticket
from rollout.request import Request, check_int, check_samples
from rollout.result import Rollout
from rollout.runners.loading import DType
from weightsync import Receipt, Update, UpdateRefs, pack
from weightsync.checkpoints import Checkpoints
from weightsync.refs import TIMEOUT, as_update
from weightsync.versions import warn_if_unchanged


class Engine:
    """`model` is a hub id, a folder, a pipeline, or a function that makes one. The engine takes the pipeline over.

    With `batch_invariant`, a sample's bits do not depend on its batch, and `replay` takes any samples together.
    Safe to call from several threads: an update or a sleep waits for the request in progress.
    Further `options` are the back end's; see docs/interface.md.
    """

    def __init__(
        self,
        model: Any,
        *,
        device: torch.device | str | None = None,
        dtype: DType | Mapping[str, DType] | None = None,
        autocast: DType | None = None,
        offload: str = "none",
        max_batch_size: int | None = None,
        batch_invariant: bool = False,
        lora_path: str | os.PathLike[str] | None = None,
        asleep: bool = False,
        sleep_dir: str | os.PathLike[str] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        keep_checkpoints: int = 3,
        backend: str = "diffusers",
        **options: Any,
    ) -> None:
        make = _backend_named(backend)
        self._lock = threading.RLock()
        self._closed = False
        self._checkpoints = None if checkpoint_dir is None else Checkpoints(Path(checkpoint_dir), keep_checkpoints)
        fixed = None if lora_path is None else pack(Adapter.load(lora_path), version=0, name=POLICY)
        self._backend: Backend = make(
            model,
            device=device,
            dtype=dtype,
            autocast=autocast,
            offload=offload,
            max_batch_size=None if max_batch_size is None else check_int("max_batch_size", max_batch_size, 1),
            batch_invariant=batch_invariant,
            asleep=asleep,
            sleep_dir=sleep_dir,
            **options,
        )
        try:
            stored = map(self._checkpoints.newest, self._checkpoints.names()) if self._checkpoints else ()
            for update in (*([fixed] if fixed else []), *stored):
                self._backend.stage(update, rewind=True, versioned=update is not fixed)
                self._backend.commit()
        except BaseException:
            self.close()
            raise

    def update_lora(self, update: Update | UpdateRefs, *, rewind: bool = False, timeout: float = TIMEOUT) -> Receipt:
        """Verify the update and take a copy, asleep or awake. If it is refused, what was serving still is."""
        update = as_update(update, timeout)
        with self._turn() as backend:
            receipt = backend.stage(update, rewind=rewind)
            before = backend.held.get(receipt.name)
            try:
                if self._checkpoints:
                    self._checkpoints.save(update)
                backend.commit()
            except BaseException:
                backend.discard()
                raise
        warn_if_unchanged(before, receipt)
        return receipt

    def remove_lora(self, name: str) -> None:
        with self._turn() as backend:
            backend.remove(name)
            if self._checkpoints:
                self._checkpoints.remove(name)

    def sleep(self, level: int = 1, *, release_lora: bool = False) -> None:
        """Free the weights' device memory; at level 2, their host memory too. `release_lora` frees the adapters'."""
        with self._turn() as backend:
            backend.sleep(level, release_lora)

    def wake(self) -> None:
        with self._turn() as backend:
            backend.wake()

    def generate(self, request: Request, *, samples: range | None = None) -> Rollout:
        """`samples` picks some of the request's samples, with the noise that they have in the whole."""
        samples = check_samples(request, samples)
        ticket = Ticket.issue(request, samples)
        with self._turn() as backend:
            return backend.generate(request, samples, ticket)

    def status(self) -> dict[str, Any]:
        with self._turn() as backend:
            return backend.status()

    def close(self) -> None:
        """Drop the adapters and delete what sleep has stored."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._backend.close()
                del self._backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Backend]:
        with self._lock:
            if self._closed:
                raise RuntimeError("the engine is closed")
            yield self._backend


def _backend_named(name: str) -> Any:
    if name == "diffusers":
        return DiffusersBackend
    if name == "vllm-omni":
        from rollout.omni.backend import OmniBackend

        return OmniBackend
    raise ValueError(f"backend must be 'diffusers' or 'vllm-omni', not {name!r}")
