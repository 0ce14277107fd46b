"""Cutting a request's samples into batches, and into replicas' shares. No tensor is involved."""

import itertools
from collections.abc import Callable, Iterable, Iterator


def batches(items: Iterable[int], most: int | None, kind: Callable[[int], object]) -> Iterator[list[int]]:
    """Consecutive runs of one `kind`, each of at most `most` items."""
    for _, alike in itertools.groupby(items, kind):
        run = list(alike)
        size = most or len(run)
        yield from (run[at : at + size] for at in range(0, len(run), size))


def shares(samples: range, replicas: int, most: int | None) -> list[range]:
    """Even, consecutive shares. Given batches enough to go round, they are those that one replica would run."""
    unit = most if most and len(samples) > most * (replicas - 1) else 1
    units = -(-len(samples) // unit)
    edges = [-(-units * number // replicas) * unit for number in range(replicas + 1)]
    return [share for start, stop in itertools.pairwise(edges) if (share := samples[start:stop])]
