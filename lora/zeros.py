"""Moved to `lora.adapter`."""

from lora.adapter import Zeros

__all__ = ["Zeros"]
