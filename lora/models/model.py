"""What is particular to one model: the names that other code bases give its layers, and its oddities."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from lora.packing import Packing


class Rows(NamedTuple):
    """The layers that the outputs of another code base's layer belong to, in order."""

    names: tuple[str, ...]
    halves_swapped: bool = False  # as where the original has shift then scale, and diffusers scale then shift
    groups: int = 1  # they are interleaved: the first n-th of each, then the second


Entry = str | tuple[str, ...] | Rows
# From another code base's name to diffusers'. In a key a dot also matches an underscore, `{}` matches a number and `*`
# any text; those fill the entry's `{}` and `*` in order. An entry that needs arithmetic is a function of the model and
# of what they matched. It may name a parameter, for a `.diff`. Of the rows that match, the first that exists wins.
Table = Mapping[str, Entry | Callable[..., Entry | None]]

_HOLE = re.compile(r"(\{\}|\*)")


class InVllm(NamedTuple):
    """How vLLM-Omni's class differs from its checkpoint. It knows that only inside its `load_weights`."""

    members: Mapping[str, list[str]] = {}  # of the model's fused layers, in the model's order
    # Given the model: the checkpoint's layers, as packings of the model's. One with a single member is a new name.
    layers: Callable[[Any], tuple[Packing, ...]] = lambda model: ()
    prefix: str = ""  # the model's place in the checkpoint


@dataclass(frozen=True, eq=False)
class Model:
    """One model's layer names in other code bases, and its oddities."""

    classes: str  # a regex for the name of the class, or of one of its bases
    names: Table = field(default_factory=dict)
    live_names: Table = field(default_factory=dict)  # what a name means instead, in keys that have PEFT's adapter name
    input_layer: str | None = None  # its adapter may be for more or fewer input channels
    unadapted: tuple[str, ...] = ()  # layers that are never called, where PEFT's adapter has no effect
    in_vllm: InVllm | None = None

    def translate(self, root: nn.Module, name: str, live: bool) -> Iterator[Rows]:
        """Yield the layers that each matching row gives for `name`. `live` puts `live_names` first."""
        for table in (self.live_names, self.names) if live else (self.names,):
            for key, holes in matches(table, name):
                entry = table[key]
                if callable(entry):
                    arguments = [int(hole) if hole.isdecimal() else hole for hole in holes]
                    resolved = entry(root, *arguments)
                else:
                    resolved = entry
                if resolved is not None:
                    rows = _rows(resolved)
                    yield rows._replace(names=tuple(_filled(template, holes) for template in rows.names))


def within(theirs: str, ours: str, table: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return the table of a block's layers, given the block's two names."""
    placed: dict[str, Entry] = {}
    for key, entry in table.items():
        rows = _rows(entry)
        placed[f"{theirs}.{key}"] = rows._replace(names=tuple(f"{ours}.{name}" for name in rows.names))
    return placed


def qkv(spelling: str) -> tuple[str, ...]:
    """Return the three names that `spelling` gives with q, k and v in the place of its `?`."""
    return tuple(spelling.replace("?", part) for part in "qkv")


def swapped(name: str) -> Rows:
    """Return the entry for a layer whose two halves of rows are in the other order."""
    return Rows((name,), halves_swapped=True)


def matches(table: Table, name: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each key that matches `name`, with what its holes matched."""
    for key in table:
        if match := _pattern(key).fullmatch(name):
            yield key, match.groups()


@functools.cache
def _pattern(key: str) -> re.Pattern[str]:
    holes = {"{}": r"([0-9]{1,9})", "*": "(.+)"}
    return re.compile("".join(holes.get(part) or re.escape(part).replace(r"\.", "[._]") for part in _HOLE.split(key)))


def _rows(entry: Entry) -> Rows:
    if isinstance(entry, Rows):
        return entry
    return Rows((entry,) if isinstance(entry, str) else entry)


def _filled(name: str, holes: tuple[str, ...]) -> str:
    values = iter(holes)
    return _HOLE.sub(lambda _: next(values), name)
