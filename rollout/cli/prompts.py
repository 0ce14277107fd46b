"""Prompt files: plain text, JSON Lines or CSV. A fault is reported with its line, and nothing is guessed."""

import csv
import io
import json
from collections.abc import Iterator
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


def _split(lines: list[str], mark: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=strict), 1
    try:
        for row in reader:
            while row and not row[-1].strip():
                row.pop()
            if row not in ([], ["sep="]):
                yield line, [cell.strip() for cell in row]
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; check its quotes") from None


def _table(lines: list[str], usual: str) -> Records:
    """The header is the first row with a prompt column or several cells, by the separator that names most fields."""
    found = []
    for order, mark in enumerate((usual, *"\t;,|")):
        for titles, (_, names) in enumerate(_split(lines, mark, strict=False)):
            if "prompt" in (fields := set(filter(None, map(_field, names)))):
                found.append((-len(fields), titles, -len(names), order, mark, names))
            # A first row such as "Prompts" may be a title, so the next is looked at too.
            if sum(map(bool, names)) > 1 or (titles and found and found[-1][3] == order):
                break
    if not found:
        raise ValueError("line 1: the first row that can be a header has no column named prompt")
    _, titles, *_, mark, names = min(found)
    (line, _), *rows = list(_split(lines, mark, strict=True))[titles:]
    is_sure = "prompt" in map(str.lower, names) or sum(map(bool, map(_field, names))) > 1
    if (titles and not is_sure) or (titles > 1 and len(names) == 1):
        raise ValueError(f"line {line}: this may be the header or a prompt; put the header first")
    for line, cells in rows:
        if len(cells) > len(names):
            raise ValueError(f"line {line}: more cells than columns; quote a prompt that contains {mark!r}")
        if cells != names or (len(names) == 1 and not is_sure):  # joined files repeat the header
            yield line, list(zip(names, cells, strict=False))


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
