"""The first of many regexes that matches a path, found without trying them all.

Each regex is filed under some text that all its matches contain, and is tried only on paths that have that text. So the
index can only rule a regex out, and `re` alone says what matches. This is the one file that leans on `re`'s parser.
"""

import heapq
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from lora.errors import AdapterError, quoted

MAX_LENGTH = 1 << 20  # of one regex
MAX_MISSES = 1000  # regexes tried in vain on one path

Text = tuple[str, ...]  # words with any one character between them, as the dots in a plain module name are wildcards
Clue = frozenset[Text]  # every match contains one of these
_NO_CLUE: Clue = frozenset({("",)})


@dataclass(slots=True)
class _Node:
    """A tree of texts, with a level for each word."""

    children: dict[str, "_Node"] = field(default_factory=dict)
    lengths: set[int] = field(default_factory=set)  # of the children's words
    numbers: list[int] = field(default_factory=list)  # the regexes whose text ends here


class Patterns:
    """The keys of PEFT's `rank_pattern` or `alpha_pattern`: regexes on the end of a module path."""

    def __init__(self, what: str, keys: Iterable[str]) -> None:
        self._what = what
        self._keys = list(keys)
        self._regexes: list[re.Pattern[str]] = []
        self._root = _Node()
        clues = [self._add(key) for key in self._keys]
        counts = Counter(text for own in clues for text in set().union(*own))
        for number, own in enumerate(clues):
            rarest = min(own, key=lambda clue: (max(counts[text] for text in clue), -_length(clue)), default=_NO_CLUE)
            for text in rarest:
                self._file(text, number)

    def first(self, path: str) -> str | None:
        """The first key that matches."""
        if not self._regexes:
            return None
        for misses, number in enumerate(self._candidates(path)):
            if misses > MAX_MISSES:
                raise AdapterError(
                    f"{self._what} has more regexes that might match {path} than the limit of {MAX_MISSES:,}; "
                    "use the layers' names"
                )
            if self._regexes[number].match(path):
                return self._keys[number]
        return None

    def _add(self, key: str) -> list[Clue]:
        if len(key) > MAX_LENGTH:
            raise AdapterError(f"{self._what} has a key of {len(key):,} characters, past the limit of {MAX_LENGTH:,}")
        regex = rf"(.*\.)?({key})$"  # as PEFT has it, to the numbers of the groups
        try:
            self._regexes.append(re.compile(regex))
            return list(_clues(_parser.parse(regex)))
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise AdapterError(f"{self._what} has a bad regex, {quoted(key)}: {error}") from None

    def _file(self, text: Text, number: int) -> None:
        node = self._root
        for word in text:
            if word not in node.children:
                node.children[word] = _Node()
                node.lengths.add(len(word))
            node = node.children[word]
        node.numbers.append(number)

    def _candidates(self, path: str) -> Iterable[int]:
        """In order, the regexes whose text is in `path`."""
        reached: dict[int, _Node] = {}
        places = [(self._root, start) for start in range(len(path) + 1)]
        while places:
            node, start = places.pop()
            for length in node.lengths:
                stop = start + length
                if stop <= len(path) and (child := node.children.get(path[start:stop])):
                    reached[id(child)] = child
                    places.append((child, stop + 1))
        return heapq.merge(*(node.numbers for node in reached.values() if node.numbers))


def _clues(parsed: Any) -> Iterator[Clue]:
    """From each stretch of plain characters, and from each choice whose every branch has a clue."""
    items = list(_ungrouped(parsed))
    for plain, stretch in itertools.groupby(items, lambda item: item[0] in (_parser.LITERAL, _parser.ANY)):
        if plain:
            text = "".join("." if operation is _parser.ANY else chr(code) for operation, code in stretch)
            if text := text.strip("."):
                yield frozenset({tuple(text.split("."))})
    for operation, argument in items:
        if operation is _parser.BRANCH:
            longest = [max(_clues(branch), key=_length, default=_NO_CLUE) for branch in argument[1]]
            if _NO_CLUE not in longest:
                yield frozenset().union(*longest)


def _ungrouped(parsed: Any) -> Iterator[tuple[Any, Any]]:
    """A group with flags stays shut, as it may ignore case."""
    for operation, argument in parsed.data:
        if operation is _parser.SUBPATTERN and not argument[1]:
            yield from _ungrouped(argument[3])
        else:
            yield operation, argument


def _length(clue: Clue) -> int:
    return min(sum(map(len, text)) for text in clue)
