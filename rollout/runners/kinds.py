"""Short names for what samples must have in common to share a batch, the same in every process."""

import json
import uuid
from collections.abc import Hashable

import xxhash

from rollout.families import Family
from rollout.groups import frozen
from rollout.sampling.spec import Conditioning, SamplingSpec


class BatchKeys:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._known: list[tuple[object, Hashable]] = []  # a family's keys can be compared, but not always hashed

    def of(self, spec: SamplingSpec, shape: tuple[int, ...], conditioning: Conditioning | None) -> Hashable:
        """`conditioning` is None for samples that have no step left to take."""
        settings = {name: value for name, value in spec.settings.items() if name not in self._family.request_settings}
        common = json.dumps(settings, sort_keys=True, default=repr), spec.schedule.timesteps, shape
        key = common, None if conditioning is None else self._family.batch_key(conditioning)
        for other, kind in reversed(self._known):
            if other == key:
                return kind
        kind = xxhash.xxh3_128_hexdigest(repr(frozen(key)).encode())
        if any(kind == taken for _, taken in self._known):  # unequal keys that print alike
            kind = uuid.uuid4().hex
        self._known.append((key, kind))
        return kind
