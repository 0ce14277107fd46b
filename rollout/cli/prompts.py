"""Prompt files: plain text, JSON Lines or CSV. A fault is reported with its line, and nothing is guessed."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

Records = Iterator[tuple[int, list[tuple[str, Any]]]]
_JSON = (".jsonl", ".ndjson", ".json")
_FIELDS = {
    "prompt": "prompt",
    "prompts": "prompt",
    "text": "prompt",
    "caption": "prompt",
    "negative_prompt": "negative_prompt",
    "image": "image",
    "images": "image",
    "seed": "seed",
}


@dataclass(frozen=True)
class Row:
    prompt: str | None
    negative_prompt: str | None = None
    images: tuple[Path, ...] = ()
    seed: int | None = None


def open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise ValueError(f"cannot read the image {path}: {error.strerror or error}") from None


def read(path: Path) -> tuple[list[Row], list[str]]:
    """The rows, and the names of any fields that were passed over."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    lines, ending = io.StringIO(text, newline=None), path.suffix.lower()
    usual = {".csv": ",", ".tsv": "\t"}.get(ending)
    rows: list[Row] = []
    unused: dict[str, None] = {}
    try:
        for line, record in _table(lines, usual) if usual else _lines(lines, ending in _JSON):
            unused |= dict.fromkeys(name for name, _ in record if name and not _field(name))
            try:
                rows.append(_row(record, path.parent))
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    if not rows:
        raise ValueError(f"{path} has no prompts")
    return rows, list(unused)


def _field(name: str) -> str | None:
    return _FIELDS.get("_".join(name.lower().replace("-", " ").split()))


def _lines(lines: Iterator[str], as_json: bool) -> Records:
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
        try:
            record = json.loads(line) if as_json else line
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: not one JSON object a line ({error.msg}, column {error.colno})") from None
        except RecursionError:
            raise ValueError(f"line {number}: the JSON is nested too deeply") from None
        if not isinstance(record, dict | str):
            raise ValueError(f'line {number}: expected an object such as {{"prompt": "..."}}')
        yield number, [("prompt", record)] if isinstance(record, str) else list(record.items())


def _table(lines: Iterator[str], usual: str) -> Records:
    """The header is the first row with a prompt column or several cells. Its separator, if any, beats `usual`."""
    names: list[str] = []
    line, titled = 1, False
    for row in lines:
        if not names:
            mark = next((mark for mark in "\t;,|" if mark in row), usual)
        reader = csv.reader(chain([row], lines), delimiter=mark, skipinitialspace=True, strict=True)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            raise ValueError(f"line {line}: {error}; check its quotes") from None
        while cells and not cells[-1]:
            cells.pop()
        if names:
            if len(cells) > len(names):
                raise ValueError(f"line {line}: more cells than columns; quote a prompt that contains {mark!r}")
            if cells and (cells != names or len(names) == 1):  # joined files repeat the header
                yield line, list(zip(names, cells, strict=False))
        elif "prompt" in map(_field, cells):
            known = [cell.lower() for cell in cells if _field(cell)]
            if titled and len(known) == 1 and (len(cells) == 1 or known != ["prompt"]):
                raise ValueError(f"line {line}: this may be the header or a prompt; put the header first")
            names = cells
        elif sum(map(bool, cells)) > 1:
            raise ValueError(f"line {line}: this is taken for the header, and has no column named prompt")
        else:
            titled |= cells not in ([], ["sep="])
        line += reader.line_num
    if not names:
        raise ValueError("line 1: no header has a column named prompt")


def _row(record: list[tuple[str, Any]], folder: Path) -> Row:
    fields: dict[str, Any] = {}
    for name, value in record:
        if (field := _field(name)) and value not in (None, ""):
            if field in fields:
                raise ValueError(f"{name} gives the {field} a second time")
            fields[field] = value
    if not isinstance(prompt := fields.get("prompt"), str) or not prompt.strip():
        raise ValueError("it has no prompt" if prompt is None else f"the prompt must be some text, not {prompt!r}")
    if not isinstance(negative := fields.get("negative_prompt"), str | None):
        raise ValueError(f"negative_prompt must be text, not {negative!r}")
    try:
        seed = int(str(fields["seed"]).removesuffix(".0")) if "seed" in fields else None
    except ValueError:
        raise ValueError(f"the seed must be a whole number, not {fields['seed']!r}") from None
    names = fields.get("image", [])
    names = names.split("|") if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"image must be a path or a list of paths, not {names!r}")
    images = tuple(folder / Path(name.strip().replace("\\", "/")).expanduser() for name in names)
    for image in images:
        open_image(image)
    return Row(prompt, negative, images, seed)
