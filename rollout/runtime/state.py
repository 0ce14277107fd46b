"""What an engine, a rank or a group is serving: its sleep level, its adapters and weights, and their versions."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

from lora import AdapterError
from rollout.errors import EngineAsleep, StaleVersion
from rollout.result.policy import POLICY, Base, Loaded, Policy, Scales
from rollout.runtime.work import Stack
from weightsync import Receipt
from weightsync.versions import Versions


class SleepDepth(NamedTuple):
    """How deeply an engine sleeps. The default is awake."""

    level: int = 0
    lora_released: bool = False

    def deepened(self, level: int, release_lora: bool) -> "SleepDepth":
        """Return the depth after a call of `sleep`, which never makes it shallower."""
        return SleepDepth(max(level, self.level), release_lora or self.lora_released)


class State:
    """The sleep level, and the receipt of each update that is being served. It holds no tensors."""

    def __init__(self) -> None:
        self.level = 0  # awake
        self.adapters: dict[str, Receipt] = {}
        # Replaced by an update that overtook, and held until the requests that began on them have ended. Oldest first.
        self.retired: list[Receipt] = []
        self.loaded: list[str] = []  # the names of the pipeline's own PEFT adapters
        self.weights: Receipt | None = None  # of the last update of weights that are not LoRA
        self.calls = 0  # how many have come; between any two, the caller may have changed the pipeline
        self.base_is_edited = False  # whether the pipeline's owner has changed a denoiser
        self.versions = Versions()

    def preceding(self, receipt: Receipt) -> Receipt | None:
        """Return the version that `receipt` would replace."""
        return self.weights if receipt.is_weights else self.adapters.get(receipt.name)

    @property
    def weights_version(self) -> int | None:
        return self.weights.version if self.weights else None

    def displaced_by(self, receipt: Receipt, in_use: Collection[Receipt]) -> Receipt | None:
        """Return the version that nothing will need once `receipt` is recorded."""
        previous = self.preceding(receipt)
        return None if previous == receipt or previous in in_use else previous

    def record(self, receipt: Receipt, in_use: Collection[Receipt]) -> None:
        """Record a committed update. The adapter that it replaces is retired if it is `in_use`."""
        self.versions.record(receipt)
        if receipt.is_weights:
            self.weights = receipt
            return
        previous = self.adapters.get(receipt.name)
        if previous and previous in in_use:
            self.retired.append(previous)
        self.release(receipt)
        self.adapters[receipt.name] = receipt

    def release(self, receipt: Receipt) -> bool:
        """Forget a retired adapter, and return whether it was retired."""
        if receipt not in self.retired:
            return False
        self.retired.remove(receipt)
        return True

    def held(self) -> list[Receipt]:
        """Return the adapters in an order in which committing them, with the retired ones in use, gives this state."""
        return [*self.retired, *self.adapters.values()]

    def named(self, name: str) -> Receipt:
        """Return the receipt of the adapter called `name`, or raise `AdapterError`."""
        if name not in self.adapters:
            own = f", on top of {self.loaded} that only its pipeline can change" if self.loaded else ""
            raise AdapterError(f"there is no adapter named {name!r}; the engine has {list(self.adapters)}{own}")
        return self.adapters[name]

    def check_awake(self) -> None:
        if self.level:
            raise EngineAsleep("the engine is asleep; call wake() first")

    def resolve(self, scales: Scales, min_version: int | None) -> Stack:
        """Return the stack that a request would get now, or raise if it cannot be served.

        A name means a pushed adapter if there is one, and "policy" never means another.
        """
        self.check_awake()
        entries: list[tuple[Receipt, float]] = []
        restated = []
        for name, scale in scales.items():
            if name == POLICY and name not in self.adapters:
                continue
            if name in self.loaded and name not in self.adapters:
                if entries and scale:
                    raise AdapterError(
                        f"{name!r} is loaded into the pipeline, so it is added before any pushed adapter; "
                        "name it first, or push it with update_lora instead of loading it"
                    )
                restated.append((name, scale))
                continue
            receipt = self.named(name)
            if scale and name in self.versions.abandoned:
                raise StaleVersion(
                    f"version {receipt.version} of {name!r} may be from the run that was abandoned when {POLICY!r} "
                    f"was rewound; push {name!r} again, with rewind=True"
                )
            if scale:
                entries.append((receipt, scale))
        if min_version is not None:
            self._check_fresh(next(reversed(list(scales)), None), min_version)
        return Stack(tuple(entries), Scales(restated))

    def policy(
        self, base: Base | None, stack: Stack, loaded: tuple[Loaded, ...] = (), others: str | None = None
    ) -> Policy:
        """Return the policy to stamp on samples that are made now."""
        return Policy(base, stack.applied(), loaded, self.weights_version, others, tuple(self.adapters), time.time())

    def describe(self) -> dict[str, Any]:
        """Return the state's part of `status`."""
        adapters = {}
        for receipt in list(self.adapters.values()):  # a copy, as another thread may be committing
            adapters[receipt.name] = {"version": receipt.version, "digest": receipt.digest, "layers": receipt.layers}
        state = "asleep" if self.level else "awake"
        described: dict[str, Any] = {"state": state, "level": self.level, "adapters": adapters}
        if self.loaded:
            described["loaded_adapters"] = list(self.loaded)
        if weights := self.weights:
            described["weights"] = {"version": weights.version, "digest": weights.digest}
        return described

    def _check_fresh(self, name: str | None, min_version: int) -> None:
        """Refuse a version below `min_version`. A trainer that pushes no adapter counts its steps by the weights."""
        if name is None or (name == POLICY and self.weights and name not in self.adapters):
            what, served = "the weights", self.weights
        else:
            what, served = repr(name), self.adapters.get(name)
        version = served.version if served else None
        if version is None or version < min_version:
            has = "no version" if version is None else f"version {version}"
            raise StaleVersion(f"the request needs version {min_version} of {what} or later, and the engine has {has}")
