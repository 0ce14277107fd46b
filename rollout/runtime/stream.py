"""A request's batches as they come."""

from rollout.runtime.pending import Stream

__all__ = ["Stream"]
