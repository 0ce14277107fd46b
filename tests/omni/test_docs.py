import subprocess
import sys

import pytest

from tests.support import engines, tiny
from tests.support.cluster import require_loopback
from tests.support.pages import ROOT, blocks


@pytest.mark.parametrize("code", blocks(ROOT / "docs/backends.md", "python"), ids=["launch", "own-engine", "replay"])
def test_examples_run(code, tmp_path):
    require_loopback()
    tiny.make("qwen").save_pretrained(tmp_path / "model")
    engines.adapter("qwen").save(tmp_path / "adapter")
    program = f"MODEL, ADAPTER = '{tmp_path}/model', '{tmp_path}/adapter'\n{code}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
