"""Judge synthesised speech by what can be heard.

Two harmless errors make a waveform differ widely, sample by sample. A duration that is rounded the
other way moves all that follows, and so does a small error in pitch, which a vocoder integrates.
"""

import math
from typing import Any

import numpy as np

from trtbisect.backends.emulate import Emulation
from trtbisect.backends.protocol import RunFailure
from trtbisect.core.arrays import Array
from trtbisect.core.score import Score
from trtbisect.graph.model import Model, Node
from trtbisect.judge.allowances.replay import Replay
from trtbisect.judge.allowances.speech import Phase, band_spectra, magnitude_spectra
from trtbisect.reference.cases import Case

VOICES = frozenset({"piper-ljspeech", "kokoro"})
RULE = (
    "A voice gets the reference's noise. Its durations are judged before they are rounded, and "
    "then replaced by the reference's. Its waveform is judged by its magnitude spectra. A vocoder "
    "with an oscillator gets the reference's phase for that, if its pitch is within five cents, "
    "and must also pass on its own phase by 24 critical bands."
)


class _Paced(Emulation):
    """Speaks with the given number of frames for each phoneme."""

    def __init__(self, model: Model, frames: Array) -> None:
        self._rounding, self._frames = _rounding(model), frames
        super().__init__(model, [self._rounding.inputs[0], model.graph.outputs[0]], math.inf)

    def apply(self, node: Node, inputs: list[Any]) -> list[Any]:
        outputs = super().apply(node, inputs)
        return [self._frames.astype(outputs[0].dtype)] if node is self._rounding else outputs


def score_voice(converted: Model, original: Model, case: Case) -> Score:
    job, rounding = case.job, _rounding(original)
    timing = Emulation(original, [*rounding.inputs, *rounding.outputs], math.inf)
    durations, frames = timing.run(job).values()
    paced = _Paced(converted, frames)
    phase = [item for item in case.judge.followable if isinstance(item, Phase) and item.nodes]
    try:
        got_durations, heard = paced.run(job).values()
        aligned = heard
        if phase:
            _, aligned = paced.run(job, Replay(phase, case.choices()).follow).values()
    except RunFailure as failure:
        return Score(math.inf, problem=str(failure))
    expected = case.expected.load()[original.graph.outputs[0]]
    return Score.worst(
        [
            _score("durations", got_durations, durations),
            _score("spectra", magnitude_spectra(aligned), magnitude_spectra(expected)),
            _score("bands", band_spectra(heard), band_spectra(expected)),
        ]
    )


def _rounding(model: Model) -> Node:
    return next(node for node in model.graph.nodes if node.op in ("Ceil", "Round"))


def _score(what: str, got: Array, expected: Array) -> Score:
    if got.shape != expected.shape:
        return Score(math.inf, tensor=what, problem="another length")
    if not np.isfinite(got).all():
        return Score(math.inf, tensor=what, problem="NaN or infinity")
    return Score(float(np.linalg.norm(got - expected) / np.linalg.norm(expected)), tensor=what)
