"""Finding layers that the model uses without calling them, where an adapter would do nothing.

It reads the bytecode of each ancestor's `forward`, of the methods that it mentions and of its attention processor, so
it needs neither an input nor source files, and costs a forward pass nothing.
"""

import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType

from torch import nn

_HARMLESS = {"dtype", "device", "shape", "size", "ndim", "dim", "numel", "requires_grad", "is_cuda"}

Chain = tuple[str, ...]


def bypasser(modules: Mapping[str, nn.Module], path: str, attribute: str) -> str | None:
    """The class that reads `path`'s `attribute`, or calls its `forward` directly, if nothing calls the layer itself."""
    parts = tuple(path.split("."))
    culprit = None
    for depth in range(max(0, len(parts) - 3), len(parts)):
        ancestor = modules.get(".".join(parts[:depth]))
        if ancestor is None:
            continue
        chains = _chains_of(ancestor, "forward")
        processor = ancestor.__dict__.get("processor") or ancestor._modules.get("processor")
        if processor is not None:
            chains = chains | _chains_of(processor, "__call__")
        relative = parts[depth:]
        if relative in chains:
            return None
        if (*relative, attribute) in chains or (*relative, "forward") in chains:
            culprit = type(ancestor).__name__
    return culprit


def _chains_of(owner: object, entry: str) -> frozenset[Chain]:
    cls: type = type(owner)
    return _chains(cls, entry)


@functools.cache
def _chains(cls: type, entry: str) -> frozenset[Chain]:
    """Attribute chains such as ("proj", "weight") in the code that `entry` can reach through the class."""
    found: set[Chain] = set()
    seen = {entry}
    pending = [entry]
    while pending:
        for code in _definitions(cls, pending.pop()):
            for chain in _chains_in(code):
                if chain[-1] not in _HARMLESS:
                    # `weight.t()` and `weight.data` read the weight as much as `weight` does.
                    found.update(chain[:end] for end in range(2, len(chain)) if chain[end - 1] == "weight")
                    found.add(chain)
                if chain[0] not in seen:
                    seen.add(chain[0])
                    pending.append(chain[0])
    return frozenset(found)


def _definitions(cls: type, name: str) -> Iterator[CodeType]:
    """The code of each method or property of this name, in the class and its bases other than nn.Module."""
    for owner in cls.__mro__:
        if owner is nn.Module:
            continue
        member = owner.__dict__.get(name)
        function = inspect.unwrap(member) if inspect.isfunction(member) else getattr(member, "fget", None)
        if inspect.isfunction(function):
            yield function.__code__


def _chains_in(code: CodeType) -> Iterator[Chain]:
    chain: list[str] = []
    index = None
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and index is None:
            chain.append(instruction.argval)
        elif chain and index is None and operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            index = str(instruction.argval)
        elif index is not None and (operation == "BINARY_SUBSCR" or instruction.argrepr == "[]"):
            chain.append(index)
            index = None
        elif chain and operation != "EXTENDED_ARG":
            yield tuple(chain)
            chain, index = [], None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains_in(constant)
