"""The sum of updates: each tensor's newest values, and no others. So it is never larger than the model."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

from weightsync.weights import buckets
from weightsync.weights.buckets import Bucket, BucketWriter, Held
from weightsync.weights.manifest import Entry, Piece, WeightsManifest


class Term(NamedTuple, Generic[Held]):
    """An update under the engine's own names."""

    manifest: WeightsManifest
    held: Sequence[Held]
    buckets: Sequence[Bucket]  # what each of `held` holds


def summed(terms: Sequence[Term[Held]], put: Callable[[Bucket], Held]) -> tuple[WeightsManifest, list[Held]]:
    """Of updates in their order. Buckets are kept as they are, unless they are partly outdated or could be joined."""
    newest: dict[str, Entry] = {}
    sizes: Counter[int] = Counter()
    places: list[tuple[Term[Held], int]] = []  # each bucket's term, and its number there
    for term in terms:
        for entry in term.manifest.entries:
            pieces = tuple(piece._replace(bucket=len(places) + piece.bucket) for piece in entry.pieces)
            newest.pop(entry.full_name, None)  # so that the entries stay in the order of their bytes
            newest[entry.full_name] = entry._replace(pieces=pieces)
            for piece in pieces:
                sizes[piece.bucket] += piece.nbytes
        places += [(term, number) for number in range(len(term.held))]

    kept = {bucket: number for number, bucket in enumerate(_worth_keeping(list(newest.values()), sizes))}
    filler = BucketWriter(put, [places[bucket][0].held[places[bucket][1]] for bucket in kept])
    opened: dict[int, Bucket] = {}
    entries = []
    for entry in newest.values():
        moved: list[Piece] = []
        for piece in entry.pieces:
            if piece.bucket in kept:
                moved.append(piece._replace(bucket=kept[piece.bucket]))
                continue
            if piece.bucket not in opened:
                term, number = places[piece.bucket]
                opened.clear()  # before the next is fetched
                opened[piece.bucket] = term.buckets[number]
            moved += filler.add(opened[piece.bucket][piece.slot].copy())  # a view would hold its whole bucket
        entries.append(entry._replace(pieces=tuple(moved)))
    filler.flush()
    return terms[-1].manifest._replace(entries=tuple(entries)), filler.held


def _worth_keeping(entries: Sequence[Entry], sizes: Counter[int]) -> list[int]:
    live: Counter[int] = Counter()
    for entry in entries:
        for piece in entry.pieces:
            live[piece.bucket] += piece.nbytes
    full = [bucket for bucket in live if live[bucket] == sizes[bucket] >= buckets.BUCKET_BYTES // 2]
    others = live.keys() - set(full)
    alone = len(others) == 1 and all(live[bucket] == sizes[bucket] for bucket in others)
    return sorted(live if alone else full)
