import re
import shlex
from pathlib import Path

import pytest
import torch

from rollout import families
from rollout.cli.main import main
from rollout.sampling import samplers
from tests.support import engines, tiny
from tests.support.cluster import require_ray
from tests.support.pages import PAGES, ROOT, blocks
from tests.support.ranks import torchrun

ON_CLUSTER = re.compile("launch|^# on each rank")
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}", marks=[pytest.mark.cluster] if ON_CLUSTER.search(code) else [])
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"))
    if page.stem != "backends" and "fully_shard" not in code  # those run with vLLM's tests, and in tests/distributed
]


@pytest.fixture(autouse=True)
def _as_a_reader_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    tiny.make("sd3").save_pretrained("MODEL")
    engines.adapter("sd3").save("ADAPTER")
    monkeypatch.setattr(families, "_families", dict(families._families))
    monkeypatch.setattr(samplers, "_registered", {})


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code, request):
    if code.startswith("# on each rank"):
        if "launch" in code:
            require_ray()
        Path("example.py").write_text(f'MODEL = "MODEL"\n{code}')
        torchrun("example.py")
        return
    if "launch" in code:
        request.getfixturevalue("ray")
    if "class AuraFlow" in code:
        tiny.make("aura_flow").save_pretrained("AURA")
    exec(code, {"MODEL": "AURA" if Path("AURA").exists() else "MODEL"})  # their own assertions are the test


def test_command_line_examples_run(tmp_path):
    (commands,) = blocks(ROOT / "docs/cli.md", "sh")
    assert [main(shlex.split(line)[1:]) for line in commands.splitlines()] == [0, 0]
    assert (tmp_path / "pictures/compare.png").exists()


def test_links_lead_somewhere():
    for page in PAGES:
        for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):\s]+)\)", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]  # as GitHub's
            assert not anchor or anchor in anchors, (page.name, anchor)
