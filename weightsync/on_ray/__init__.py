"""Carrying updates through Ray's object store, on a cluster or on a private Ray."""
