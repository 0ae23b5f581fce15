from pathlib import Path

import numpy as np
import pytest

from tests.graphs import noise, save
from trtbisect import Options, Progress
from trtbisect.judge.engine_judge import EngineJudge
from trtbisect.workflows.session import open_session

TOP = """g (float[N, 50] x, float[50, 4] boxes) => (float[N, 20, 4] kept, int64[N, 20] index) {
    logits = Identity(x)
    scores, index = TopK(logits, k)
    kept = Gather(boxes, index) }"""


@pytest.fixture
def judged():
    save(TOP, k=np.int64([20]))
    x = np.linspace(5, 0, 50, dtype=np.float32)[None]
    x[0, [1, 20]] = x[0, [0, 19]] - 1e-4
    boxes = 100 * noise(50, 4)
    with open_session(
        Path("model.onnx"), Options(inputs={"x": x, "boxes": boxes}), Progress()
    ) as session:
        session.start()
        (case,) = session.reference.cases
        judge = EngineJudge(session.prepared, [case])

        def error(order, scale=1.0):
            index = np.array([order])
            return judge.score({"kept": boxes[index] * scale, "index": index}, case, 0.05).error

        yield error


def test_near_ties_may_swap_rows_and_cross_the_cut(judged):
    assert judged([1, 0, *range(2, 19), 20]) < 0.01


def test_other_rows_or_other_values_fail(judged):
    assert judged(list(range(10, 30))) > 0.05
    assert judged([1, 0, *range(2, 20)], scale=np.float32(1.2)) > 0.05
    assert judged(list(range(20))[::-1]) > 0.05
