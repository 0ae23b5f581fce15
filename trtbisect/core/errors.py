"""Errors that a user can act on. Each message names the cause and the next step."""

from collections.abc import Iterable
from typing import Any


class TrtbisectError(Exception):
    exit_code: int


class InputError(TrtbisectError):
    """A file, flag or model that cannot be used as given."""

    exit_code = 2


class BackendError(TrtbisectError):
    """The machine or the backend failed, so nothing is known about the model."""

    exit_code = 3


class StaleEngine(BackendError):
    """The run ended with `result` but built no engine, and an older file could pass for one."""

    def __init__(self, path: object, result: Any) -> None:
        super().__init__(
            f"No engine was built, so {path} is still an older file. Remove it, or rebuild it."
        )
        self.result = result


class StopSearch(Exception):
    """Raised by a trial to end the search with the best that is known."""


def listed(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, quoted and cut to a readable number."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
