"""`rollout` imports its modules only when they are used, so the command line's help comes at once."""

import ast
import graphlib
import subprocess
import sys

import pytest

import rollout
from rollout.cli.main import main
from sleepwake.offload import STRATEGIES
from tests.test_source import TREES

HELP = """
import sys
before = set(sys.modules)
from rollout.cli.main import main
for command in ([], ["check"], ["demo"], ["generate"], ["inspect"], ["status"]):
    for option, code in (("--help", 0), ("--no-such-option", 2)):
        try:
            main([*command, option])
        except SystemExit as stop:
            assert stop.code == code
print(*sys.modules.keys() - before)
"""


def test_help_and_usage_errors_import_only_the_standard_library():
    done = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    packages = {name.partition(".")[0] for name in done.stdout.splitlines()[-1].split()}
    assert packages - sys.stdlib_module_names == {"rollout"}


def test_type_checkers_and_programs_see_the_same_public_names():
    (tree,) = (tree for path, tree in TREES.items() if path.parts == ("rollout", "__init__.py"))
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    declared = {alias.name: node.module for node in block.body for alias in node.names}
    assert declared == {name: module for module, names in rollout._MODULES.items() for name in names}
    assert set(rollout.__all__) == declared.keys() <= set(dir(rollout))
    assert not hasattr(rollout, "Engin")


def test_any_module_of_rollout_can_be_imported_first():
    """The package imports nothing itself, so a cycle would fail only when certain names are used first."""
    trees = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): tree for path, tree in TREES.items()}
    trees = {name: tree for name, tree in trees.items() if name.startswith("rollout.")}
    graph = {}
    for name, tree in trees.items():
        wanted = set()
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                wanted.update(prefix + alias.name for alias in node.names)
        reached = {one.rsplit(".", cut)[0] for one in wanted for cut in range(one.count("."))}
        graph[name] = {one for one in reached & trees.keys() if not name.startswith(f"{one}.") and one != name}
    assert "rollout.request" in graph["rollout.result.rollout"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_command_line_offers_every_way_to_offload(capsys):
    with pytest.raises(SystemExit):
        main(["generate", "--help"])
    assert "--offload {" + ",".join(STRATEGIES) + "}" in capsys.readouterr().out
