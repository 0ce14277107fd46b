"""Any library's error on its way from a replica to a caller. Many cannot be pickled, or do not come back the same."""

import contextlib
import pickle
import traceback
from typing import Any, Self

from lora.errors import brief, shortened


class RemoteError(Exception):
    """A replica's error as plain text and bytes. Only the caller unpickles it."""

    def __init__(self, kind: str, message: str, trace: str, forms: list[bytes]) -> None:
        super().__init__(kind, message, trace, forms)
        self.kind, self._message, self._trace, self._forms = kind, message, trace, forms

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Pack an error in several forms, from the error itself to just a message under one of its base classes."""
        message = brief(str(shortened(error)))
        fields = {name: value for name, value in vars(error).items() if _pickled(value)}
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
        forms = [error, (kinds[0], error.args, fields), *((kind, (message,), fields) for kind in kinds)]
        trace = "".join(map(brief, traceback.format_exception(error)))
        return cls(type(error).__name__, message, trace, list(filter(None, map(_pickled, forms))))

    def unpacked(self) -> BaseException:
        """Return the error in the fullest form that this process can load, and that has the same message."""
        error: BaseException = RuntimeError(f"{self.kind}: {self._message}")
        for packed in self._forms:
            with contextlib.suppress(Exception):
                form = pickle.loads(packed)
                candidate = form if isinstance(form, BaseException) else _without_init(*form)
                if str(candidate) == self._message:
                    error = candidate
                    break
        error.add_note(f"Raised in a replica. {self._trace}")
        return error

    def __str__(self) -> str:
        return self._message

    def __repr__(self) -> str:
        return f"{self.kind}({self._message!r})"


def _pickled(value: object) -> bytes | None:
    from ray import cloudpickle

    try:
        return cloudpickle.dumps(value)
    except Exception:
        return None


def _without_init(kind: type[BaseException], arguments: tuple[Any, ...], fields: dict[str, Any]) -> BaseException:
    """Make an error without its `__init__`, which may take other arguments than those that it keeps."""
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(fields)
    return error
