"""Plug-ins for training frameworks. Each is loaded by its framework, and by nothing else in lorasync."""
