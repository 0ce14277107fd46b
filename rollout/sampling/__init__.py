"""The one sampling loop, and the arithmetic of its steps."""
