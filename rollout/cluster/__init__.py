"""Engines as Ray actors. Callers talk to a coordinator, which orders their calls; payloads go around it."""
