"""Pack, version, verify, carry and store adapter updates."""

from weightsync.errors import UpdateError
from weightsync.refs import UpdateRefs, publish
from weightsync.update import Update, pack
from weightsync.versions import Receipt

__all__ = ["Receipt", "Update", "UpdateError", "UpdateRefs", "pack", "publish"]
