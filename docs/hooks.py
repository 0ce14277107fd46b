"""MkDocs hooks that bring into the site what the pages link to outside docs/, and the command line's help.

The pages use plain relative links, which work in a clone. On the site, the README becomes the home page, and each
source file that a page links to becomes a page of its own.
"""

import contextlib
import io
import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from rollout.cli.main import COMMANDS, main

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
OUTSIDE_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()[^):#\s]+(?=[)#])")  # the path of a relative link


def on_files(files: Files, config: Any) -> Files:
    """Add a page for each file outside docs/ that a page links to."""
    pages = [*OUTSIDE_PAGES, *DOCS.rglob("*.md")]
    linked = {(page.parent / link).resolve() for page in pages for link in LINK.findall(page.read_text())}
    for path in sorted(linked | set(OUTSIDE_PAGES)):
        if not path.is_relative_to(DOCS):
            files.append(File.generated(config, _site_path(path), content=_as_markdown(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Point each link at its target's place in the site, and fill in the command line's help."""
    here = page.file.src_uri
    if here.startswith("source/"):
        return markdown
    origin = next((path for path, name in OUTSIDE_PAGES.items() if name == here), DOCS / here)

    def moved(link: re.Match[str]) -> str:
        return os.path.relpath(_site_path((origin.parent / link[0]).resolve()), os.path.dirname(here) or ".")

    markdown = LINK.sub(moved, markdown)
    if "<!-- help -->" in markdown:
        markdown = markdown.replace("<!-- help -->", "\n".join(map(_help, COMMANDS)))
    return markdown


def _site_path(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return OUTSIDE_PAGES.get(path, f"source/{path.relative_to(ROOT)}.md")


def _as_markdown(path: Path) -> str:
    if path in OUTSIDE_PAGES:
        return path.read_text()
    front_matter = "---\nsearch:\n  exclude: true\n---\n"
    return f"{front_matter}# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"


def _help(command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return f"## `lorasync {command}`\n\n```text\n{printed.getvalue()}```\n"
