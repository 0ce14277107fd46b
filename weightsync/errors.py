"""The package's error."""


class UpdateError(RuntimeError):
    """An update is stale, corrupt or lost. Whatever was serving still is."""
