"""Accepted versions on disk, and resuming from them."""
