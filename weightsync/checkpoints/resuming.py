"""Choosing what to resume: only versions of the adapters and the weights that were served together."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from lora.errors import warn_user
from weightsync.checkpoints.adapters import Checkpoints
from weightsync.checkpoints.folder import DAMAGE, Checkpoint, all_damaged, flush, manifests_in, read_manifest
from weightsync.checkpoints.weights import WeightsCheckpoints
from weightsync.errors import UpdateError
from weightsync.update import Update
from weightsync.versions import POLICY, VersionId
from weightsync.weights.update import WeightsUpdate

FORMAT = 1
FILE = "pairings.json"


class Pairing(NamedTuple):
    """The versions of the weights and of one adapter that were served after a push of either."""

    weights: VersionId | None
    adapter: VersionId
    pushed: str  # the name of one of those fields
    halfway: bool = False  # the trainer had the other's next version already, and had yet to push it

    @property
    def is_level(self) -> bool:
        """Whether the weights and the adapter have the same version number."""
        return self.weights is not None and self.weights.version == self.adapter.version


History = tuple[Pairing, ...]  # one adapter's, oldest first


class Pairings(NamedTuple):
    """What a writer serves, and has served."""

    weights: VersionId | None
    histories: Mapping[str, History]

    @property
    def adapters(self) -> dict[str, VersionId]:
        return {name: history[-1].adapter for name, history in self.histories.items()}

    @property
    def is_halfway(self) -> bool:
        return any(history[-1].halfway for history in self.histories.values())

    def with_adapter(self, name: str, adapter: VersionId) -> Self:
        history = _extended(self.histories.get(name, ()), Pairing(self.weights, adapter, "adapter"))
        return self._replace(histories={**self.histories, name: history})

    def with_weights(self, weights: VersionId) -> Self:
        histories = {
            name: _extended(history, Pairing(weights, history[-1].adapter, "weights"))
            for name, history in self.histories.items()
        }
        return self._replace(weights=weights, histories=histories)

    def without(self, names: Sequence[str]) -> Self:
        histories = {name: history for name, history in self.histories.items() if name not in names}
        return self._replace(histories=histories)

    def finished(self) -> Self:
        """Return the pairings with no push still to come."""
        histories = {}
        for name, history in self.histories.items():
            histories[name] = (*history[:-1], history[-1]._replace(halfway=False))
        return self._replace(histories=histories)

    def trimmed(self, keep: int) -> Self:
        """Return enough history for `keep` versions of each, and to tell that they go in step."""
        return self._replace(histories={name: history[-2 * keep - 3 :] for name, history in self.histories.items()})


class ResumePoint(NamedTuple):
    """The checkpoints to resume, and the pairings that led to them."""

    weights: Checkpoint[WeightsUpdate] | None
    adapters: list[Checkpoint[Update]]
    served: Pairings


def choose(checkpoints: Checkpoints, store: WeightsCheckpoints) -> ResumePoint:
    """Choose the versions to resume. Raises `UpdateError` if there are some, and none that go together."""
    versions = store.versions()
    adapters = {name: list(manifests_in(checkpoints.folder(name))) for name in checkpoints.names()}
    adapters = {name: own for name, own in adapters.items() if own}  # a writer may have removed one since
    histories = read(checkpoints.root)  # after the listing, as a writer records a version before it shows it
    allowed = {name: _resumable(histories.get(name, ()), versions, own) for name, own in adapters.items()}
    paired = {version for version in versions if all(version in own for own in allowed.values())}
    candidates: Iterable[Checkpoint[WeightsUpdate] | None] = store.each_undamaged(paired) if versions else [None]
    lacking = store.folder
    for weights in candidates:
        stamp = _stamp(weights) if weights else None
        pairings = {name: own.get(_version(stamp), []) for name, own in allowed.items()}
        chosen = _adapters_for(checkpoints, stamp, pairings, adapters.get(POLICY, []))
        missing = [name for name in adapters if name not in chosen]
        if missing:
            lacking = checkpoints.folder(missing[-1])
            continue
        if stamp:
            newest = {name: own[0] for name, own in adapters.items()}
            _warn_if_behind(checkpoints.root, stamp.version, versions[0], chosen, newest)
        served = {}
        for name, adapter in chosen.items():
            served[name] = _history_until(histories.get(name, ()), stamp, _stamp(adapter))
        return ResumePoint(weights, list(chosen.values()), Pairings(stamp, served))
    if not (adapters and (versions or histories)):
        raise all_damaged(lacking)
    raise UpdateError(
        f"{checkpoints.root} has no whole versions of the weights and of {', '.join(map(repr, adapters))} that "
        "were trained together: some are damaged or missing, or their writer stopped halfway through a step. To start "
        "without an adapter, move its folder away. To resume the newest of each regardless, move away "
        f"{FILE} and the manifest of any damaged version"
    )


def read(root: Path) -> dict[str, History]:
    """Read each adapter's history. A directory that has no such record has none."""
    path = root / FILE
    try:
        rows = read_manifest(path, FORMAT)["adapters"]
        return {name: tuple(map(_decoded, history)) for name, history in dict(rows).items()}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UpdateError(f"{path} cannot be read: {error}") from None
    except DAMAGE as error:
        warn_user(f"passing over the damaged {path}: {error}")
        return {}


