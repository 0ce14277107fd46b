"""The rule that each name's version only rises."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from lora.errors import quoted
from lora.warning import warn_caller
from weightsync.errors import UpdateError

WEIGHTS = "weights"


@dataclass(frozen=True)
class Receipt:
    """An adapter that an engine holds, or the last update of its other weights."""

    name: str
    version: int | None  # None for the adapter that an engine was started with
    digest: str
    layers: int  # how many bound, which is all of them
    is_weights: ClassVar[bool] = False


@dataclass(frozen=True)
class WeightsReceipt(Receipt):
    """Its name is `WEIGHTS`, which an adapter may have too, and its `layers` are tensors."""

    is_weights: ClassVar[bool] = True


class Header(NamedTuple):
    """What an update claims to be, before any of its bytes has been read."""

    name: str
    version: int
    digest: str
    is_weights: bool = False

    @property
    def title(self) -> str:
        """What messages call the update."""
        return f"version {self.version} of " + ("the weights" if self.is_weights else f"{self.name!r:.200}")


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
    """The latest version that an engine has had of each adapter, and of the weights."""

    def __init__(self) -> None:
        # Removing an adapter does not clear its entry: a restarted trainer's old version is stale all the same.
        self._latest: dict[tuple[str, bool], Stamp] = {}

    def check(self, header: Header, *, rewind: bool) -> None:
        """Raise `UpdateError` if the update is stale, or gives an earlier one's number to other values."""
        latest = self._latest.get((header.name, header.is_weights))
        if rewind or latest is None:
            return
        if header.version < latest.version:
            raise UpdateError(
                f"{header.title} is stale: the engine has had version {latest.version}. "
                "If the trainer resumed from an older checkpoint, pass rewind=True"
            )
        if header.version == latest.version and header.digest != latest.digest:
            raise UpdateError(
                f"{header.title} was already pushed with the digest {latest.digest}, not {header.digest}; "
                "give new weights a new version"
            )

    def record(self, receipt: Receipt) -> None:
        """Note an update that has been committed."""
        if receipt.version is not None:
            self._latest[receipt.name, receipt.is_weights] = Stamp(receipt.version, receipt.digest)


def warn_if_unchanged(before: Receipt | None, receipt: Receipt) -> None:
    if before and before.digest == receipt.digest and before.version not in (None, receipt.version):
        warn_caller(
            f"version {receipt.version} of {receipt.name!r:.200} has the same digest as version {before.version}: "
            "the weights did not change. Is the trainer publishing a frozen copy?"
        )
