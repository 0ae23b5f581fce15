"""How far a candidate is from the reference."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

# Pooled scores are noisier than whole rows, so they get only this share of a goal's margin.
_POOL_MARGIN = 0.625


@dataclass(frozen=True)
class Score:
    row_error: float = 0.0
    pool_error: float = 0.0
    tensor: str | None = None
    row: int | None = None
    sample: str | None = None
    problem: str | None = None
    """Why the error is infinite."""

    @property
    def error(self) -> float:
        return max(self.row_error, self.pool_error)

    @property
    def has_nan(self) -> bool:
        return self.problem == "NaN"

    def meets(self, goal: float, tolerance: float) -> bool:
        pool_goal = tolerance - _POOL_MARGIN * max(tolerance - goal, 0)
        return self.row_error <= goal and self.pool_error <= pool_goal

    def passes(self, tolerance: float) -> bool:
        return self.error <= tolerance

    @classmethod
    def worst(cls, scores: Iterable["Score"]) -> "Score":
        """The largest of each error, at the place of the largest of all."""
        scores = list(scores) or [cls()]
        return replace(
            max(scores, key=lambda score: (score.error, score.has_nan)),
            row_error=max(score.row_error for score in scores),
            pool_error=max(score.pool_error for score in scores),
        )
