"""The rule that each name's version only rises."""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lora.errors import quoted
from weightsync.errors import UpdateError

WEIGHTS = "weights"


@dataclass(frozen=True)
class Receipt:
    """An adapter that an engine holds, or the last update of its other weights."""

    name: str
    version: int | None  # None for the adapter that an engine was started with
    digest: str
    layers: int  # how many bound, which is all of them


@dataclass(frozen=True)
class WeightsReceipt(Receipt):
    """Its name is `WEIGHTS`, which an adapter may have too, and its `layers` are tensors."""


class Stamp(NamedTuple):
    """One version of an adapter, or of the weights."""

    version: int
    digest: str | None  # None where only the number is known

    def describes(self, other: "Stamp") -> bool:
        return self.version == other.version and self.digest in (None, other.digest)


def abandoned_by(name: str, pushed: Receipt | Stamp, served: Mapping[str, Receipt | Stamp]) -> list[str]:
    """If this push rewinds "policy", the adapters that kept pace with it beyond that version, such as its average.

    One of them may have been pushed for a step whose policy never was.
    """
    previous = served.get(name)
    if name != "policy" or previous is None or previous == pushed:
        return []
    if pushed.version is None or previous.version is None or pushed.version > previous.version:
        return []
    beyond = range(pushed.version + 1, previous.version + 2)
    return [other for other, one in served.items() if other != name and (one.version or 0) in beyond]


def checked_version(version: int) -> int:
    if isinstance(version, bool) or not isinstance(version, numbers.Integral) or not 0 <= int(version) < 2**63:
        raise ValueError(f"version must be a whole number from 0, not {quoted(version)}")
    return int(version)


class Versions:
    def __init__(self) -> None:
        # Removing an adapter does not clear its entry: a restarted trainer's old version is stale all the same.
        self._latest: dict[str, tuple[int, str]] = {}

    def check(self, name: str, version: int, digest: str, *, rewind: bool) -> None:
        if rewind or name not in self._latest:
            return
        latest, known = self._latest[name]
        if version < latest:
            raise UpdateError(
                f"version {version} of {name!r} is stale: the engine has had version {latest}. "
                "If the trainer resumed from an older checkpoint, pass rewind=True"
            )
        if version == latest and digest != known:
            raise UpdateError(
                f"version {version} of {name!r} was already pushed with the digest {known}, not {digest}; "
                "give new weights a new version"
            )

    def record(self, name: str, version: int, digest: str) -> None:
        self._latest[name] = version, digest


def warn_if_unchanged(before: Receipt | None, receipt: Receipt) -> None:
    if before and before.digest == receipt.digest and before.version not in (None, receipt.version):
        warnings.warn(
            f"version {receipt.version} of {receipt.name!r:.200} has the same digest as version {before.version}: "
            "the weights did not change. Is the trainer publishing a frozen copy?",
            stacklevel=4,
        )
