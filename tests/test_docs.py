"""The manual's examples run, and its reference leaves nothing out. `make docs` checks its links."""

import importlib
import inspect
import re
import shlex
from pathlib import Path

import pytest
import torch

from rollout import families
from rollout.cli.main import main
from rollout.sampling import samplers
from tests.support import engines
from tests.support.cluster import require_ray
from tests.support.pages import ON_THE_CPU, PAGES, ROOT, blocks, save_tiny_models, substituted
from tests.support.ranks import torchrun

ON_RANKS = "# on each rank"
TESTED_ELSEWHERE = ("tutorial", "vllm-omni")  # in tests/examples, and with vLLM's tests
PACKAGES = ("lora", "sleepwake", "weightsync", "rollout", "rollout.omni")


def programs():
    """A page's examples are one program, but for those that run under torchrun."""
    for page in PAGES:
        examples = [] if page.stem in TESTED_ELSEWHERE else blocks(page, "python")
        on_ranks = [code for code in examples if code.startswith(ON_RANKS)]
        joined = "\n".join(code for code in examples if code not in on_ranks)
        for number, code in enumerate(filter(None, [joined, *on_ranks])):
            marks = [pytest.mark.cluster] if code in on_ranks or "launch(" in code else []
            yield pytest.param(substituted(code, ON_THE_CPU), id=f"{page.stem}-{number}", marks=marks)


@pytest.fixture
def _as_a_reader_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr(families, "_families", dict(families._families))
    monkeypatch.setattr(samplers, "_registered", {})


@pytest.mark.usefixtures("_as_a_reader_has_it")
@pytest.mark.parametrize("code", list(programs()))
def test_python_examples_run(code, request):
    save_tiny_models(code)
    if "turbo.safetensors" in code:
        engines.adapter("sd35").save_diffusers("turbo.safetensors", component="transformer")
    if code.startswith(ON_RANKS):
        if "launch(" in code:
            require_ray()
        Path("example.py").write_text(code)
        torchrun("example.py")
        return
    if "launch(" in code:
        request.getfixturevalue("ray")
    exec(code, {})  # their own assertions are the test


@pytest.mark.usefixtures("_as_a_reader_has_it")
def test_command_line_examples_run():
    commands = "".join(blocks(ROOT / "docs/guides/command-line.md", "sh")).replace("\\\n", "")
    save_tiny_models(commands)
    engines.adapter("sd35").save("my-adapter")
    assert [main(shlex.split(line)[1:]) for line in commands.splitlines()] == [0, 0, 0]
    assert Path("lorasync-output/compare.png").exists()
    first, again = ({file.read_bytes() for file in Path(run).glob("*.png")} for run in ("pictures", "lorasync-output"))
    assert first & again


def public_names():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            yield f"{package}.{name}", getattr(module, name)


def test_the_reference_has_every_public_name():
    listed = {name for page in PAGES for name in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)}
    assert {name for name, _ in public_names()} <= listed


# Users get these from a function, and never make one or call the rest.
RECEIVED = r"\w+\.(Adapter|Difference|Receipt|Denoisers|Diagnosis|EngineGroup|Pending|Replayed|Rollout|Schedule)"
INTERNAL = r"weightsync\.Update(Refs)?(\..*)?|rollout\.Denoisers\.(replaying|compiled)"


def public_callables():
    for name, value in public_names():
        if not inspect.isclass(value):
            yield name, value
        elif not issubclass(value, BaseException):
            yield name, value
            for member, found in inspect.getmembers(value, inspect.isroutine):
                if member[0] != "_" and str(getattr(found, "__module__", "")).startswith(PACKAGES):
                    yield f"{name}.{member}", found


def test_the_reference_has_every_argument():
    missing, described = [], 0
    for name, function in public_callables():
        if callable(function) and not re.fullmatch(f"{RECEIVED}|{INTERNAL}", name):
            entries = re.findall(r"^    \**(\w+): \S", inspect.getdoc(function).partition("Args:")[2], re.MULTILINE)
            arguments = set(inspect.signature(function).parameters) - {"self"}
            missing += [f"{name}({argument})" for argument in arguments - set(entries)]
            described += len(arguments)
    assert described > 200
    assert not missing
