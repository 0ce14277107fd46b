"""Rules of the source that no linter checks."""

import ast
import collections
import importlib
import inspect
from pathlib import Path

import pytest
import torch

from tests.support.pages import ROOT

PACKAGES = ("lora", "sleepwake", "weightsync", "rollout")
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for one in PACKAGES for path in (ROOT / one).rglob("*.py")}


def private(name):
    return name.startswith("_") and not name.endswith("__")


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)


def test_no_module_uses_anothers_private_members():
    """Some of our names are also torch's or a named tuple's, and their uses cannot be told apart."""
    own = {path: set(filter(private, defined(tree))) for path, tree in TREES.items()}
    elsewhere = {*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(collections.namedtuple("Any", ""))}
    ours = set().union(*own.values()) - elsewhere
    assert not [(str(path), name) for path, tree in TREES.items() for name in set(used(tree)) & ours - own[path]]


@pytest.mark.parametrize("module", ["state", "scheduler", "job", "work"])
def test_the_scheduler_and_the_state_know_no_torch_thread_or_ray(module):
    tree = TREES[Path(f"rollout/runtime/{module}.py")]
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert not names & {"torch", "Tensor", "Rollout", "threading", "asyncio", "ray"}


def public_functions(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value):
            yield name, value
        for member, _ in inspect.getmembers(value) if inspect.isclass(value) else ():
            found = inspect.getattr_static(value, member)
            function = getattr(found, "fget", None) or getattr(found, "__func__", None) or getattr(found, "func", found)
            if inspect.isfunction(function) and function.__module__.startswith(PACKAGES) and member[0] != "_":
                yield f"{name}.{member}", function


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_function_has_a_docstring(package):
    functions = dict(public_functions(package))
    assert len(functions) > 5
    assert not [name for name, function in functions.items() if not function.__doc__]
