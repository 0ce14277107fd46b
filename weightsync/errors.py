"""The package's error."""


class UpdateError(RuntimeError):
    """An error raised for an update that is stale, corrupt or lost. Whatever was serving still is."""
