"""Parts of the final screens. All text goes in as `Text`, so that none is read as markup."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from trtbisect.core.findings import Finding
from trtbisect.core.results import Analysis, Binding
from trtbisect.diagnose.source_map import repeated_modules
from trtbisect.report import text as words
from trtbisect.report.text import plural, printable

Screen = Iterator[RenderableType]

_MOST_FINDINGS = 8


class Command(str):
    """A line to be copied, which must not be wrapped."""


def plain(text: object, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def banner(word: str, ok: bool, message: str, emulated: bool = False) -> Text:
    label = f"{word} (emulated)" if emulated else word
    return Text.assemble((label, "bold green" if ok else "bold red"), "  ", printable(message))


def facts(rows: Sequence[tuple[str, str | None]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        if value:
            table.add_row(label, plain(value))
    return table


def findings_screen(findings: Sequence[Finding], verbose: bool) -> Screen:
    groups = [[finding] for finding in findings] if verbose else words.repeats(findings)
    shown = groups if verbose else groups[:_MOST_FINDINGS]
    for group in shown:
        first = group[0]
        line = Text.assemble("\n", (first.cause.value, "bold"))
        if first.node:
            line.append_text(Text.assemble(" at ", plain(first.node, "cyan")))
        if len(group) > 1:
            modules = repeated_modules(group)
            line.append(
                printable(
                    f" and {plural(len(group) - 1, 'node')} like it"
                    + (f": {modules}" if modules else "")
                )
            )
        if first.warning:
            line.append(" (warning)", "yellow")
        yield line
        origin = ", ".join(filter(None, (first.module, first.source)))
        for text in (first.message, origin and f"In {origin}.", first.remedy):
            if text:
                yield Padding(plain(text), (0, 0, 0, 2), expand=False)
    if hidden := sum(map(len, groups[len(shown) :])):
        yield plain(f"... and {plural(hidden, 'more finding')}; --verbose lists them all.", "dim")
    yield Text()


def note_rows(notes: Sequence[str]) -> list[tuple[str, str | None]]:
    return [("Note", note) for note in notes]


def analysis_rows(result: Analysis) -> list[tuple[str, str | None]]:
    return [
        ("Rescaled", words.rescaled_text(result.rescaled)),
        *words.judging_rows(result.allowances, result.judged_by_emulator),
        *words.input_rows(result),
        ("Backend", words.backend_text(result)),
        *note_rows(result.notes),
        ("Wrote", words.files_text(result.files)),
    ]


def binding_rows(bindings: Sequence[Binding]) -> list[tuple[str, str | None]]:
    """If the engine is right and the caller sees NaN, the caller's buffers are the suspects."""
    rows: list[tuple[str, str | None]] = [
        (
            "Input" if item.is_input else "Output",
            f"{item.name}: {item.dtype} {'x'.join(map(str, item.shape))}, {item.bytes:,} bytes",
        )
        for item in bindings
    ]
    advice = "If your program still sees NaN, check its buffers against these types and sizes."
    return [*rows, ("", advice)] if rows else []


def next_step(instruction: str | None, command: str | None) -> Screen:
    if command:
        yield Text()
        yield plain(instruction, "bold")
        yield Command(printable(command))
