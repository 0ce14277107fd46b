"""More tiny pipelines, a file for each model. Each file has `MODELS`, by the names that `tiny.make` takes."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple


class Model(NamedTuple):
    make: Callable  # the pipeline, from any options
    arguments: Callable  # a small call by the stock pipeline's names, from whether it is guided


@functools.cache
def models():
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return {name: model for module in modules for name, model in module.MODELS.items()}
