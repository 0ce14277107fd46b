import os

import pytest

import rollout.families
from tests.support import tiny

# verl's weight transfer imports vLLM, so verl is in the environment of `make test-vllm`.
collect_ignore = [] if os.environ.get("VLLM_TARGET_DEVICE") else ["test_verl.py"]


@pytest.fixture(autouse=True)
def _own_families(monkeypatch):
    """A server registers its family for the whole of its process."""
    monkeypatch.setattr(rollout.families, "_families", dict(rollout.families._families))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    made = {name: str(tmp_path_factory.mktemp(name)) for name in ("qwen", "sd35")}
    for name, folder in made.items():
        tiny.make(name).save_pretrained(folder)
    return made
