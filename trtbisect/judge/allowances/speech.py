"""A waveform's phase, which nobody can hear.

A vocoder sums its pitch into the phase of a sine, so the least error in pitch changes every later
sample. Sound that is made from noise has no set phase either.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtbisect.core.arrays import Array, Arrays, relative_error
from trtbisect.core.score import Score
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Node
from trtbisect.judge.rules import VALUE_LIMIT
from trtbisect.judge.tensors import JudgedTensor

# Five cents, the least change of pitch that a listener notices.
_SAME_PITCH = 0.003
_WINDOW = 1024
# The ear's critical bands, spaced on the mel scale for a usual sample rate.
_BANDS = 24
_TOP_HERTZ, _MEL_KNEE_HERTZ = 12_000, 700
# Two frames more or less change a short utterance's length by up to a tenth, and its total
# spectrum by up to three tolerances.
_MOST_RETIMED, _RETIMED_LIMIT = 0.1, 3


class Phase:
    name = "phase"

    def __init__(self, flow: Flow, measured: set[str]) -> None:
        self.nodes: Mapping[str, Node] = {
            name: node
            for name, node in flow.nodes.items()
            if node.op == "CumSum" and node.inputs[0] in measured and _is_oscillator(node, flow)
        }
        self.drifting = flow.downstream(node.outputs[0] for node in self.nodes.values())

    def learn(self, tensor: JudgedTensor, rows: Array) -> None:
        if tensor.delivered and tensor.name in self.drifting and not _is_signal(rows):
            self.nodes, self.drifting = {}, set()  # What it makes is no sound, so phase counts.

    def choice(self, node: Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> Arrays:
        return {"phase": outputs[0], "pitch": inputs[0]} if (inputs[0] % 1).any() else {}

    def follow(
        self, chosen: Arrays, node: Node, inputs: Sequence[Any], outputs: list[Any]
    ) -> tuple[list[Any], float]:
        """The reference's phase, if the pitch is right. Its rounding to 16 bits still counts."""
        got, wanted = inputs[0], chosen["pitch"]
        if got.shape != wanted.shape or np.array_equal(got, wanted):
            return outputs, 0.0
        error = got - wanted
        if np.abs(wanted).max() <= 1:
            # In turns per step, a pitch just below zero wraps round to a whole turn.
            error, wanted = error - np.rint(error), wanted - np.rint(wanted)
        in_tune = np.linalg.norm(error) <= _SAME_PITCH * np.linalg.norm(wanted)
        return [chosen["phase"]] if in_tune else outputs, 0.0

    def heard(
        self, tensor: JudgedTensor, got: Array, wanted: Array, followed: bool
    ) -> Score | None:
        """By ear, for rows of sound. A run that `followed` the reference had its noise too."""
        if not (tensor.delivered and len(got) == len(wanted) and _is_signal(wanted)):
            return None
        # Sound changes little from one sample to the next, unlike a list of scores.
        if followed and tensor.noisy and np.std(np.diff(wanted.reshape(-1))) < np.std(wanted):
            spectra = magnitude_spectra
        elif not followed and tensor.name in self.drifting and not tensor.noisy:
            spectra = band_spectra
        else:
            return None
        pairs = [(spectra(ours), spectra(theirs)) for ours, theirs in zip(got, wanted, strict=True)]
        if got.shape == wanted.shape:
            return Score.worst(_spectral_score(*pair) for pair in pairs)
        may_be_retimed = tensor.selected and not followed
        if not may_be_retimed or abs(got.size - wanted.size) > _MOST_RETIMED * wanted.size:
            return None
        # A duration was rounded the other way and moves all that follows, so only totals compare.
        totals = ([np.linalg.norm(side, axis=0) for side in pair] for pair in pairs)
        return Score(max(relative_error(*pair) for pair in totals) / _RETIMED_LIMIT)


def _spectral_score(got: Array, wanted: Array) -> Score:
    """Also frame by frame against the loudest, so that a click or a gap is not averaged away."""
    worst, loudest = (np.linalg.norm(side, axis=1).max() for side in (got - wanted, wanted))
    return Score(relative_error(got, wanted), float(worst / loudest) / VALUE_LIMIT)


def _is_oscillator(node: Node, flow: Flow) -> bool:
    def made_by(values: set[str], *kinds: str) -> list[str]:
        return [v for v in values if v in flow.producer and flow.producer[v].op in kinds]

    phases = flow.downstream(
        node.outputs, lambda n: n.op not in ops.MATRIX and flow.model.is_float(n.outputs[0])
    )
    return bool(made_by(flow.downstream(made_by(phases, "Sin", "Cos")), "ConvTranspose"))


def _is_signal(rows: Array) -> bool:
    """Each row is one long run of samples."""
    return rows[0].size >= 4 * _WINDOW and rows[0].size == max(rows.shape[1:])


def magnitude_spectra(waveform: Array) -> Array:
    """Frames by frequencies. These hide a shift of the whole wave."""
    padded = np.pad(waveform.reshape(-1), _WINDOW)
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[:: _WINDOW // 4]
    return np.abs(np.fft.rfft(frames * np.hanning(_WINDOW)))


def band_spectra(waveform: Array) -> Array:
    """Frames by critical bands. These also hide how the harmonics' phases interfere."""
    spectra = magnitude_spectra(waveform)
    mels = np.log1p(np.linspace(0, _TOP_HERTZ, spectra.shape[1]) / _MEL_KNEE_HERTZ)
    place = mels / mels[-1] * (_BANDS + 1)
    triangles = np.maximum(1 - np.abs(place[:, None] - np.arange(1, _BANDS + 1)), 0)
    return np.sqrt(spectra**2 @ triangles)
