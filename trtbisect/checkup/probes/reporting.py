"""How a probe tells its parent what it found: as it goes, so that a hang loses nothing."""

import json
from collections.abc import Callable
from typing import Any

MARK = "trtbisect-fact "


def report(**facts: object) -> None:
    print(f"\n{MARK}{json.dumps(facts)}", flush=True)


def run_probe(probe: Callable[[], None]) -> None:
    try:
        probe()
    except Exception as error:
        report(error=f"{type(error).__name__}: {error}")


def reported(output: str) -> dict[str, Any]:
    lines = (line for line in output.splitlines() if line.startswith(MARK) and line.endswith("}"))
    return {key: value for line in lines for key, value in json.loads(line[len(MARK) :]).items()}
