"""Speed, as ratios to real peers in the same run. `python -m benchmarks --help` lists the groups."""
