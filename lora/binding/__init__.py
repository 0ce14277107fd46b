"""Deciding where every tensor of an adapter goes, before any is touched."""
