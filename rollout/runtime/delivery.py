"""Handing samples to their caller."""

from rollout.runtime.pending import delivered, delivered_media, warned_of

__all__ = ["delivered", "delivered_media", "warned_of"]
