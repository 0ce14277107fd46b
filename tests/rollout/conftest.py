import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounter


@pytest.fixture(autouse=True)
def _always_small(small_edits):
    pass


@pytest.fixture
def graphs(monkeypatch):
    """Those that are compiled, by Dynamo itself but with no C++ compiler."""
    counter = CompileCounter()
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    yield counter
    torch.compiler.reset()
