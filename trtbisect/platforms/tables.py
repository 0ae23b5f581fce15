"""The tables in data/, and the version numbers that they are keyed by."""

import functools
import json
import re
from pathlib import Path
from typing import Any

Version = tuple[int, ...]


@functools.cache
def table(name: str) -> dict[str, Any]:
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_bytes())


def find_version(text: str | None) -> Version | None:
    """The first dotted number in the text."""
    found = re.search(r"[0-9]{1,9}(\.[0-9]{1,9})*", text or "")
    return version(found[0]) if found else None


@functools.cache
def version(text: str) -> Version:
    """With at least a major and a minor part, so that "8" compares equal to "8.0"."""
    parts = tuple(map(int, text.split(".")))
    return parts if len(parts) > 1 else (*parts, 0)


def packed_version(digits: str) -> Version:
    """TensorRT writes 8.5.2 as 8502, and 10.3.0 as 100300."""
    major, rest = divmod(int(digits), 1000 if len(digits) == 4 else 10000)
    return (major, *divmod(rest, 100))


def dotted(number: Version) -> str:
    return ".".join(map(str, number))
