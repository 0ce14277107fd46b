"""The rule that each name's version only rises."""

import warnings
from dataclasses import dataclass

from weightsync.errors import UpdateError


@dataclass(frozen=True)
class Receipt:
    """An adapter that an engine holds."""

    name: str
    version: int | None  # None for the adapter that an engine was started with
    digest: str
    layers: int  # how many bound, which is all of them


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
            "the weights did not change. Is the trainer publishing a frozen adapter?",
            stacklevel=4,
        )
