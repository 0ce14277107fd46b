"""The package's error."""


class UpdateError(RuntimeError):
    """Raised when an update cannot be made or applied, for example because it is stale, corrupt or lost.

    An engine that refuses an update goes on serving the version that it had before.
    """
