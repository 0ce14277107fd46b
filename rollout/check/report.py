"""The results as a JSON file."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollout.check.result import Result

FORMAT = 1


def write(path: Path, model: str, environment: Mapping[str, Any], results: Mapping[str, Result]) -> None:
    rows = [
        {
            "name": name,
            "result": result.verdict,
            "detail": result.detail,
            "figures": {key: _in_json(value) for key, value in result.figures.items()},
            "traceback": result.traceback,
        }
        for name, result in results.items()
    ]
    report = {"format": FORMAT, "model": model, "environment": environment, "checks": rows}
    path.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")


def _in_json(figure: Any) -> Any:
    return None if isinstance(figure, float) and not math.isfinite(figure) else figure
