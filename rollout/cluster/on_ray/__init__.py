"""Everything of a group's that calls Ray. The rest of `cluster` runs on fakes too."""
