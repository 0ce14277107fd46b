"""One engine's or one group's use of a checkpoint directory: it resumes only its own base, and writes only alone."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from lora.errors import brief, listing
from weightsync.base import BaseRecord
from weightsync.checkpoints import resuming
from weightsync.checkpoints.adapters import Checkpoints
from weightsync.checkpoints.folder import Draft, files_in, put_back, retry_if_files_vanish, set_aside
from weightsync.checkpoints.resuming import Pairings
from weightsync.checkpoints.weights import WeightsCheckpoints
from weightsync.errors import UpdateError
from weightsync.update import Update
from weightsync.versions import Receipt, VersionId
from weightsync.weights.update import WeightsUpdate

logger = logging.getLogger(__name__)

_LOCK = ".writer"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_WRITERS: "weakref.WeakSet[CheckpointDir]" = weakref.WeakSet()

T = TypeVar("T")


class CheckpointDir:
    """A checkpoint directory from which any number may resume. The first to write holds it until it closes or dies."""

    def __init__(self, checkpoints: Checkpoints, allow_other_base: bool) -> None:
        self.checkpoints = checkpoints
        self._weights = WeightsCheckpoints(checkpoints.root, checkpoints.keep)
        self._allow_other_base = allow_other_base
        self._base: BaseRecord | None = None
        self._known: set[Path] = set()  # the files that it resumed from, or wrote
        self.served = Pairings(None, {})
        self._unlock: weakref.finalize | None = None

    def resume(self, base: BaseRecord, take: Callable[[Update | WeightsUpdate], T]) -> list[T]:
        """Return `take(update)` for the stored sum of the weights, and then for each adapter.

        `base` is the engine's, and goes into all that it stores.
        """
        self._base = base

        def attempt() -> list[T]:
            self._known = self._files()
            weights, adapters, self.served = resuming.choose(self.checkpoints, self._weights)
            updates: list[Update | WeightsUpdate] = []
            if weights:
                self._check_base(f"version {weights.update.version} of the weights", base, weights.base)
                updates.append(weights.update)
            for update, recorded in adapters:
                self._check_base(f"version {update.version} of {update.name!r}", base, recorded)
                updates.append(update)
            return [take(update) for update in updates]  # the weights' files are read only now

        return retry_if_files_vanish(attempt, self._files)

    def newest(self, receipt: Receipt) -> Update | WeightsUpdate:
        """Read the newest checkpoint of that adapter, or the sum of the weights that it has resumed and stored."""
        update = self._weights.newest() if receipt.is_weights else self.checkpoints.newest(receipt.name)
        if not update:
            raise UpdateError(f"{self.checkpoints.root} has no checkpoint of the weights")
        return update

    def draft(self, update: Update | WeightsUpdate, abandoned: Sequence[str] = ()) -> "Push":
        """Write an update where no reader sees it yet. Publishing it sets aside the `abandoned` adapters."""
        stamp = VersionId(update.version, update.digest)
        for name in abandoned:
            self._prepare_write(self.checkpoints.folder(name))
        store: Any
        if update.is_weights:
            store, folder = self._weights, self._weights.folder
            served = self.served.with_weights(stamp)
        else:
            store, folder = self.checkpoints, self.checkpoints.folder(update.name)
            served = self.served.with_adapter(update.name, stamp)
        self._prepare_write(folder)
        self._known.update(store.files_for(update))
        served = served.without(abandoned).trimmed(self.checkpoints.keep)
        return Push(self, store.draft(update, self._base), served, abandoned)

    def remove(self, name: str) -> None:
        """Set an adapter's checkpoints aside, so that it will not be resumed. Its files stay."""
        self._prepare_write(self.checkpoints.folder(name))
        try:
            self.checkpoints.remove(name)
        except OSError as error:
            raise UpdateError(f"the checkpoints of {name!r} could not be set aside: {error}") from None
        self.served = self.served.without([name])

    def close(self) -> None:
        """Stop being the writer. An orderly close leaves no step to finish, so what was last served is what resumes."""
        try:
            if self._unlock and self.served.is_halfway and self._files() <= self._known:
                resuming.write(self.checkpoints.root, self.served.finished())
        except (OSError, UpdateError) as error:
            logger.warning(brief(f"the last push to {self.checkpoints.root} may be passed over at resume: {error}"))
        finally:
            self.release()

    def release(self) -> None:
        """Stop being the writer, as a process that is killed does."""
        if self._unlock:
            self._unlock()
        self._unlock = None

    def _check_base(self, title: str, base: BaseRecord, recorded: BaseRecord | None) -> None:
        what = f"{title} in {self.checkpoints.root}"
        differences = base.differences(recorded) if recorded and not self._allow_other_base else []
        if differences:
            raise UpdateError(
                f"{what} was trained on other base weights than this model's. Use another checkpoint_dir, or pass "
                f"allow_other_base=True to take it all the same. These differ:{listing(differences, 4)}"
            )
        logger.info("resuming %s", what)

    def _files(self) -> set[Path]:
        return self.checkpoints.files() | self._weights.files()

    def _prepare_write(self, folder: Path) -> None:
        """Become the directory's writer, and refuse if another engine has written there.

        Each write looks for another's files, as a lock can be deleted, or hold only within a node.
        """
        root = self.checkpoints.root
        first = not self._unlock
        try:
            if first:
                root.mkdir(parents=True, exist_ok=True)
                self._lock(os.open(root / _LOCK, os.O_RDWR | os.O_CREAT, 0o666))
            present = self._files() if first else files_in(folder)
        except OSError as error:
            self.release()
            raise UpdateError(f"the change could not be stored in {root}: {error}") from None
        except UpdateError:
            if first:
                self.release()
            raise
        if foreign := present - self._known:
            self.release()
            raise UpdateError(
                f"another engine has written {max(foreign)} to the checkpoint_dir since this one started, and writing "
                "now could delete its versions. Start this engine again to resume from them, or use another directory"
            )
        self._known = {path for path in self._known if path in present or path.parent != folder}
        if first:
            self._set_aside_unserved()

    def _set_aside_unserved(self) -> None:
        """Set aside the versions that were passed over at resume, which must not outrank those written next."""
        served = {self.checkpoints.folder(name): stamp for name, stamp in self.served.adapters.items()}
        if self.served.weights:
            served[self._weights.folder] = self.served.weights
        try:
            for folder, stamp in served.items():
                set_aside(folder, stamp.version)
        except (OSError, UpdateError) as error:
            self.release()
            raise UpdateError(f"the change could not be stored in {self.checkpoints.root}: {error}") from None

    def _lock(self, descriptor: int) -> None:
        """Take the writer's lock, which the kernel releases if this process dies."""
        self._unlock = weakref.finalize(self, _unlock, descriptor, os.getpid())
        _WRITERS.add(self)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 200).decode(errors="replace")
            raise UpdateError(
                f"the checkpoint_dir {self.checkpoints.root} is in use by another engine ({holder}), and can have one "
                "writer at a time. Close that engine, or use another directory"
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            logger.warning(
                "%s has no file locks, so a second writer is noticed only once it has written", self.checkpoints.root
            )
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())


