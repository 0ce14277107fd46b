"""Checks that users run: of a machine, and of a new family."""
