from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from trtbisect.core.findings import figure
from trtbisect.core.results import Cell, SweepResult
from trtbisect.report.terminal import (
    Screen,
    analysis_rows,
    banner,
    facts,
    findings_screen,
    next_step,
    plain,
)
from trtbisect.report.text import sweep_advice


def screen(result: SweepResult, verbose: bool) -> Screen:
    if result.plain_cells and (result.pinned or result.rescaled):
        yield plain(f"Plain {result.precision}", "bold")
        yield from _matrix(result.plain_cells)
        yield plain("Repaired" if result.rescaled else "With the pins", "bold")
    yield from _matrix(result.cells)
    yield banner(
        "PASS" if result.ok else "FAIL", result.ok, result.summary, result.backend.emulated
    )
    yield from findings_screen(result.findings, verbose)
    yield facts([*analysis_rows(result), ("Next", sweep_advice(result))])
    yield from next_step(result.instruction, result.next_command)


def _matrix(cells: Sequence[Cell]) -> Screen:
    profiles = list(dict.fromkeys(cell.profile for cell in cells))
    rows: dict[tuple[int, str], dict[str, Cell]] = {}
    for cell in cells:
        rows.setdefault((cell.batch, cell.shapes), {})[cell.profile] = cell
    table = Table(box=None, pad_edge=False, padding=(0, 2, 0, 0))
    for title in ("Batch", "Shapes", *profiles, "First origin"):
        table.add_column(title, overflow="fold")
    for (batch, shapes), row in rows.items():
        origin = next(filter(None, (cell.origin for cell in row.values())), "")
        verdicts = (_verdict(row[name]) if name in row else Text("-") for name in profiles)
        table.add_row(str(batch), plain(shapes), *verdicts, plain(origin))
    if cells:
        yield table
        yield Text()


def _verdict(cell: Cell) -> Text:
    parts = ["ok" if cell.ok else "FAIL", cell.problem or figure(cell.error or 0)]
    parts += [f"{cell.latency_ms:.3g} ms"] if cell.latency_ms else []
    return plain(" ".join(parts), "green" if cell.ok else "bold red")
