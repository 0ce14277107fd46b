"""Choosing what to resume: the newest whole weights that every adapter has a whole version to go with."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from lora.errors import warn_user
from weightsync import pairings
from weightsync.checkpoints import Checkpoint, Checkpoints, all_damaged, manifests_in
from weightsync.errors import UpdateError
from weightsync.pairings import Pairing, Pairings
from weightsync.update import Update
from weightsync.versions import POLICY, VersionId
from weightsync.weights.checkpoints import WeightsCheckpoints
from weightsync.weights.update import WeightsUpdate


class ResumePoint(NamedTuple):
    weights: Checkpoint[WeightsUpdate] | None
    adapters: list[Checkpoint[Update]]
    served: Pairings


def choose(checkpoints: Checkpoints, store: WeightsCheckpoints) -> ResumePoint:
    """Choose the versions to resume. Raises `UpdateError` if there are some, and none that go together."""
    versions = store.versions()
    adapters = {name: list(manifests_in(checkpoints.folder(name))) for name in checkpoints.names()}
    adapters = {name: own for name, own in adapters.items() if own}  # a writer may have removed one since
    histories = pairings.read(checkpoints.root)  # after the listing, as a writer records a version before it shows it
    allowed = {name: pairings.resumable(histories.get(name, ()), versions, own) for name, own in adapters.items()}
    paired = {version for version in versions if all(version in own for own in allowed.values())}
    candidates: Iterable[Checkpoint[WeightsUpdate] | None] = store.each_whole(paired) if versions else [None]
    lacking = store.folder
    for weights in candidates:
        stamp = _stamp(weights) if weights else None
        with_these = {name: own.get(stamp.version if stamp else None, []) for name, own in allowed.items()}
        found = _adapters_for(checkpoints, stamp, with_these, adapters.get(POLICY, []))
        if missing := [name for name in adapters if name not in found]:
            lacking = checkpoints.folder(missing[-1])
            continue
        if stamp:
            newest = {name: own[0] for name, own in adapters.items()}
            _warn_if_behind(checkpoints.root, stamp.version, versions[0], found, newest)
        served = {name: pairings.resumed(histories.get(name, ()), stamp, _stamp(one)) for name, one in found.items()}
        return ResumePoint(weights, list(found.values()), Pairings(stamp, served))
    if not (adapters and (versions or histories)):
        raise all_damaged(lacking)
    raise UpdateError(
        f"{checkpoints.root} has no whole versions of the weights and of {', '.join(map(repr, adapters))} that "
        "were trained together: some are damaged or missing, or their writer stopped halfway through a step. To start "
        "without an adapter, move its folder away. To resume the newest of each regardless, move away "
        f"{pairings.FILE} and the manifest of any damaged version"
    )


def _adapters_for(
    checkpoints: Checkpoints,
    weights: VersionId | None,
    allowed: Mapping[str, Sequence[Pairing]],
    policies: Sequence[int],
) -> dict[str, Checkpoint[Update]]:
    """Return each adapter that has a whole version to go with these weights. `policies` are the policy's on disk.

    If damage takes the policy back, that is a rewind, and the adapters that kept pace with it go back too.
    """
    policy = _adapter_for(checkpoints, POLICY, weights, allowed[POLICY]) if POLICY in allowed else None
    undone = range(0)
    if policy:
        newest = max({one.adapter.version for one in allowed[POLICY]}.intersection(policies), default=-1)
        if policy.update.version < newest:
            undone = range(policy.update.version + 1, newest + 2)
    found = {}
    for name, pairs in allowed.items():
        kept = [one for one in pairs if one.adapter.version not in undone]
        if adapter := policy if name == POLICY else _adapter_for(checkpoints, name, weights, kept):
            found[name] = adapter
        elif len(kept) < len(pairs):
            raise UpdateError(
                f"{POLICY!r} is damaged from version {undone.start}, and {checkpoints.folder(name)} has no whole "
                "version from before that. To start without that adapter, move its folder away"
            )
    return found


def _adapter_for(
    checkpoints: Checkpoints, name: str, weights: VersionId | None, allowed: Sequence[Pairing]
) -> Checkpoint[Update] | None:
    """The newest whole version that went with these weights. `allowed` has the pairings with their number."""
    stamps: dict[int, list[VersionId]] = {}
    for one in allowed:
        if not (one.weights and weights) or one.weights.describes(weights):
            stamps.setdefault(one.adapter.version, []).append(one.adapter)
    for checkpoint in checkpoints.each_whole(name, stamps):
        found = _stamp(checkpoint)
        if any(stamp.describes(found) for stamp in stamps[found.version]):
            return checkpoint
    return None


def _warn_if_behind(
    root: Path, version: int, newest_weights: int, found: dict[str, Checkpoint[Update]], newest: dict[str, int]
) -> None:
    resumed = {name: one.update.version for name, one in found.items()}
    if found and (version, resumed) != (newest_weights, newest):
        warn_user(
            f"passing over later versions in {root}, which are not whole steps of the trainer's: resuming version "
            f"{version} of the weights, with the adapters {resumed!r}"
        )


def _stamp(checkpoint: Checkpoint[Update] | Checkpoint[WeightsUpdate]) -> VersionId:
    return VersionId(checkpoint.update.version, checkpoint.update.digest)
