"""The package's errors."""

import traceback


class EngineAsleep(RuntimeError):
    """A request reached an engine that is asleep.

    Call `wake` first. If another process wakes the group, pass `wait` to `generate` instead.
    """


class StaleVersion(RuntimeError):
    """The engine does not have a recent enough version to serve a request.

    Either its version is older than the request's `min_version`, or the request names an adapter that was abandoned
    when `"policy"` was rewound. Push the version that is needed. If another process pushes to the group, pass `wait` to
    `generate` instead.
    """


class Cancelled(RuntimeError):
    """A call was cancelled, or its engine was closed, before the call finished."""


class NoTrajectory(ValueError):
    """Latents or log-probs were needed, but only media is available.

    It is raised for a request that needs a trajectory when the pipeline, its scheduler, one of the inputs or the back
    end does not allow one to be recorded. It is also raised when you read latents or log-probs from a rollout that has
    only media.
    """


class OutOfRange(IndexError, ValueError):
    """A rollout has no such sample or step."""


class ReplayMismatch(UserWarning):
    """The trainer's log-probs differ from the rollout's, although the trainer should hold the same policy.

    `replay` raises it, or issues it as a warning if you pass `on_mismatch="warn"`. The message names the likely causes,
    and `diagnose` gives the full list.
    """


def traceback_to_note(error: BaseException) -> None:
    """Replace an error's traceback by a note, which frees its frames and all that they hold."""
    error.add_note("Raised in\n" + "".join(traceback.format_tb(error.__traceback__)))
    error.__traceback__ = None
