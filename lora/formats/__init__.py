"""Adapters as other programs write and read them."""