def write(root: Path, pairings: Pairings) -> None:
    """Write the pairings atomically. Adapters with no weights need no record. The keys are the format."""
    path, partial = root / FILE, root / f"{FILE}.partial"
    if not (pairings.weights and pairings.histories):
        path.unlink(missing_ok=True)
        return
    rows = {}
    for name, history in pairings.histories.items():
        rows[name] = [pairing._asdict() for pairing in history]
    try:
        partial.write_text(json.dumps({"format": FORMAT, "adapters": rows}))
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    flush(root)


def _resumable(history: History, weights: Sequence[int], adapter: Sequence[int]) -> dict[int | None, list[Pairing]]:
    """Return the pairings that one adapter may resume, by the version of the weights.

    `weights` and `adapter` are the versions on disk, newest first. Where the history does not reach those, the newest
    two go together, and so do equal numbers.
    """
    pairings = [pairing for pairing in history if not pairing.halfway]
    knows_adapter = any(pairing.adapter.version == adapter[0] for pairing in history)
    if not weights and not knows_adapter:
        pairings += [Pairing(None, VersionId(version, None), "adapter") for version in adapter]
    elif weights and not (knows_adapter and any(_version(pairing.weights) == weights[0] for pairing in history)):
        numbers = [(weights[0], adapter[0]), *((version, version) for version in set(weights) & set(adapter))]
        pairings += [Pairing(VersionId(first, None), VersionId(second, None), "adapter") for first, second in numbers]
    by_weights: dict[int | None, list[Pairing]] = {}
    for pairing in pairings:
        by_weights.setdefault(_version(pairing.weights), []).append(pairing)
    return by_weights


def _history_until(history: History, weights: VersionId | None, adapter: VersionId) -> History:
    """Return the history up to where these two were served."""
    for place in reversed(range(len(history))):
        pairing = history[place]
        if (pairing.weights, pairing.adapter) == (weights, adapter) and not pairing.halfway:
            return history[: place + 1]
    return (Pairing(weights, adapter, "adapter"),)


def _extended(history: History, new: Pairing) -> History:
    """Return the history with a new pairing, marking those that were halfway through a step.

    A step that changes both takes two pushes, and only their version numbers tell that they are one step.
    """
    if not history:
        return (new,)
    *earlier, last = history
    alternates = new.pushed != last.pushed
    if (new.weights, new.adapter) == (last.weights, last.adapter):
        return (*earlier, last._replace(halfway=False)) if alternates else history
    if alternates and new.is_level and last.weights and not last.is_level:
        last = last._replace(halfway=True)
    in_step = len(earlier) > 1 and all(pairing.is_level and not pairing.halfway for pairing in (earlier[-2], last))
    return (*earlier, last, new._replace(halfway=in_step or _rewinds_alone(history, new)))


