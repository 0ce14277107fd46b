"""How one check ends, and all the results as a JSON file."""

import enum
import json
import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lora.errors import brief
from lora.placement import is_out_of_memory

FORMAT = 1  # of the report


class Verdict(enum.StrEnum):
    """How a check ended."""

    PASS = "pass"
    FAIL = "fail"
    NOT_RUN = "not run"


class NotRun(Exception):
    """The check cannot show anything here, for the reason given."""


@dataclass(frozen=True)
class Result:
    """A check's verdict, with a line for people and figures for the report."""

    verdict: Verdict
    detail: str
    figures: Mapping[str, Any] = field(default_factory=dict)
    traceback: str | None = None

    @classmethod
    def judged(cls, detail: str, figures: Mapping[str, Any], faults: Mapping[str, bool]) -> Self:
        """Return a result that fails if any of `faults` is true. Those then come before `detail`."""
        failures = [fault for fault, present in faults.items() if present]
        return cls(Verdict.FAIL if failures else Verdict.PASS, "; ".join([*failures, detail]), figures)


def attempt(check: Callable[[], Result]) -> Result:
    """Run a check. An error is a failure, unless it is only that the model does not fit."""
    try:
        return check()
    except NotRun as reason:
        return Result(Verdict.NOT_RUN, str(reason))
    except Exception as error:
        verdict = Verdict.NOT_RUN if isinstance(error, RuntimeError) and is_out_of_memory(error) else Verdict.FAIL
        first_line = brief(str(error)).partition("\n")[0]
        return Result(verdict, f"{type(error).__name__}: {first_line}", traceback=traceback.format_exc())


def size(nbytes: float) -> str:
    """Format a number of bytes in MiB or GiB."""
    return f"{nbytes / 2**30:,.1f} GiB" if abs(nbytes) >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def write(path: Path, model: str, environment: Mapping[str, Any], results: Mapping[str, Result]) -> None:
    """Write the report as JSON."""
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
