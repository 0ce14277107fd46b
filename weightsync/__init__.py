"""Pack, version, verify, carry and store updates: of adapters, and of other weights."""

from weightsync.errors import UpdateError
from weightsync.update import Update, UpdateRefs, pack, publish
from weightsync.versions import Receipt
from weightsync.weights.packing import pack_weights, publish_weights

__all__ = ["Receipt", "Update", "UpdateError", "UpdateRefs", "pack", "pack_weights", "publish", "publish_weights"]
