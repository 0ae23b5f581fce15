from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from trtbisect.core.errors import listed
from trtbisect.core.precheck_results import JetPackRow, PrecheckResult, Status
from trtbisect.report.terminal import (
    Command,
    Screen,
    banner,
    facts,
    findings_screen,
    note_rows,
    plain,
)
from trtbisect.report.text import judging_rows, plural, printable

_STYLES = {Status.OK: "green", Status.WARNING: "yellow", Status.UNKNOWN: "dim", Status.FAIL: "red"}


def screen(result: PrecheckResult, verbose: bool) -> Screen:
    if result.jetpacks:
        yield _jetpack_table(result.jetpacks, result.target.board is not None)
        yield Text()
    yield banner("PASS" if result.ok else "FAIL", result.ok, result.summary)
    yield from findings_screen(sorted(result.findings, key=lambda item: item.warning), verbose)
    checks = Table.grid(padding=(0, 2))
    for check in result.checks:
        name = result.precision if check.name == "precision" else check.name.capitalize()
        checks.add_row(plain(name, "bold"), _status(check.status), plain(check.summary))
    yield checks
    yield Text()
    samples, clamped = result.samples, [weight.name for weight in result.clamped_weights]
    generated = samples and samples.generated and plural(samples.count, "generated sample")
    yield facts(
        [
            ("Clamped", listed(clamped, len(clamped) if verbose else 4)),
            *judging_rows(result.score.allowances if result.score else ()),
            ("Samples", f"{generated}; pass --inputs to test your own." if generated else None),
            *note_rows(result.notes),
            ("Pins", result.pinning if result.next_command or verbose else None),
            ("Report", str(result.files.get("page", ""))),
        ]
    )
    if result.next_command:
        yield Text("\nThis finds the pins:")
        yield Command(printable(result.next_command))


def _status(status: Status) -> Text:
    return plain(status, _STYLES[status])


def _jetpack_table(rows: Sequence[JetPackRow], has_board: bool) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("JetPack", "TensorRT", *["Board"] * has_board, "Operators", "Precision"):
        table.add_column(title, no_wrap=True)
    table.add_column("Stopped by", overflow="fold")
    for row in rows:
        statuses = (*[row.board] * has_board, row.operators, row.precision)
        blockers = plain(", ".join(row.blockers))
        table.add_row(row.jetpack, row.tensorrt or "unknown", *map(_status, statuses), blockers)
    return table
