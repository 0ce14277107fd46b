"""The examples in the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def with_negated_reward(example, folder):
    """A copy of the example. A run that only drifts does not tell the two apart; one that learns does."""
    before, after = example.read_text().split("return red - (green + blue) / 2")
    (copy := folder / "negated.py").write_text(f"{before}return (green + blue) / 2 - red{after}")
    return copy
