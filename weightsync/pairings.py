"""Which versions of each adapter went with which versions of the weights, so that a resume joins no others."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from lora.errors import warn_user
from weightsync.checkpoints import DAMAGE, flush, read_manifest
from weightsync.errors import UpdateError
from weightsync.versions import VersionId

FORMAT = 1
FILE = "pairings.json"


class Pairing(NamedTuple):
    """What was served after a push of one of the two."""

    weights: VersionId | None
    adapter: VersionId
    pushed: str  # the name of one of those fields
    halfway: bool = False  # the trainer had the other's next version already, and had yet to push it

    @property
    def is_level(self) -> bool:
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
        history = _followed(self.histories.get(name, ()), Pairing(self.weights, adapter, "adapter"))
        return self._replace(histories={**self.histories, name: history})

    def with_weights(self, weights: VersionId) -> Self:
        histories = {
            name: _followed(history, Pairing(weights, history[-1].adapter, "weights"))
            for name, history in self.histories.items()
        }
        return self._replace(weights=weights, histories=histories)

    def without(self, names: Sequence[str]) -> Self:
        return self._replace(histories={name: one for name, one in self.histories.items() if name not in names})

    def finished(self) -> Self:
        """With no push still to come."""
        histories = {name: (*one[:-1], one[-1]._replace(halfway=False)) for name, one in self.histories.items()}
        return self._replace(histories=histories)

    def trimmed(self, keep: int) -> Self:
        """Enough for `keep` versions of each, and to tell that they go in step."""
        return self._replace(histories={name: one[-2 * keep - 3 :] for name, one in self.histories.items()})


def resumable(history: History, weights: Sequence[int], adapter: Sequence[int]) -> dict[int | None, list[Pairing]]:
    """By the version of the weights. The arguments are the versions on disk, newest first.

    Where the history does not reach those, the newest two go together, and so do equal numbers.
    """
    pairings = [one for one in history if not one.halfway]
    knows_adapter = any(one.adapter.version == adapter[0] for one in history)
    if not weights and not knows_adapter:
        pairings += [Pairing(None, VersionId(version, None), "adapter") for version in adapter]
    elif weights and not (knows_adapter and any(_version(one.weights) == weights[0] for one in history)):
        numbers = [(weights[0], adapter[0]), *((version, version) for version in set(weights) & set(adapter))]
        pairings += [Pairing(VersionId(first, None), VersionId(second, None), "adapter") for first, second in numbers]
    found: dict[int | None, list[Pairing]] = {}
    for one in pairings:
        found.setdefault(_version(one.weights), []).append(one)
    return found


def resumed(history: History, weights: VersionId | None, adapter: VersionId) -> History:
    """The history up to where these two were served."""
    for place in reversed(range(len(history))):
        one = history[place]
        if (one.weights, one.adapter) == (weights, adapter) and not one.halfway:
            return history[: place + 1]
    return (Pairing(weights, adapter, "adapter"),)


def read(root: Path) -> dict[str, History]:
    """Nothing, of a directory that has no such record."""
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
    """Adapters with no weights need no record. The keys are the format."""
    path, partial = root / FILE, root / f"{FILE}.partial"
    if not (pairings.weights and pairings.histories):
        path.unlink(missing_ok=True)
        return
    rows = {name: [one._asdict() for one in history] for name, history in pairings.histories.items()}
    try:
        partial.write_text(json.dumps({"format": FORMAT, "adapters": rows}))
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    flush(root)


def _followed(history: History, new: Pairing) -> History:
    """A step that changes both takes two pushes, and only their version numbers tell that they are one step."""
    if not history:
        return (new,)
    *earlier, last = history
    answers = new.pushed != last.pushed
    if (new.weights, new.adapter) == (last.weights, last.adapter):
        return (*earlier, last._replace(halfway=False)) if answers else history
    if answers and new.is_level and last.weights and not last.is_level:
        last = last._replace(halfway=True)
    in_step = len(earlier) > 1 and all(one.is_level and not one.halfway for one in (earlier[-2], last))
    return (*earlier, last, new._replace(halfway=in_step or _rewinds_alone(history, new)))


def _rewinds_alone(history: History, new: Pairing) -> bool:
    """Whether one of the two goes back, to before the other last moved on."""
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
