"""The package's errors."""


class EngineAsleep(RuntimeError):
    """The engine's weights are off the device."""


class StaleVersion(RuntimeError):
    """The engine's adapter is older than the request's `min_version`."""


class Cancelled(RuntimeError):
    """The call was cancelled, or its engine was closed, before it finished."""


class NoTrajectory(ValueError):
    """This pipeline or back end gives media only: no latents and no log-probs."""


class OutOfRange(IndexError, ValueError):
    """A rollout has no such sample or step."""


class ReplayMismatch(UserWarning):
    """A trainer that holds the rollout's own adapter does not get the rollout's log-probs."""
