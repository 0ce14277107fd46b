"""Moved to `lora.peft`."""

from lora.peft.layers import active_copies, adapters_modules, idle_versions, merged_modules, note_packed

__all__ = ["active_copies", "adapters_modules", "idle_versions", "merged_modules", "note_packed"]
