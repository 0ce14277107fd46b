"""Checking, publishing and fetching an update of weights."""

from typing import Any

from weightsync.weights.update import WeightsRefs
from weightsync.weights.update import checked_weights as checked

__all__ = ["WeightsRefs", "as_refs", "as_update", "checked"]


def as_refs(source: Any) -> Any:
    return source.published()


def as_update(source: Any, timeout: float) -> Any:
    return source.fetched(timeout)
