"""Holding a family against its stock pipeline and against replay."""
