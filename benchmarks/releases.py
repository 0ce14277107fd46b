"""An earlier release's source, to time beside today's."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def checked_out(commit: str) -> Iterator[Path | None]:
    """A folder with its packages, or None if git cannot give them."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            command = ["git", "archive", commit, "lora", "rollout", "sleepwake", "weightsync"]
            subprocess.run(["tar", "x"], input=subprocess.check_output(command, cwd=ROOT), cwd=folder, check=True)
        except (OSError, subprocess.CalledProcessError):
            print(f"Skipping a comparison with an earlier release: git cannot give commit {commit}")
            yield None
        else:
            yield Path(folder)
