"""The order of updates: each name's version only rises, and a rewind of the policy abandons what followed it."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from lora.errors import warn_user
from lora.validation import check_int
from weightsync.errors import UpdateError

POLICY = "policy"
WEIGHTS = "weights"


@dataclass(frozen=True)
class Receipt:
    """An engine's confirmation that it holds an update, as returned by `update_lora` and `update_weights`.

    Attributes:
        name: The adapter's name, or `"weights"` for an update of weights.
        version: The update's version. It is `None` for the adapter that an engine was started with.
        digest: The hash of the update's contents.
        layers: The number of layers in the adapter, or the number of tensors in an update of weights.
    """

    name: str
    version: int | None
    digest: str
    layers: int
    is_weights: ClassVar[bool] = False
    """Whether the receipt is for an update of weights rather than of an adapter."""


@dataclass(frozen=True)
class WeightsReceipt(Receipt):
    """The receipt of an update of weights. Its name is `WEIGHTS`, which an adapter may have too."""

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
        return f"version {self.version} of " + ("the weights" if self.is_weights else f"{self.name!r}")


class VersionId(NamedTuple):
    """One version of an adapter, or of the weights."""

    version: int
    digest: str | None  # None where only the number is known

    def describes(self, other: "VersionId") -> bool:
        """Tell whether `other` has this number, and this digest if that is known."""
        return self.version == other.version and self.digest in (None, other.digest)


def checked_version(version: int) -> int:
    """Return a version that a caller gave, as an int."""
    return check_int("version", version, 0, 2**63 - 1)


class Versions:
    """The latest version that an engine has had of each adapter, and of the weights."""

    def __init__(self) -> None:
        # Removing an adapter does not clear its entry: a restarted trainer's old version is stale all the same.
        self._latest: dict[tuple[str, bool], VersionId] = {}
        self.abandoned: set[str] = set()  # the adapters of a run that the policy has been rewound from
        # The latest version of the policy that each other adapter can have been made from: the first pushed after it.
        self._made_by: dict[str, float] = {}
        # The adapters pushed since the policy last was. True for one that was rewound or sent again, as at a restart.
        self._since_policy: dict[str, bool] = {}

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

    def abandoned_by(self, pushed: Header | Receipt) -> list[str]:
        """Return the adapters that may come from the steps that this push undoes, such as an average of the policy."""
        latest = self._latest.get((POLICY, False))
        if pushed.name != POLICY or pushed.version is None or latest is None:
            return []
        if pushed.version > latest.version or (pushed.version, pushed.digest) == latest:
            return []
        abandoned = []
        for name, made_by in self._made_by.items():
            # Its last version may have been pushed for a step whose policy never was.
            numbered_later = pushed.version < self._latest[name, False].version <= latest.version + 1
            pushed_later = made_by >= pushed.version and not self._since_policy.get(name)
            if numbered_later or pushed_later:
                abandoned.append(name)
        return abandoned

    def record(self, receipt: Receipt) -> None:
        """Note an update that has been committed."""
        if receipt.version is None:
            return
        key = (receipt.name, receipt.is_weights)
        stamp = VersionId(receipt.version, receipt.digest)
        previous = self._latest.get(key)
        if receipt.name == POLICY and stamp != previous:
            self.abandoned.update(self.abandoned_by(receipt))
            for name in self._since_policy:
                self._made_by[name] = min(self._made_by[name], stamp.version)
            self._since_policy.clear()
        elif receipt.name != POLICY and not receipt.is_weights:
            self._record_beside_policy(receipt.name, stamp, previous)
        self._latest[key] = stamp

    def _record_beside_policy(self, name: str, stamp: VersionId, previous: VersionId | None) -> None:
        self.abandoned.discard(name)
        self._since_policy[name] = previous is not None and stamp.version <= previous.version
        if previous is None and stamp.version == 0:  # a fixed adapter, until it changes
            self._made_by[name] = -math.inf
        elif stamp != previous:
            self._made_by[name] = math.inf


def warn_if_unchanged(before: Receipt | None, receipt: Receipt) -> None:
    """Warn if a new version has the same digest as the one before it."""
    if before and before.digest == receipt.digest and before.version not in (None, receipt.version):
        warn_user(
            f"version {receipt.version} of {receipt.name!r} has the same digest as version {before.version}: "
            "the weights did not change. Is the trainer publishing a frozen copy?"
        )