class Push:
    """A draft's steps, with what else they change in the directory. `served` is what will be served after it."""

    def __init__(self, directory: CheckpointDir, draft: Draft, served: Pairings, abandoned: Sequence[str]) -> None:
        self._directory, self._draft, self._abandoned = directory, draft, abandoned
        self._before, self._after = directory.served, served
        self._moved: dict[Path, Path] = {}

    def publish(self) -> None:
        """Set the abandoned adapters aside, record the pairings, and publish the draft.

        The draft goes last, so that no reader sees a version without its pairings.
        """
        checkpoints = self._directory.checkpoints
        try:
            for name in self._abandoned:
                set_aside(checkpoints.folder(name), moved=self._moved)
            resuming.write(checkpoints.root, self._after)
            self._directory.served = self._after
        except OSError as error:
            raise UpdateError(f"the change could not be stored in {checkpoints.root}: {error}") from None
        self._draft.publish()

    def withdraw(self) -> None:
        self._draft.withdraw()
        root = self._directory.checkpoints.root
        published = self._directory.served is self._after
        self._directory.served = self._before
        try:
            if published:
                resuming.write(root, self._before)
            put_back(self._moved)
        except OSError as error:
            logger.warning(brief(f"a refused push could not be cleared from {root}: {error}"))

    def tidy(self) -> None:
        """Delete old versions. Halfway through a step the version before is kept, as that one would be resumed."""
        self._draft.tidy(at_least=2 if self._after.is_halfway else 1)


def _unlock(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child shares the lock, and must not undo it
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _close_in_child() -> None:
    """Drop the locks in a forked child, such as a data loader's, which would keep them if its parent died."""
    for writer in list(_WRITERS):
        writer.release()


os.register_at_fork(after_in_child=_close_in_child)
