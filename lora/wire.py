"""Moved to `lora.adapter`."""

from lora.adapter import Adapter, from_bytes, layout_in, to_bytes
from lora.adapter import write_native as write_file

__all__ = ["format_of", "from_bytes", "to_bytes", "write_file"]


def format_of(adapter: Adapter) -> int:
    return layout_in(adapter).format
