"""The package's errors."""

import traceback


class EngineAsleep(RuntimeError):
    """The engine's weights are off the device."""


class StaleVersion(RuntimeError):
    """The engine's version is older than the request's `min_version`, or is of a run that a rewind has abandoned."""


class Cancelled(RuntimeError):
    """The call was cancelled, or its engine was closed, before it finished."""


class NoTrajectory(ValueError):
    """This pipeline or back end gives media only: no latents and no log-probs."""


class OutOfRange(IndexError, ValueError):
    """A rollout has no such sample or step."""


class ReplayMismatch(UserWarning):
    """An on-policy trainer does not get the rollout's log-probs. `replay` raises it, or warns with it if asked to."""


def traceback_to_note(error: BaseException) -> None:
    """Replace an error's traceback by a note, which frees its frames and all that they hold."""
    error.add_note("Raised in\n" + "".join(traceback.format_tb(error.__traceback__)))
    error.__traceback__ = None
