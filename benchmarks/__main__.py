"""Run the benchmarks on the best device present, and print a Markdown table."""

import argparse
import importlib
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.timing import Row, spread

GROUPS = (
    "updates",
    "weights",
    "layers",
    "sleep",
    "sampling",
    "shortcuts",
    "decoding",
    "iteration",
    "scheduling",
    "groups",
    "host",
    "invariance",
    "exactness",
    "omni",
    "serving",
)
NEEDS = {
    "updates": "ray",
    "weights": "ray",
    "iteration": "ray",
    "groups": "ray",
    "omni": "vllm_omni",
    "serving": "vllm_omni",
}


def measure(group: str) -> list[Row]:
    return list(
        importlib.import_module(f"benchmarks.{group}").run(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    )


def chart(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.target]
    figure = Figure(figsize=(11, 0.42 * len(rows) + 1), dpi=100, layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if row.verdict.endswith("met") else "#c8553d" for row in rows]
    axes.barh(range(len(rows)), [row.ratio - 1 for row in rows], left=1, color=colours)
    axes.plot([row.target or 0 for row in rows], range(len(rows)), "k|", markersize=16, label="target")
    for at, row in enumerate(rows):
        axes.annotate(
            f"{row.ratio:.3g}",
            (max(row.ratio, row.target or 1, 1), at),
            (6, -3),
            textcoords="offset points",
            color=colours[at],
        )
    axes.set_yticks(range(len(rows)), [f"{row.work}\nbeside {row.beside}".replace("`", "") for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="peer ÷ lorasync (green: target met; red: missed)")
    axes.margins(x=0.1)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--chart", type=Path, help="write a PNG here")
    arguments = parser.parse_args()
    rows: list[Row] = []
    for group in arguments.only:
        if group in NEEDS and importlib.util.find_spec(NEEDS[group]) is None:
            print(f"Skipping {group}: {NEEDS[group]} is not installed")
            continue
        # A process each, so that one's Ray, allocator state or simulated device is no part of the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows += pool.submit(importlib.import_module("benchmarks.__main__").measure, group).result()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} CPU cores"
    print(
        f"\n{device}, torch {torch.__version__}\n\n| work | beside | lorasync | peer | ratio | target |\n{'|---' * 6}|"
    )
    for row in rows:
        readings = (f"{spread(side)} {row.unit}" for side in (row.ours, row.peer))
        print("|", " | ".join((row.work, row.beside, *readings, f"{row.ratio:.4g}", row.verdict)), "|")
    if arguments.chart:
        chart(rows, arguments.chart)


if __name__ == "__main__":
    main()
