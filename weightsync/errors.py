"""The package's error."""

from lora.errors import BriefError


class UpdateError(BriefError, RuntimeError):
    """An update is stale, corrupt or lost. Whatever was serving still is."""
