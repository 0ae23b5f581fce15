"""What can stand between a model and a target."""

from collections.abc import Iterable

from trtbisect.core.findings import Finding
from trtbisect.core.label import Label
from trtbisect.core.precheck_results import Obstacle, Status
from trtbisect.graph.model import Node


def obstacle(
    cause: Label, message: str, remedy: str, node: Node | None = None, status: Status = Status.FAIL
) -> Finding:
    return Finding(
        Obstacle.UNKNOWN if status is Status.UNKNOWN else cause,
        message,
        node.name if node else None,
        node.op if node else None,
        remedy=remedy,
        warning=status is not Status.FAIL,
    )


def status_of(findings: Iterable[Finding]) -> Status:
    return worst(
        Status.UNKNOWN
        if finding.cause is Obstacle.UNKNOWN
        else Status.WARNING
        if finding.warning
        else Status.FAIL
        for finding in findings
    )


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=list(Status).index, default=Status.OK)
