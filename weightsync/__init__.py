"""Pack, version, verify, carry and store updates: of adapters, and of other weights."""

from weightsync.errors import UpdateError
from weightsync.refs import UpdateRefs, publish
from weightsync.update import Update, pack
from weightsync.versions import Receipt
from weightsync.weights.packing import pack_weights
from weightsync.weights.refs import publish_weights

__all__ = ["Receipt", "Update", "UpdateError", "UpdateRefs", "pack", "pack_weights", "publish", "publish_weights"]
