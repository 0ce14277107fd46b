"""Where the commands write, so that no run replaces what another left."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

DEFAULT_FOLDER = Path("lorasync-output")
SAMPLE_NAME = re.compile(r"\d{4,}-\d+(-base|-adapter)?\.(png|mp4)")
_SHEET_NAME = re.compile(r"compare(-\d+)?\.png")
_INDEX = "index.jsonl"


def numbered(path: Path, first: int) -> Iterator[Path]:
    """Yield `name-1.ending`, `name-2.ending` and so on beside `path`, counting from `first`."""
    return (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(first))


@contextlib.contextmanager
def new_run(asked: Path | None) -> Iterator[tuple[Path, TextIO]]:
    """Yield a folder with no other run of `generate`, and its open index. A run that makes nothing leaves no index."""
    candidates = [asked] if asked else itertools.chain([DEFAULT_FOLDER], numbered(DEFAULT_FOLDER, 2))
    for folder in candidates:
        index = _claim(folder)
        if index:
            break
    else:
        raise ValueError(f"{asked} has the files of another run; remove them, or choose another --output")
    try:
        with index:
            yield folder, index
    finally:
        if not (folder / _INDEX).stat().st_size:
            (folder / _INDEX).unlink()


def _claim(folder: Path) -> TextIO | None:
    """Create and open the folder's index, or return None if it is taken. Of runs that start together, only one can."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(SAMPLE_NAME.fullmatch(path.name) or _SHEET_NAME.fullmatch(path.name) for path in folder.iterdir()):
        return None
    try:
        return (folder / _INDEX).open("x", encoding="utf-8")
    except FileExistsError:
        return None
