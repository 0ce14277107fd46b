"""What an engine, a rank or a group is serving: its sleep level, its adapters and their versions."""

from collections.abc import Collection
from typing import Any, NamedTuple

from lora import AdapterError
from lora.errors import quoted
from rollout.errors import EngineAsleep, StaleVersion
from weightsync import Receipt
from weightsync.versions import Versions

POLICY = "policy"


class Depth(NamedTuple):
    """How deeply an engine sleeps. The default is awake."""

    level: int = 0
    lora_released: bool = False

    def deepened(self, level: int, release_lora: bool) -> "Depth":
        """After a call of `sleep`, which never goes up."""
        return Depth(max(level, self.level), bool(release_lora) or self.lora_released)


class State:
    def __init__(self) -> None:
        self.level = 0  # awake
        self.adapters: dict[str, Receipt] = {}
        # Replaced by an update that overtook, and held until the requests that began on them have ended. Oldest first.
        self.retired: list[Receipt] = []
        self._versions = Versions()

    def check_version(self, receipt: Receipt, *, rewind: bool) -> None:
        if receipt.version is not None:
            self._versions.check(receipt.name, receipt.version, receipt.digest, rewind=rewind)

    def displaced_by(self, receipt: Receipt, in_use: Collection[Receipt]) -> Receipt | None:
        """The adapter that nothing will need once `receipt` is recorded."""
        previous = self.adapters.get(receipt.name)
        return None if previous == receipt or previous in in_use else previous

    def record(self, receipt: Receipt, in_use: Collection[Receipt]) -> None:
        previous = self.adapters.get(receipt.name)
        if previous and previous in in_use:
            self.retired.append(previous)
        self.release(receipt)
        if receipt.version is not None:
            self._versions.record(receipt.name, receipt.version, receipt.digest)
        self.adapters[receipt.name] = receipt

    def release(self, receipt: Receipt) -> bool:
        """Whether it was retired. It no longer is."""
        if receipt not in self.retired:
            return False
        self.retired.remove(receipt)
        return True

    def held(self) -> list[Receipt]:
        """In an order in which committing them, with the retired ones in use, gives this state."""
        return [*self.retired, *self.adapters.values()]

    def named(self, name: str) -> Receipt:
        if name not in self.adapters:
            raise AdapterError(f"there is no adapter named {name!r}; the engine has {list(self.adapters)}")
        return self.adapters[name]

    def check_awake(self) -> None:
        if self.level:
            raise EngineAsleep("the engine is asleep; call wake() first")

    def resolve_adapter(self, name: str | None, scale: float, min_version: int | None) -> Receipt | None:
        """The adapter that a request would get now, or None for the base model. Raises if it cannot be served."""
        self.check_awake()
        if name is None:
            return None
        receipt = self.adapters.get(name) if name == POLICY else self.named(name)
        version = receipt.version if receipt else None
        if min_version is not None and (version is None or version < min_version):
            has = "no version" if version is None else f"version {version}"
            raise StaleVersion(
                f"the request needs version {min_version} of {name!r} or later, and the engine has {has}"
            )
        return receipt if scale else None

    def describe(self) -> dict[str, Any]:
        adapters = {}
        for receipt in list(self.adapters.values()):  # a copy, as another thread may be committing
            adapters[receipt.name] = {"version": receipt.version, "digest": receipt.digest, "layers": receipt.layers}
        return {"state": "asleep" if self.level else "awake", "level": self.level, "adapters": adapters}


def check_level(level: int) -> int:
    if level not in (1, 2):
        raise ValueError(f"the sleep level must be 1 or 2, not {quoted(level)}")
    return level
