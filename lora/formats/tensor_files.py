"""Opening and writing safetensors files, with the permissions and the errors that other files have."""

import contextlib
import os
import uuid
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file


def open_safetensors(path: str | os.PathLike[str]) -> Any:
    """Return a `safe_open` context. Called alone, that reports every file that it cannot open as missing."""
    open(path, "rb").close()
    return safe_open(path, framework="pt")


def write_atomically(path: Path, tensors: dict[str, torch.Tensor], header: dict[str, str], flush: bool = False) -> None:
    """Write a safetensors file atomically, with the umask's permissions. safetensors alone lets only the owner read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(tensors, partial, header)
        with contextlib.suppress(OSError):  # a mounted bucket has no modes
            partial.chmod(mode)
        if flush:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)
