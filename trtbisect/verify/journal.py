"""Results of slow trials on disk, so that a killed run resumes without repeating a build."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtbisect.core.files import write_text
from trtbisect.core.results import TrialRecord


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def file_digest(paths: Iterable[Path]) -> str:
    state = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                state.update(block)
    return state.hexdigest()


class Journal:
    """One file per entry, each written atomically. An entry that cannot be read is absent.

    It also counts the builds of one command, whichever verifier makes them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.records: list[TrialRecord] = []
        self.builds = 0
        self.resumed = 0
        self.seconds = 0.0
        self.unfinished = False
        """The search was cut short, so the entries are still needed."""
        self.expected_builds: int | None = None
        """A guess for the whole run, from which the time left is shown."""

    def path(self, key: str, suffix: str) -> Path:
        return self._folder / f"{key}{suffix}"

    def read(self, key: str) -> Any:
        try:
            return json.loads(self.path(key, ".json").read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, key: str, entry: Any) -> None:
        write_text(self.path(key, ".json"), json.dumps(entry))

    def clear(self) -> None:
        """A finished run leaves none, since a key cannot cover all that a user may change."""
        shutil.rmtree(self._folder, ignore_errors=True)
