"""The `lorasync` command."""
