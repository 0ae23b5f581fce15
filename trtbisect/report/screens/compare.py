from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from trtbisect.core.findings import figure
from trtbisect.core.results import CompareResult, Layer
from trtbisect.report import text as words
from trtbisect.report.terminal import (
    Screen,
    analysis_rows,
    banner,
    binding_rows,
    facts,
    findings_screen,
    plain,
)

_MOST_LAYERS = 40
_STATUS_STYLES = {"origin": "bold red", "victim": "yellow", "unchecked": "dim", "not_run": "dim"}


def screen(result: CompareResult, verbose: bool) -> Screen:
    yield from _layers_screen(result.layers, verbose)
    summary = words.with_limits(result.summary, result)
    yield banner("PASS" if result.ok else "FAIL", result.ok, summary, result.backend.emulated)
    yield from findings_screen(result.findings, verbose)
    failed = result.score if not result.ok else None
    yield facts(
        [
            ("Worst", words.place_text(failed) if failed else None),
            *binding_rows(result.bindings),
            *analysis_rows(result),
            ("Next", "`trtbisect run` with the same flags finds the pins." if failed else None),
        ]
    )


def _layers_screen(layers: Sequence[Layer], verbose: bool) -> Screen:
    shown = list(layers)
    if not verbose and len(layers) > _MOST_LAYERS:
        # Origins with the layer after each, then the largest errors.
        origins = [index for index, layer in enumerate(layers) if layer.status == "origin"]
        by_error = sorted(range(len(layers)), key=lambda index: -min(layers[index].error or 0, 1))
        ranked = dict.fromkeys([*origins, *(index + 1 for index in origins), *by_error])
        shown = [layers[i] for i in sorted(list(ranked)[:_MOST_LAYERS]) if i < len(layers)]
    table = Table(box=None, pad_edge=False)
    table.add_column("Node", overflow="fold")
    for title in ("Op", "Type", "Min", "Max", "Error", "Status"):
        numeric = title in ("Min", "Max", "Error")
        table.add_column(title, justify="right" if numeric else "left", no_wrap=True)
    for layer in shown:
        low, high, error = (
            "" if v is None else figure(v) for v in (layer.min, layer.max, layer.error)
        )
        cells = (layer.node, layer.op, layer.precision, low, high)
        table.add_row(
            *map(plain, (*cells, "inf/NaN" if layer.non_finite else error, layer.status)),
            style=_STATUS_STYLES.get(layer.status),
        )
    yield table
    if len(shown) < len(layers):
        yield plain(f"{len(shown)} of {len(layers)} layers; --verbose or --csv gives all.", "dim")
    yield Text()
