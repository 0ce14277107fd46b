"""One engine's or one group's use of a checkpoint directory: it resumes only its own base, and writes only alone."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import weakref
from collections.abc import Iterator
from pathlib import Path

from lora.errors import listing
from weightsync.base_record import BaseRecord
from weightsync.checkpoints import Checkpoints, Draft
from weightsync.errors import UpdateError
from weightsync.update import Update

logger = logging.getLogger(__name__)

_LOCK = ".writer"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class CheckpointDir:
    """Any number may resume from a directory. The first to write to it is its writer, until it closes or dies."""

    def __init__(self, checkpoints: Checkpoints, allow_other_base: bool) -> None:
        self.checkpoints = checkpoints
        self._allow_other_base = allow_other_base
        self._base: BaseRecord | None = None
        self._found: set[Path] = set()
        self._unlock: weakref.finalize | None = None

    def resume(self, base: BaseRecord) -> Iterator[Update]:
        """The newest version of each name. `base` is the engine's, and goes into all that it stores."""
        self._base, self._found = base, self._versions()
        for name in self.checkpoints.names():
            update, recorded = self.checkpoints.read(name)
            what = f"version {update.version} of {name!r} in {self.checkpoints.root}"
            if recorded and not self._allow_other_base and (differences := base.differences(recorded)):
                raise UpdateError(
                    f"{what} was trained on other base weights than this model's. Use another checkpoint_dir, or pass "
                    f"allow_other_base=True to take it all the same. These differ:{listing(differences, 4)}"
                )
            logger.info("resuming %s", what)
            yield update

    def draft(self, update: Update) -> Draft:
        self._become_writer()
        return self.checkpoints.draft(update, self._base)

    def remove(self, name: str) -> None:
        self._become_writer()
        try:
            self.checkpoints.remove(name)
        except OSError as error:
            raise UpdateError(f"the checkpoints of {name!r} could not be removed: {error}") from None

    def close(self) -> None:
        if self._unlock:
            self._unlock()
        self._unlock = None

    def _become_writer(self) -> None:
        if self._unlock:
            return
        root = self.checkpoints.root
        try:
            root.mkdir(parents=True, exist_ok=True)
            self._lock(os.open(root / _LOCK, os.O_RDWR | os.O_CREAT, 0o666))
        except OSError as error:
            self.close()
            raise UpdateError(f"the change could not be stored in {root}: {error}") from None
        if self._versions() != self._found:
            self.close()
            raise UpdateError(
                f"another engine has written to the checkpoint_dir {root} since this one started, and writing now "
                "could delete its versions. Start this engine again to resume from them, or use another directory"
            )

    def _versions(self) -> set[Path]:
        """These files' names hold each version and digest."""
        return self.checkpoints.files("v*.json") | self.checkpoints.files("v*.safetensors")

    def _lock(self, descriptor: int) -> None:
        """The kernel lets go of it if this process dies."""
        self._unlock = weakref.finalize(self, _unlock, descriptor, os.getpid())
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 200).decode(errors="replace")
            self.close()
            raise UpdateError(
                f"the checkpoint_dir {self.checkpoints.root} is in use by another engine ({holder}), and can have one "
                "writer at a time. Close that engine, or use another directory"
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            logger.warning("%s has no file locks, so nothing keeps a second writer out", self.checkpoints.root)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())


def _unlock(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child, such as a data loader's, shares the lock and would keep it
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
