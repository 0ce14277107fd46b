"""Prompt files: plain text, JSON Lines or CSV. A fault is reported with its line, and nothing is guessed."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

Records = Iterator[tuple[int, list[tuple[str, Any]]]]
_FIELDS = {name: name for name in ("prompt", "negative_prompt", "image", "seed")}
_FIELDS |= {"prompts": "prompt", "text": "prompt", "caption": "prompt", "images": "image"}


class Row(NamedTuple):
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
    lines, ending = list(io.StringIO(text, newline=None)), path.suffix.lower()
    usual = {".csv": ",", ".tsv": "\t"}.get(ending)
    rows: list[Row] = []
    unused: dict[str, None] = {}
    try:
        for line, record in _table(lines, usual) if usual else _lines(lines, ending in (".jsonl", ".ndjson", ".json")):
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


def _lines(lines: list[str], as_json: bool) -> Records:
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


def _split(lines: list[str], start: int, mark: str) -> tuple[list[str], int]:
    rest = (lines[number] for number in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=mark, skipinitialspace=True, strict=True)
    try:
        cells = [cell.strip() for cell in next(reader)]
    except csv.Error as error:
        raise ValueError(f"line {start + 1}: {error}; check its quotes") from None
    while cells and not cells[-1]:
        cells.pop()
    return cells, start + reader.line_num


def _table(lines: list[str], usual: str) -> Records:
    """The header is the first row with a prompt column or several cells. Its separator, if any, beats `usual`."""
    names, mark, end, titles, given = list[str](), usual, 0, 0, False
    while (start := end) < len(lines):
        marks = [*(one for one in "\t;,|" if one in lines[start]), usual, *"\t;,|"]
        own, header = marks[0], []  # the row as it would read if it were the header
        for one in reversed(dict.fromkeys(marks)):
            with suppress(ValueError):
                if "prompt" in map(_field, cells := _split(lines, start, one)[0]):
                    own, header = one, cells
        sure = any(cell.lower() in ("prompt", "seed") for cell in header)  # whereas "text" could be a prompt
        if not names or (sure and not given and (own != mark or len(names) == 1)):  # as below a title like "Prompts"
            names, mark = [], own
        cells, end = _split(lines, start, mark)
        if names:
            if len(cells) > len(names):
                raise ValueError(f"line {start + 1}: more cells than columns; quote a prompt that contains {mark!r}")
            if cells and (cells != names or (len(names) == 1 and not sure)):  # joined files repeat the header
                given = True
                yield start + 1, list(zip(names, cells, strict=False))
        elif names := header:
            if (titles and not sure and len([*filter(_field, names)]) == 1) or (titles > 1 and len(names) == 1):
                raise ValueError(f"line {start + 1}: this may be the header or a prompt; put the header first")
        elif sum(map(bool, cells)) > 1:
            raise ValueError(f"line {start + 1}: this is taken for the header, and has no column named prompt")
        else:
            titles += cells not in ([], ["sep="])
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
