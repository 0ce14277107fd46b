"""The first key of PEFT's `rank_pattern` or `alpha_pattern` that matches a module's path.

Each key is a regex on the end of the path. Most are only a layer's name, and those are looked up. The rest are tried in
order, by the `regex` package, which can stop one that backtracks without end.
"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import regex

from lora.errors import AdapterError, quoted

MAX_LENGTH = 1 << 20  # of one key, and of all the regexes with their repeats written out
MAX_TRIES = 1000  # regexes and shapes of name, each of which is tried on every path
_SECONDS = 2.0  # of processor time that the regexes may take, and
_SECONDS_A_TRY = 1e-4  # as much again for each try

_NAME = re.compile(r"(?P<start>\^|\.\*|)(?P<name>(?:[\w.-]|\\[.-])+)\$*")
_ANY = re.compile(r"(?<!\\)\.")
_REPEAT = re.compile(r"\{([^{},]*)|\)\s*\+")


class _Shape(NamedTuple):
    """Names that can be looked up together. A bare dot matches any character, so it parts a name into words."""

    start: str  # "^" for the whole path, "" for whole levels at its end, and ".*" for any end
    lengths: tuple[int, ...]  # of the words

    def words_of(self, path: str) -> tuple[str, ...] | None:
        """Those of the name of this shape that would match."""
        at = len(path) - sum(self.lengths) - len(self.lengths) + 1
        if at < 0 or (at and self.start != ".*" and (self.start or path[at - 1] != ".")):
            return None
        words = []
        for length in self.lengths:
            words.append(path[at : at + length])
            at += length + 1
        return tuple(words)


class Patterns:
    def __init__(self, what: str, keys: Iterable[str]) -> None:
        self._what = what
        self._keys = list(keys)
        self._names: dict[_Shape, dict[tuple[str, ...] | None, int]] = defaultdict(dict)  # to the keys' numbers
        self._seconds_left = _SECONDS
        regexes = {}
        for number, key in enumerate(self._keys):
            if len(key) > MAX_LENGTH:
                raise AdapterError(f"{what} has a key of {len(key):,} characters, past the limit of {MAX_LENGTH:,}")
            if plain := _NAME.fullmatch(key):
                words = tuple(word.replace("\\", "") for word in _ANY.split(plain["name"]))
                self._names[_Shape(plain["start"], tuple(map(len, words)))].setdefault(words, number)
            else:
                regexes[number] = key
        if len(regexes) + len(self._names) > MAX_TRIES:
            raise AdapterError(f"{what} has more regexes than the limit of {MAX_TRIES:,}; use the layers' names")
        if sum(map(_written_out, regexes.values())) > MAX_LENGTH:
            longest = quoted(max(regexes.values(), key=_written_out))
            raise AdapterError(
                f"{what} has a bad regex, {longest}: with their repeats written out, its regexes are past the limit "
                f"of {MAX_LENGTH:,} characters"
            )
        self._regexes = {number: self._compiled(key) for number, key in regexes.items()}

    def first(self, path: str) -> str | None:
        """The first key that matches."""
        none = len(self._keys)
        found = min((names.get(shape.words_of(path), none) for shape, names in self._names.items()), default=none)
        for number in self._regexes:
            if number > found:
                break
            if self._matches(number, path):
                return self._keys[number]
        return None if found == none else self._keys[found]

    def _compiled(self, key: str) -> "regex.Pattern[str]":
        pattern = rf"(.*\.)?({key})$"  # as PEFT has it, to the numbers of the groups
        try:
            re.compile(pattern)  # `regex` takes more than PEFT does
            return regex.compile(pattern, cache_pattern=False)
        except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
            raise AdapterError(f"{self._what} has a bad regex, {quoted(key)}: {error}") from None

    def _matches(self, number: int, path: str) -> bool:
        started = time.thread_time()
        try:
            match = self._regexes[number].match(path, timeout=_SECONDS)
            self._seconds_left += _SECONDS_A_TRY - (time.thread_time() - started)
        except TimeoutError:
            self._seconds_left = 0
        if self._seconds_left <= 0:
            raise AdapterError(
                f"{self._what} has a regex that takes too long to match, {quoted(self._keys[number])}; "
                "use the layers' names"
            )
        return match is not None


def _written_out(key: str) -> float:
    """A bound on its length once `regex` has compiled it, which copies what must be repeated."""
    counts = (re.sub(r"\D", "", count) or "1" for count in _REPEAT.findall(key))
    return len(key) * math.prod(float(count) + 1 for count in counts)
