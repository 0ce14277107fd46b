"""One file for each model that needs one. Whatever `Model` a file here defines is found."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Iterator

from torch import nn

from lora.models.model import InVllm, Model, Rows, matches


@functools.cache
def known() -> tuple[Model, ...]:
    """Return every `Model` that the files of this package define."""
    files = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    return tuple(dict.fromkeys(value for file in files for value in vars(file).values() if isinstance(value, Model)))


def describing(module: nn.Module) -> tuple[Model, ...]:
    """Return the `Model`s that describe the module's class or one of its bases."""
    cls: type = type(module)
    return _describing(cls)


@functools.lru_cache(maxsize=4096)
def _describing(cls: type) -> tuple[Model, ...]:
    names = [base.__name__ for base in cls.__mro__]
    return tuple(model for model in known() if any(re.fullmatch(model.classes, name) for name in names))


def reads_otherwise(root: nn.Module, name: str) -> bool:
    """Return whether `name`, in a key with PEFT's adapter name, does not mean this model's layer of that name."""
    return any(any(matches(model.live_names, name)) for model in describing(root))


def translate(root: nn.Module, name: str, live: bool) -> Iterator[Rows]:
    """Yield what another code base may mean by `name`, in the order in which to try them."""
    for model in describing(root):
        yield from model.translate(root, name, live)


def in_vllm(module: nn.Module) -> InVllm | None:
    """Return how the module differs from its checkpoint, if it is of one of vLLM-Omni's classes.

    A trainer's class can have the same name as vLLM-Omni's, and it is laid out as the checkpoint is.
    """
    for model in describing(module):
        if model.in_vllm and any(base.__module__.startswith("vllm_omni.") for base in type(module).__mro__):
            return model.in_vllm
    return None


def depends_on_live_keys(name: str) -> bool:
    """Return whether some model reads `name` differently where the key has PEFT's adapter name."""
    return any(any(matches(model.live_names, name)) for model in known())


def is_translated(name: str) -> bool:
    """Return whether `name` is some model's name for a layer in another code base. It may be another's own, too."""
    tables = _by_last_word()
    return any(matches(tables.get(_last_word(name), {}), name)) or any(matches(tables[""], name))


@functools.cache
def _by_last_word() -> dict[str, dict[str, str]]:
    """Group every table's keys by their last word, or under "" if that is a hole, so that few need be tried."""
    tables: dict[str, dict[str, str]] = {"": {}}
    for model in known():
        for key in model.names:
            word = _last_word(key)
            tables.setdefault(word if word.isalnum() else "", {})[key] = ""
    return tables


def _last_word(name: str) -> str:
    return name.replace("_", ".").rpartition(".")[2]
