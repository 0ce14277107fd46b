"""What orders and carries out an engine's calls, in one process or in a group."""
