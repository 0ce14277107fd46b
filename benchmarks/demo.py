"""The iterations of `lorasync demo`, beside those of the last release whose engine was not batch-invariant."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.releases import ROOT, checked_out
from benchmarks.timing import Row

_RELEASE = "8a381fe"
_ITERATIONS = 6


def run(_: torch.device) -> Iterator[Row]:
    with checked_out(_RELEASE) as release:
        if release is None:
            return
        runs: dict[Path, list[list[float]]] = {ROOT: [], release: []}
        for source in (ROOT, release, release, ROOT):
            runs[source].append(_iterations(source))
    later = [[seconds for one in own for seconds in one[1:]] for own in runs.values()]
    first = [[one[0] for one in own] for own in runs.values()]
    yield Row("An iteration of the demo", f"commit {_RELEASE}", later[0], later[1], target=1, unit="s")
    yield Row("... the first, which has the trials", f"commit {_RELEASE}", first[0], first[1], unit="s")


def _iterations(source: Path) -> list[float]:
    """Seconds for each, as the sum of the phases that it prints."""
    command = [sys.executable, "-P", "-m", "rollout.cli.main", "demo", f"--iterations={_ITERATIONS}"]
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(source)}, text=True)
    lines = [line for line in printed.splitlines() if " generate " in line]
    return [sum(map(float, re.findall(r"([\d.]+)s\b", line))) for line in lines]
