"""The built-in families, with one file for each model."""
