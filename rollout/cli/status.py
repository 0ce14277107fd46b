"""`lorasync status`: show each replica of the engine groups on a Ray cluster."""

import argparse
import json
import logging
from typing import Any

from rollout.cluster.group import connect, group_names
from weightsync.on_ray.connection import join_ray

_HEADINGS = ["GROUP", "REPLICA", "NODE", "STATE", "ADAPTER", "VERSION", "DIGEST", "DEVICE", "HOST", "DISK", "RESTARTS"]


def run(arguments: argparse.Namespace) -> None:
    import ray

    if not ray.is_initialized():
        join_ray(arguments.address, logging_level=logging.ERROR, log_to_driver=False)
    groups = [connect(name).status() for name in ([arguments.name] if arguments.name else group_names())]
    if arguments.json:
        print(json.dumps(groups, indent=2))
    elif not groups:
        print("No engine group is running on this cluster")
    else:
        _print_table(groups)


def _print_table(groups: list[dict[str, Any]]) -> None:
    rows = [_HEADINGS]
    for group in groups:
        for replica in group["replicas"]:
            rows += _rows(group["name"], replica)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for group in groups:
        for replica in group["replicas"]:
            if "error" in replica:
                print(f"{group['name']} {replica['index']}: {replica['error']}")


def _rows(group: str, replica: dict[str, Any]) -> list[list[str]]:
    """Return a replica's rows of the table: one for each adapter, and one for any pushed weights."""
    state = replica["state"] + (f" (level {replica['level']})" if replica.get("level") else "")
    who = [group, str(replica["index"]), f"{replica['host']}/{replica['node'][:8]}", state]
    sizes = [replica.get(f"{place}_bytes") for place in ("device", "host", "disk")]
    memory = ["-" if size is None else f"{size / 2**20:,.1f} MiB" for size in sizes]
    weights = [("(weights)", replica["weights"])] if replica.get("weights") else []
    adapters = [
        [name, "fixed" if held["version"] is None else str(held["version"]), held["digest"][:12]]
        for name, held in (*weights, *replica["adapters"].items())
    ]
    return [[*who, *adapter, *memory, str(replica["restarts"])] for adapter in adapters or [["-"] * 3]]
