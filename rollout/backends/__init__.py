"""What runs a model for an Engine."""
