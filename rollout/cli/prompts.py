"""Prompt files: plain text, JSON Lines or CSV. A fault is reported with its line, and nothing is guessed."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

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
    reader = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json_lines, ".csv": _table, ".tsv": _table}
    rows: list[Row] = []
    unused: dict[str, None] = {}
    try:
        for line, record in reader.get(path.suffix.lower(), _lines)(text):
            unused |= dict.fromkeys(name for name in record if _field(name) is None)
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


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip())


def _lines(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    return ((number, {"prompt": line}) for number, line in _numbered(text))


def _json_lines(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in _numbered(text):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number}: not one JSON object on a line ({error.msg} at column {error.colno})"
            ) from None
        except RecursionError:
            raise ValueError(f"line {number}: the JSON is nested too deeply") from None
        if not isinstance(record, dict | str):
            raise ValueError(f'line {number}: expected an object such as {{"prompt": "..."}}')
        yield number, {"prompt": record} if isinstance(record, str) else record


def _table(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The header is the first line with a prompt column, and whatever separates its names is the delimiter."""
    lines = list(io.StringIO(text, newline=None))
    headers = (
        (number, delimiter, names)
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t|"
        if "prompt" in map(_field, names := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
    )
    try:
        header = next(headers, None)
    except csv.Error as error:
        raise ValueError(f"the header: {error}") from None
    if header is None:
        raise ValueError("line 1: no header has a column named prompt")
    offset, delimiter, names = header
    if twice := [name for name in names if _field(name) and names.count(name) > 1]:
        raise ValueError(f"line {offset}: two columns are named {twice[0]}")
    reader = csv.reader(lines[offset:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = offset + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and cells != names:
                if any(cell.strip() for at, cell in enumerate(cells) if at >= len(names)):
                    raise ValueError(
                        f"line {line}: more cells than columns; quote a prompt that contains {delimiter!r}"
                    )
                yield line, {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name.strip()}
            line = offset + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; check its quotes") from None


def _row(record: dict[str, Any], folder: Path) -> Row:
    fields: dict[str, Any] = {}
    for name, value in record.items():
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