def _rewinds_alone(history: History, new: Pairing) -> bool:
    """Tell whether the weights or the adapter go back, to before the other last moved on."""
    if _number(getattr(new, new.pushed)) > _number(getattr(history[-1], new.pushed)):
        return False
    other = "adapter" if new.pushed == "weights" else "weights"
    for place in reversed(range(1, len(history))):
        before, after = history[place - 1], history[place]
        if after.pushed == other:
            moved_on = _number(getattr(after, other)) > _number(getattr(before, other))
            return moved_on and _number(getattr(after, new.pushed)) > _number(getattr(new, new.pushed))
    return False


def _version(stamp: VersionId | None) -> int | None:
    return stamp.version if stamp else None


def _number(stamp: VersionId | None) -> int:
    return stamp.version if stamp else -1


def _decoded(row: Mapping[str, Any]) -> Pairing:
    weights = None if row["weights"] is None else VersionId(*row["weights"])
    return Pairing(weights, VersionId(*row["adapter"]), row["pushed"], row["halfway"])


def _adapters_for(
    checkpoints: Checkpoints,
    weights: VersionId | None,
    allowed: Mapping[str, Sequence[Pairing]],
    policies: Sequence[int],
) -> dict[str, Checkpoint[Update]]:
    """Return each adapter that has an undamaged version to go with these weights. `policies` are the policy's on disk.

    If damage takes the policy back, that is a rewind, and the adapters that kept pace with it go back too.
    """
    policy = _adapter_for(checkpoints, POLICY, weights, allowed[POLICY]) if POLICY in allowed else None
    undone = range(0)
    if policy:
        newest = max({pairing.adapter.version for pairing in allowed[POLICY]}.intersection(policies), default=-1)
        if policy.update.version < newest:
            undone = range(policy.update.version + 1, newest + 2)
    chosen = {}
    for name, pairs in allowed.items():
        kept = [pairing for pairing in pairs if pairing.adapter.version not in undone]
        adapter = policy if name == POLICY else _adapter_for(checkpoints, name, weights, kept)
        if adapter:
            chosen[name] = adapter
        elif len(kept) < len(pairs):
            raise UpdateError(
                f"{POLICY!r} is damaged from version {undone.start}, and {checkpoints.folder(name)} has no whole "
                "version from before that. To start without that adapter, move its folder away"
            )
    return chosen


def _adapter_for(
    checkpoints: Checkpoints, name: str, weights: VersionId | None, allowed: Sequence[Pairing]
) -> Checkpoint[Update] | None:
    """Return the newest undamaged version that went with these weights. `allowed` has the pairings of their number."""
    stamps: dict[int, list[VersionId]] = {}
    for pairing in allowed:
        if not (pairing.weights and weights) or pairing.weights.describes(weights):
            stamps.setdefault(pairing.adapter.version, []).append(pairing.adapter)
    for checkpoint in checkpoints.each_undamaged(name, stamps):
        stored = _stamp(checkpoint)
        if any(stamp.describes(stored) for stamp in stamps[stored.version]):
            return checkpoint
    return None


def _warn_if_behind(
    root: Path, version: int, newest_weights: int, chosen: dict[str, Checkpoint[Update]], newest: dict[str, int]
) -> None:
    resumed = {name: adapter.update.version for name, adapter in chosen.items()}
    if chosen and (version, resumed) != (newest_weights, newest):
        warn_user(
            f"passing over later versions in {root}, which are not whole steps of the trainer's: resuming version "
            f"{version} of the weights, with the adapters {resumed!r}"
        )


def _stamp(checkpoint: Checkpoint[Update] | Checkpoint[WeightsUpdate]) -> VersionId:
    return VersionId(checkpoint.update.version, checkpoint.update.digest)
