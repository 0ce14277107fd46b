"""Importing a package costs little more than importing torch."""

import json
import subprocess
import sys

from tests.support.pages import ROOT

SLOW = {
    "diffusers", "peft", "ray", "sympy", "transformers", "vllm",
    "torch._dynamo", "torch._inductor", "torch.distributed.fsdp", "torch.distributed.tensor",
}  # fmt: skip
PROGRAM = """
import json, sys
import torch

added = {}
for package in sys.argv[1:]:
    before = set(sys.modules)
    exec(f"from {package} import *")  # every public name, even one that is loaded on first use
    added[package] = list(set(sys.modules) - before)
print(json.dumps(added))
"""


def test_no_package_imports_a_slow_library_before_it_is_used():
    packages = ["lora", "sleepwake", "weightsync", "rollout"]
    added = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, *packages], cwd=ROOT))
    assert "lora.manager" in added["lora"]
    assert {package: SLOW.intersection(added[package]) for package in packages} == {one: set() for one in packages}
