"""Seeded noise, which does not depend on a sample's batch, replica or device, and a request's own generators.

A request may be run in parts, again or in another process, so it keeps a generator's state and not the generator.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora.errors import quoted

START = -1  # the draw for the starting latent; a step's draw is its index
UNSEEDED = -2  # for whatever a stock pipeline draws without the generator that it was given
_NEXT = -1  # in the place of a row, for the seed with which the caller's generator goes on


class NoiseKey(NamedTuple):
    """The numbers that decide one sample's seeded noise."""

    seed: int
    group: int
    member: int

    @classmethod
    def of(cls, seed: int, own_seed: bool, group: int, member: int) -> "NoiseKey":
        """Return a sample's key. A prompt with a seed to itself counts as the first of a request with that seed."""
        return cls(seed, 0 if own_seed else group, member)


def key(seed: int, group: int, member: int, draw: int) -> int:
    """Return the 128-bit seed of one draw of one sample."""
    text = f"lorasync noise 1: {seed} {group} {member} {draw}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")


def normal(samples: Sequence[tuple[int, int, int]], draw: int, shape: Sequence[int]) -> torch.Tensor:
    """Draw float32 normal noise on the host, with one row for each (seed, group, member)."""
    noise = np.empty((len(samples), *shape), dtype=np.float32)
    for row, (seed, group, member) in enumerate(samples):
        # NumPy has frozen RandomState's streams. Torch's keep only 32 bits of a seed, and vary with the processor.
        noise[row] = np.random.RandomState(np.random.PCG64(key(seed, group, member, draw))).standard_normal(shape)
    return torch.from_numpy(noise)


@dataclass(frozen=True)
class SavedGenerators:
    """One generator or a list of them, as they were when a request was made."""

    device_type: str
    states: tuple[bytes, ...]  # one for each entry of the list
    first_uses: tuple[int, ...]  # for each entry, the first that is the same object, and so draws from the same stream

    @classmethod
    def of(cls, given: Any, rows: int) -> "SavedGenerators":
        """Save one generator, or a list with one for each of `rows` starting latents."""
        saved = given if isinstance(given, cls) else cls._save(_listed(given))
        if len(saved.states) not in (1, rows):
            raise ValueError(
                f"generator has {len(saved.states)} entries for {rows} starting latents; give one generator, "
                "or one for each sample (with shared_noise, for each prompt)"
            )
        return saved

    @classmethod
    def _save(cls, generators: Sequence[Any]) -> "SavedGenerators":
        if not generators or not all(isinstance(generator, torch.Generator) for generator in generators):
            raise ValueError(f"generator must be a torch.Generator or a list of them, not {quoted(generators)}")
        device_types = sorted({generator.device.type for generator in generators})
        if len(device_types) > 1:
            raise ValueError(f"the generators must be on one kind of device, not on {' and '.join(device_types)}")
        firsts: dict[int, int] = {}
        first_uses = tuple(firsts.setdefault(id(generator), row) for row, generator in enumerate(generators))
        states = {row: _state(generators[row]) for row in firsts.values()}
        return cls(device_types[0], tuple(states[first] for first in first_uses), first_uses)

    def seed(self, groups: int) -> int | tuple[int, ...]:
        """Return the seed of a request that gives none. From a list, each prompt has a seed of its own."""
        if len(self.states) == 1:
            return self._seed_of(0)
        per_group = len(self.states) // groups
        return tuple(self._seed_of(group * per_group) for group in range(groups))

    def restore(self, device: torch.device) -> list[torch.Generator]:
        """Return new generators in the saved states, for a model on `device`."""
        restored = {first: self._restored(first, device) for first in set(self.first_uses)}
        return [restored[first] for first in self.first_uses]

    def for_sample(self, row: int, device: torch.device) -> torch.Generator:
        """Return a generator for a call that makes only that sample.

        Of samples that share a generator, the first has its state and the others have seeds made from it.
        """
        first = self._first_use(row)
        generator = self._restored(first, device)
        return generator if row == first else generator.manual_seed(self._seed_of(row))

    def _first_use(self, row: int) -> int:
        return self.first_uses[row] if len(self.states) > 1 else 0

    def _seed_of(self, row: int) -> int:
        first = self._first_use(row)
        return _derived_seed(self.states[first], row - first)

    def _restored(self, row: int, device: torch.device) -> torch.Generator:
        if self.device_type not in ("cpu", device.type):
            raise ValueError(f"generator is on {self.device_type} and the model on {device}; use torch.Generator()")
        generator = torch.Generator("cpu" if self.device_type == "cpu" else device)
        return generator.set_state(torch.frombuffer(bytearray(self.states[row]), dtype=torch.uint8))


def advance(given: Any) -> None:
    """Move the caller's generators on, so that the next request that is made with them has new noise.

    How much a stock call would draw depends on the model, which a request does not know. Drawing less would make the
    next noise a shifted copy of this one, so each is seeded anew from its own state.
    """
    for generator in _listed(given):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(_derived_seed(_state(generator), _NEXT))


def draw(generators: list[torch.Generator], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Draw a batch of noise as diffusers does, and return it on the host."""
    from diffusers.utils.torch_utils import randn_tensor

    return randn_tensor(tuple(shape), generators, generators[0].device, dtype).cpu()


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def _derived_seed(state: bytes, number: int) -> int:
    digest = hashlib.blake2b(state + str(number).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
