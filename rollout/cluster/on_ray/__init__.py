"""A group's parts that run on Ray. The coordinator sees them through `protocols`, so tests can give it fakes."""
