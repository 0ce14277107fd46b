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
    files = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    return tuple(dict.fromkeys(value for file in files for value in vars(file).values() if isinstance(value, Model)))


def describing(module: nn.Module) -> tuple[Model, ...]:
    cls: type = type(module)
    return _describing(cls)


@functools.lru_cache(maxsize=4096)
def _describing(cls: type) -> tuple[Model, ...]:
    names = [base.__name__ for base in cls.__mro__]
    return tuple(model for model in known() if any(re.fullmatch(model.classes, name) for name in names))


def reads_otherwise(root: nn.Module, name: str) -> bool:
    """Whether, in a key that has PEFT's adapter name, `name` does not mean this model's layer of that name."""
    return any(any(matches(model.live_names, name)) for model in describing(root))


def translate(root: nn.Module, name: str, live: bool) -> Iterator[Rows]:
    """What another code base may mean by `name`, in the order in which to try them."""
    for model in describing(root):
        yield from model.translate(root, name, live)


def in_vllm(module: nn.Module) -> InVllm | None:
    """A trainer's class can have the same name as vLLM-Omni's, and it is laid out as the checkpoint is."""
    for model in describing(module):
        if model.in_vllm and any(base.__module__.startswith("vllm_omni.") for base in type(module).__mro__):
            return model.in_vllm
    return None


def depends_on_live_keys(name: str) -> bool:
    """Whether some model reads `name` otherwise where the key has PEFT's adapter name."""
    return any(any(matches(model.live_names, name)) for model in known())


def is_translated(name: str) -> bool:
    """Whether `name` is some model's name for a layer in another code base. It may be another model's own, too."""
    tables = _by_last_word()
    return any(matches(tables.get(_last_word(name), {}), name)) or any(matches(tables[""], name))


@functools.cache
def _by_last_word() -> dict[str, dict[str, str]]:
    """Every table's keys, so that a name need not be tried on them all. Those that end in a hole are under ""."""
    tables: dict[str, dict[str, str]] = {"": {}}
    for model in known():
        for key in model.names:
            word = _last_word(key)
            tables.setdefault(word if word.isalnum() else "", {})[key] = ""
    return tables


def _last_word(name: str) -> str:
    return name.replace("_", ".").rpartition(".")[2]
