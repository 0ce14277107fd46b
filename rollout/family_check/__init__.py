"""Holding a family against its stock pipeline and against replay."""

from rollout.family_check.stages import check_family

__all__ = ["check_family"]
