"""What orders and carries out an engine's verbs, in one process or in a group."""
