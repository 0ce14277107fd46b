"""Which adapters are asked for, by name."""

from collections.abc import Iterable, Iterator, Mapping

POLICY = "policy"


class Scales(Mapping[str, float]):
    """Names with their scales, in the order in which they are added. Unlike a dict's, that order counts in `==`."""

    def __init__(self, entries: Iterable[tuple[str, float]] = ()) -> None:
        self._scales = dict(entries)

    def __getitem__(self, name: str) -> float:
        return self._scales[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scales)

    def __len__(self) -> int:
        return len(self._scales)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return repr(self._scales)
