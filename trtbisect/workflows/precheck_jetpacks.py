"""`--jetpack all`: would another JetPack help?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtbisect.core.findings import Finding
from trtbisect.core.precheck_results import Check, JetPackRow, Status
from trtbisect.platforms.boards import Board
from trtbisect.platforms.tables import dotted
from trtbisect.platforms.targets import Target, jetpack_series, series_name
from trtbisect.readiness.obstacles import worst


@dataclass(frozen=True)
class Assessment:
    target: Target
    checks: dict[str, Check]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(check.status is not Status.FAIL for check in self.checks.values())

    @property
    def blockers(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.warning]


def across_jetpacks(
    assess: Callable[[Target], Assessment], board: Board | None
) -> tuple[list[JetPackRow], Assessment, str]:
    """The table, the JetPack that comes off best, and the answer in a sentence or two."""
    rows, assessments = [], []
    for whole in jetpack_series():
        series = [item for item in whole if board and board.runs(item)] or whole
        assessment = assess(Target(series[-1], series[-1].tensorrt))
        rows.append(_row(series_name(series), assessment, board))
        assessments.append(assessment)
    # A JetPack of which nothing is known must not decide the exit code.
    known = [(row, item) for row, item in zip(rows, assessments, strict=True) if row.tensorrt]
    _, best = min(
        reversed(known),
        key=lambda pair: (pair[0].board is Status.FAIL, not pair[1].ok, len(pair[1].blockers)),
    )
    return rows, best, _answer([row for row, _ in known], best)


def _row(name: str, assessment: Assessment, board: Board | None) -> JetPackRow:
    statuses = {key: check.status for key, check in assessment.checks.items()}
    asked = (status for key, status in statuses.items() if board or key not in ("board", "memory"))
    release = assessment.target.tensorrt
    return JetPackRow(
        name,
        dotted(release) if release else None,
        worst(asked),
        statuses["board"],
        statuses["operators"],
        statuses["precision"],
        list(dict.fromkeys(map(_blocker, assessment.blockers))),
    )


def _blocker(finding: Finding) -> str:
    return f"{finding.cause} ({finding.op})" if finding.op else str(finding.cause)


def _answer(rows: Sequence[JetPackRow], best: Assessment) -> str:
    if best.ok:
        working = ", ".join(row.jetpack for row in rows if row.status is not Status.FAIL)
        return f"Nothing known stops it on JetPack {working}."
    answer = ["No JetPack runs the model as it is."]
    rows = [row for row in rows if row.board is not Status.FAIL]
    parsing = [row.jetpack for row in rows if row.operators is not Status.FAIL]
    if parsing and len(parsing) < len(rows):
        answer.append(f"Its operators are no obstacle on JetPack {', '.join(parsing)}.")
    return " ".join(answer)
