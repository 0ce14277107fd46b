"""The package's errors."""

import traceback

from lora.errors import BriefError, brief


class EngineAsleep(RuntimeError):
    """The engine's weights are off the device."""


class StaleVersion(BriefError, RuntimeError):
    """The engine's adapter is older than the request's `min_version`."""


class Cancelled(RuntimeError):
    """The call was cancelled, or its engine was closed, before it finished."""


class NoTrajectory(BriefError, ValueError):
    """This pipeline or back end gives media only: no latents and no log-probs."""


class OutOfRange(BriefError, IndexError, ValueError):
    """A rollout has no such sample or step."""


class ReplayMismatch(UserWarning):
    """A trainer that holds the rollout's own adapter does not get the rollout's log-probs."""


def traceback_to_note(error: BaseException) -> None:
    """Keep where it was raised as text, and let go of those frames and all that they hold."""
    error.add_note("Raised in\n" + "".join(traceback.format_tb(error.__traceback__)))
    error.__traceback__ = None


def shortened(error: BaseException) -> BaseException:
    """The same error, with a message of under 2,000 characters: it may quote any input, and be any library's."""
    error.args = tuple(brief(one) if isinstance(one, str) else one for one in error.args)
    if isinstance(error, OSError) and isinstance(error.filename, str):
        error.filename = brief(error.filename)
    return error
