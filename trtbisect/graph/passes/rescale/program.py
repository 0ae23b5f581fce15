"""A small integer program with costs on absolute values, solved by HiGHS."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trtbisect.core.arrays import Array

Sum = Mapping[int, int]
"""Unknown to weight."""

# Limits of work rather than of time, so that every machine finds the same answer.
_OPTIONS = {"output_flag": False, "mip_rel_gap": 0.02, "mip_max_nodes": 200}
_WHOLE = 1e-6


def evaluated(terms: Sum, unknowns: Array) -> float:
    return float(sum(weight * unknowns[unknown] for unknown, weight in terms.items()))


class Program:
    """Each unknown is a whole number, held as the difference of two columns that cost alike."""

    def __init__(self, unknowns: int, cost: float, bound: int) -> None:
        self._whole = 2 * unknowns
        self._costs = [cost] * self._whole
        self._upper = [float(bound)] * self._whole
        self._starts, self._columns, self._weights = [0], list[int](), list[float]()
        self._row_low, self._row_high = list[float](), list[float]()

    def keep(self, terms: Sum, low: int, high: int, *outside: tuple[int, int, float]) -> None:
        """Keep a sum from `low` to `high`.

        Each of `outside` lets it go further: by how much down and up, and at what cost a step.
        """
        for unknown, weight in terms.items():
            self._columns += (2 * unknown, 2 * unknown + 1)
            self._weights += (weight, -weight)
        for down, up, cost in outside:
            for sign, most in ((1, down), (-1, up)):
                if most > 0:
                    self._columns.append(len(self._costs))
                    self._weights.append(sign)
                    self._costs.append(cost)
                    self._upper.append(most)
        self._starts.append(len(self._columns))
        self._row_low.append(low)
        self._row_high.append(high)

    def relaxed(self) -> Array:
        """The best unknowns, if they need not be whole."""
        return self._solved(np.array(self._upper), whole=False)

    def rounded(self, relaxed: Array) -> Array:
        """The best whole unknowns that are zero wherever `relaxed` is, which is much quicker."""
        if np.abs(relaxed - relaxed.round()).max(initial=0) > _WHOLE:
            upper = np.array(self._upper)
            upper[: self._whole] *= np.repeat(np.abs(relaxed) > _WHOLE, 2)
            relaxed = self._solved(upper, whole=True)
        return relaxed.round().astype(int)

    def _solved(self, upper: Array, whole: bool) -> Array:
        import highspy

        problem: Any = highspy.HighsLp()
        problem.num_col_, problem.num_row_ = len(upper), len(self._row_low)
        problem.col_cost_, problem.col_upper_ = self._costs, upper
        problem.col_lower_ = np.zeros_like(upper)
        problem.row_lower_, problem.row_upper_ = self._row_low, self._row_high
        matrix = problem.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_, matrix.index_, matrix.value_ = self._starts, self._columns, self._weights
        if whole:
            kinds = highspy.HighsVarType
            rest = len(upper) - self._whole
            problem.integrality_ = [kinds.kInteger] * self._whole + [kinds.kContinuous] * rest
        solver: Any = highspy.Highs()
        for option, value in _OPTIONS.items():
            solver.setOptionValue(option, value)
        solver.passModel(problem)
        solver.run()
        if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return np.zeros(self._whole // 2)
        columns = np.array(solver.getSolution().col_value[: self._whole])
        return columns[::2] - columns[1::2]
