"""Generate images or video, with an adapter or without, to see what it does."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lora import Adapter
from lora.errors import brief
from rollout import limits
from rollout.cli import pictures, prompts
from rollout.cli.arguments import positive, setting
from rollout.cli.prompts import Row
from rollout.engine import Engine
from rollout.request import Request
from sleepwake.offload import STRATEGIES
from weightsync import pack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a pipeline's folder or hub id")
    add("prompts", nargs="*", metavar="PROMPT", help="none, for an unconditional model")
    add("--prompt", action="append", default=[], help="another prompt")
    add("--prompts-file", type=Path, metavar="FILE", help="text, .jsonl or .csv: prompt, negative_prompt, image, seed")
    add("--negative-prompt")
    add("--image", type=Path, action="append", default=[], help="an input image, for editing; may be repeated")
    add("--adapter", help="a folder, a .safetensors file or a hub id")
    add("--component", help="the component that the adapter is for, where several would fit")
    add("--scale", type=float, default=1.0, help="of the adapter (default: %(default)s)")
    add("--compare", action="store_true", help="also write the base model's output, and a sheet of both")
    add("--seed", type=int, default=0)
    add("--steps", type=positive, default=28, help="(default: %(default)s)")
    add("--guidance", type=float, help="the pipeline's guidance_scale")
    add("--height", type=positive)
    add("--width", type=positive)
    add("--samples", type=positive, default=1, help="for each prompt (default: %(default)s)")
    add("--batch-size", type=positive, default=1, help="(default: %(default)s)")
    add("--offload", choices=STRATEGIES, default="none")
    add("--device")
    add("--dtype", help="such as bfloat16, or auto for each component as it is stored")
    add("--backend", choices=("diffusers", "vllm-omni"), default="diffusers")
    add("--input", type=setting, action="append", default=[], metavar="NAME=VALUE", help="such as num_frames=33")
    add(
        "--option", type=setting, action="append", default=[], metavar="NAME=VALUE", help="an engine or back-end option"
    )
    add("--fps", type=positive, help="of video (default: 16, or what fits its sound)")
    add("--output", type=Path, default="lorasync-output", metavar="DIR", help="(default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    if arguments.samples > limits.SAMPLES:
        raise ValueError(f"--samples can be at most {limits.SAMPLES:,}, not {arguments.samples:,}")
    rows = _rows(arguments)
    if arguments.compare and not arguments.adapter:
        raise ValueError("--compare needs an --adapter")
    adapter = Adapter.load(arguments.adapter, component=arguments.component) if arguments.adapter else None
    requests = _requests(rows, arguments)
    output: Path = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    variants = {"base": None, "adapter": "policy"} if arguments.compare else {"": "policy"}
    options = {name: getattr(arguments, name) for name in ("device", "dtype", "offload", "backend")} | dict(
        arguments.option
    )
    total = len(rows) * arguments.samples * len(variants)
    sheet = []
    with (
        Engine(arguments.model, max_batch_size=arguments.batch_size, **options) as engine,
        tqdm(total=total, unit="sample") as progress,
        (output / "index.jsonl").open("w", encoding="utf-8") as index,
    ):
        if adapter:
            engine.update_lora(pack(adapter, version=0))
        for request, first, samples in _batches(requests, arguments.batch_size):
            request = _with_images(request, rows[first : first + request.groups])
            made = {}
            for label, name in variants.items():
                made[label] = engine.generate(dataclasses.replace(request, adapter=name), samples=samples)
                progress.update(len(samples))
            for at, sample in enumerate(samples):
                group, member = divmod(sample, request.group_size)
                row = rows[first + group]
                for label, batch in made.items():
                    stem = output / "-".join(filter(None, (f"{first + group:04}", str(member), label)))
                    path = pictures.write_media(batch[at], stem, arguments.fps)
                    print(
                        json.dumps({"file": path.name, "prompt": row.prompt, "seed": request.seed}),
                        file=index,
                        flush=True,
                    )
                if arguments.compare:
                    sheet.append((row, [pictures.picture(batch.media[at]) for batch in made.values()]))
    if sheet:
        _write_sheets(output, sheet, arguments.scale)
    print(f"Wrote {total} files{' and compare.png' if sheet else ''} to {output}")


def _rows(arguments: argparse.Namespace) -> list[Row]:
    rows = [Row(prompt) for prompt in (*arguments.prompts, *arguments.prompt)]
    if arguments.prompts_file:
        found, unused = prompts.read(arguments.prompts_file)
        rows += found
        if unused:
            print(brief(f"Not using the fields {unused} of {arguments.prompts_file}"), file=sys.stderr)
    for image in arguments.image:
        prompts.open_image(image)
    return [
        Row(
            row.prompt,
            row.negative_prompt or arguments.negative_prompt,
            row.images or tuple(arguments.image),
            row.seed,
        )
        for row in rows or [Row(None)]
    ]


def _requests(rows: list[Row], arguments: argparse.Namespace) -> list[tuple[Request, int]]:
    """Each request and its first row, checked before the model is loaded."""
    runs: list[list[int]] = []
    for number, row in enumerate(rows):
        last = rows[number - 1]
        alone = any(one.images or one.seed is not None for one in (row, last))
        if not runs or alone or (row.negative_prompt is None) != (last.negative_prompt is None):
            runs.append([])
        runs[-1].append(number)
    requests = []
    for numbers in runs:
        head = rows[numbers[0]]
        negative = {"negative_prompt": [rows[number].negative_prompt for number in numbers]}
        request = Request(
            None if head.prompt is None else [rows[number].prompt or "" for number in numbers],
            group_size=arguments.samples,
            steps=arguments.steps,
            seed=arguments.seed + numbers[0] if head.seed is None else head.seed,
            window=(0, 0),
            guidance_scale=arguments.guidance,
            height=arguments.height,
            width=arguments.width,
            lora_scale=arguments.scale,
            inputs=dict(arguments.input) | (negative if head.negative_prompt is not None else {}),
        )
        limits.check_request(request, min(request.size, arguments.batch_size))
        requests.append((request, numbers[0]))
    return requests


def _batches(requests: list[tuple[Request, int]], size: int) -> Iterator[tuple[Request, int, range]]:
    """Each batch: its request, that request's first row, and its samples. Noise does not depend on the batch size."""
    for request, first in requests:
        for at in range(0, request.size, size):
            yield request, first, range(request.size)[at : at + size]


def _with_images(request: Request, rows: list[Row]) -> Request:
    if not rows[0].images:
        return request
    images = [prompts.open_image(path) for path in rows[0].images]
    return dataclasses.replace(request, inputs={**(request.inputs or {}), "image": images})


def _write_sheets(output: Path, entries: list[tuple[Row, list[Any]]], scale: float, page: int = 32) -> None:
    inputs = max(len(row.images) for row, _ in entries)
    headings = ["input"] * inputs + ["base", f"adapter, scale {scale:g}"]
    for start in range(0, len(entries), page):
        rows = [
            (row.prompt or "", [*map(prompts.open_image, row.images), *[None] * (inputs - len(row.images)), *cells])
            for row, cells in entries[start : start + page]
        ]
        pictures.write_sheet(output / (f"compare-{start // page + 1}.png" if start else "compare.png"), headings, rows)
