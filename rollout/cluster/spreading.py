"""Putting replicas that take a fraction of a GPU on different cards.

Ray puts a fraction on the fullest card that has room, whatever the strategy, and cannot be asked for a card. So this
takes one share after another, looks where each has landed, keeps those on the cards with the fewest of the group's
replicas, and frees the rest.
"""

import collections
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollout.cluster.errands import Card, card_of
from rollout.cluster.rooms import PlacementGroups, free

_SEARCH_SECONDS = 60.0  # after which it makes do with the cards that it has seen


class ReplicaBundle(NamedTuple):
    """A placement group for one replica."""

    room: Any
    card: Card


async def spread(
    rooms: PlacementGroups, bundle: Mapping[str, float], nodes: Sequence[str], taken: Sequence[Card], stay: bool
) -> list[ReplicaBundle]:
    """A seat for each of `nodes`, or none at all if the room has gone.

    `taken` has the card of each of the group's other replicas. Unless told to `stay`, a replica goes to another node
    rather than share a card.
    """
    share = {"GPU": bundle["GPU"]}  # alone, as spare seats would use up the node's CPUs
    load = collections.Counter(taken)
    held: list[Any] = []
    spare: list[ReplicaBundle] = []
    seats: list[ReplicaBundle] = []
    more, end = True, time.monotonic() + _SEARCH_SECONDS
    try:
        for node in nodes:
            while more and all(load[seat.card] for seat in spare) and (not spare or time.monotonic() < end):
                if more := bool(room := await rooms.if_free(share, node)):
                    held.append(room)
                    card = await card_of(room, share["GPU"])
                    if more := card.node == node or not stay:
                        spare.append(ReplicaBundle(room, card))
            if not spare:
                return []
            seat = min(spare, key=lambda seat: load[seat.card])
            spare.remove(seat)
            seats.append(seat)
            load[seat.card] += 1
        if bundle != share:
            for at, seat in enumerate(seats):  # the gap that one leaves is the tightest fit for the whole bundle
                held.remove(seat.room)
                free([seat.room])
                if not (room := await rooms.if_free(bundle, seat.card.node)):
                    return []
                held.append(room)
                seats[at] = ReplicaBundle(room, await card_of(room, share["GPU"]))
                if stay and seats[at].card.node != seat.card.node:
                    return []
        for seat in seats:
            held.remove(seat.room)
        return seats
    finally:
        free(held)
