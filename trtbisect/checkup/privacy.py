"""Make a message from another program fit for a public bug report."""

import contextlib
import getpass
import platform
import re
from collections.abc import Iterable
from pathlib import Path

# Folders in the middle of a path may hold spaces, as in C:\Users\First Last\.
_FOLDERS = re.compile(r"(?<![\w/\\])(?:[A-Za-z]:|~|\.\.\.)?[/\\]+(?:[^/\\:'\"()\n]+[/\\]+)+")
_LONGEST = 300


def local_names() -> list[str]:
    names = [platform.node()]
    with contextlib.suppress(KeyError, OSError, RuntimeError):  # A container's user has no name.
        names += [getpass.getuser(), Path.home().name]
    return names


def anonymous(message: str, names: Iterable[str]) -> str:
    """One line, with only the last part of each path, and none of these user and host names."""
    with contextlib.suppress(RuntimeError):
        if Path.home().name:
            message = message.replace(str(Path.home()), "~")
    message = _FOLDERS.sub(".../", message)
    spellings = {spelling for name in names for spelling in (name, name.split(".")[0])} - {""}
    for name in sorted(spellings, key=len, reverse=True):
        message = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<private>", message)
    return " ".join(message.split())[:_LONGEST].rstrip(".")
