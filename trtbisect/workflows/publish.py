"""Write a command's report.json and report.html."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from trtbisect.core.files import write_text
from trtbisect.core.options import StrPath
from trtbisect.core.progress import Progress
from trtbisect.core.results import Result
from trtbisect.graph.flow import Flow
from trtbisect.report.html import render
from trtbisect.report.tables import json_text
from trtbisect.workflows.out_folder import PAGE, REPORT, REPORTS, OutFolder
from trtbisect.workflows.sources import Source

Reported = TypeVar("Reported", bound=Result)


def publish(
    result: Reported, folder: OutFolder, flow: Flow | None, superseded: Iterable[str] = ()
) -> Reported:
    """Into a claimed folder, with whatever is staged there. Returns the result with its files."""
    files = {"report": folder.path / REPORT, "page": folder.path / PAGE}
    changes: dict[str, Any] = {"files": getattr(result, "files", {}) | files}
    result = replace(result, **changes)
    write_text(folder.staging / REPORT, json_text(result.to_dict()))
    write_text(folder.staging / PAGE, render(result, flow))
    folder.keep_report_of_other_command(result.command)
    folder.publish(superseded)
    return result


def publish_report(
    result: Reported,
    source: Source,
    out: StrPath | None,
    progress: Progress,
    flow: Flow | None = None,
    superseded: Iterable[str] = (),
    beside: Sequence[StrPath | None] = (),
) -> Reported:
    """For a result with nothing staged. `beside` are the other files that the command writes."""
    folder = OutFolder.for_model(source.stem, out, source.files, REPORTS)
    folder.check_beside(*beside)
    with folder.claim(progress):
        return publish(result, folder, flow, superseded)
