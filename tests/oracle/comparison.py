"""Set the emulator against the oracle, on the file that trtbisect delivers."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import tensorrt_rtx

import trtbisect
from models.zoo import ZOO
from scripts import onnx_suite
from tests.oracle.layers import NotExecuted
from tests.oracle.network import Fails, Network, Refused
from trtbisect import InputError, Plan, Precision
from trtbisect.backends.emulate import Emulation
from trtbisect.backends.protocol import Job, RunFailure
from trtbisect.core.candidate import FP32
from trtbisect.graph.read import read_model
from trtbisect.graph.write import write_model
from trtbisect.platforms.tables import find_version
from trtbisect.platforms.tensorrt import Behaviour
from trtbisect.reference.prepared import PreparedModel, typed

STEPS = 8
"""How many 16-bit steps two results may differ by. An operator has up to this many layers."""
NOISE = 0.05
"""The default tolerance. A larger error is a fault, and both must then show the same one."""
SCALES = (1, 300, 1 / 300)
"""Of an operator case's first input. The squares of the last two leave fp16's normal range."""

_STEP = {Precision.FP16: 2**-10, Precision.BF16: 2**-7}
_FP32_TOLERANCE = _STEP[Precision.BF16]  # A model's own outputs may be 16-bit.
_RTX = Behaviour.of(find_version(tensorrt_rtx.__version__), "strong")

SAME = "agree bit for bit"
CLOSE = "agree within rounding"
CAUTIOUS = "the emulator shows a fault that this parser avoids"
PINNED = "differ in plain 16 bits, and agree once `run` has pinned the node"
DISAGREE = "DISAGREE"
UNBUILT = "REFUSED once converted"
OUTCOMES = (SAME, CLOSE, PINNED, CAUTIOUS, DISAGREE, UNBUILT)
"""From best to worst. The rest say why nothing was compared."""
UNPARSED = "the parser refuses the original"
UNLIKE = "the network differs from ONNX in fp32 too"
LACKING = "the oracle lacks a layer or type"
UNREAD = "trtbisect refuses the original"


@dataclass(frozen=True)
class Outcome:
    kind: str
    detail: str = ""


@dataclass(frozen=True)
class Trial:
    model: onnx.ModelProto
    samples: list
    repair: bool = False


def zoo_trial(name, repair):
    case, random = ZOO[name](), np.random.default_rng(0)
    return Trial(case.model, [case.sample(random, batch) for batch in case.batches], repair)


def operator_trials():
    """As in a real model, the first input is fed, and weights, axes and sizes are constants."""
    for name, model, inputs in onnx_suite.cases():
        graph = model.graph
        weights = {tensor.name for tensor in graph.initializer}
        if name.startswith("light_") or not all(
            value.type.HasField("tensor_type") for value in graph.input
        ):
            continue
        names = [value.name for value in graph.input if value.name not in weights]
        arrays = dict(zip(names, map(onnx_suite.as_array, inputs), strict=False))
        floats = [key for key, array in arrays.items() if array.dtype == np.float32]
        fed = {key: arrays[key] for key in (*names[:1], *floats[:1])}
        model = onnx.ModelProto.FromString(model.SerializeToString())
        model.ir_version = max(model.ir_version, 4)
        for value in list(model.graph.input):
            if value.name in arrays.keys() - fed.keys():
                constant = onnx.numpy_helper.from_array(arrays[value.name], value.name)
                model.graph.initializer.append(constant)
            if value.name not in fed:
                model.graph.input.remove(value)
        with np.errstate(over="ignore"):
            samples = [
                fed | {key: np.asarray(fed[key] * np.float32(scale)) for key in floats[:1]}
                for scale in (SCALES if floats else SCALES[:1])
            ]
        yield name, Trial(model, samples)


def deliver(trial, folder, precision):
    """The paths of the original and of the mixed model."""
    original, mixed = Path(folder, "model.onnx"), Path(folder, "mixed.onnx")
    onnx.save(trial.model, original)
    if not trial.repair:
        trtbisect.apply(original, Plan(precision), mixed)
        return original, mixed
    options = trtbisect.Options(backend="emulate", inputs=trial.samples, precision=precision)
    return original, trtbisect.run(original, options, out=Path(folder, "out")).files.get("model")


def emulated(path, samples):
    """The outputs for each sample, or None where the run fails."""
    model = typed(read_model(path)[0])
    emulation = Emulation(model, list(model.graph.outputs), 60, behaviour=_RTX)
    return [_attempt(lambda f: emulation.run(Job(lambda: f)), feeds) for feeds in samples]


def executed(path, samples, **settings):
    network = Network(path, **settings)
    return [_attempt(network.run, feeds) for feeds in samples]


def _attempt(run, feeds):
    try:
        return run(feeds)
    except (Fails, RunFailure):
        return None


def compare(trial, folder, precision=Precision.FP16):
    outcome = _compare(trial, folder, precision)
    if outcome.kind == DISAGREE and not trial.repair:
        # The table's doubts are not emulated. They are pinned, which the oracle must confirm.
        again = _compare(replace(trial, repair=True), folder, precision)
        if again.kind in (SAME, CLOSE):
            return Outcome(PINNED, outcome.detail)
    return outcome


def _compare(trial, folder, precision):
    try:
        original, mixed = deliver(trial, folder, precision)
    except InputError as error:
        return Outcome(UNREAD, str(error))
    if mixed is None:
        return Outcome(UNREAD, "it delivers nothing")
    try:
        Network(original)
    except Refused as refusal:
        return Outcome(UNPARSED, str(refusal))
    # In fp32 the two must agree, which also checks the oracle's own layers.
    wide = Path(folder, "fp32.onnx")
    write_model(PreparedModel.load(original, precision).converter.convert(FP32), wide)
    references = emulated(wide, trial.samples)
    if references[0] is None:
        return Outcome(UNREAD, "it fails in fp32")
    try:
        if gap := difference(*executed(wide, trial.samples[:1]), references[0], _FP32_TOLERANCE):
            return Outcome(UNLIKE, gap)
        theirs = executed(mixed, trial.samples)
    except NotExecuted as lack:
        return Outcome(LACKING, str(lack))
    except Refused as refusal:
        return Outcome(UNBUILT, str(refusal))
    runs = zip(emulated(mixed, trial.samples), theirs, references, strict=True)
    outcomes = [
        _outcome(f"sample {index}", *results, STEPS * _STEP[precision])
        for index, results in enumerate(runs)
    ]
    return max(outcomes, key=lambda outcome: OUTCOMES.index(outcome.kind))


def _outcome(label, ours, theirs, reference, tolerance):
    if not difference(ours, theirs, 0):
        return Outcome(SAME)
    if not (gap := difference(ours, theirs, tolerance)):
        return Outcome(CLOSE)
    # Deep graphs amplify rounding, so two runs may be as far apart as each is from fp32.
    errors = sorted(relative_error(results, reference) for results in (ours, theirs))
    if errors[1] <= min(2 * errors[0], NOISE):
        return Outcome(CLOSE)
    avoided = not difference(theirs, reference, tolerance)
    return Outcome(CAUTIOUS if avoided else DISAGREE, f"{label}, {gap}")


def relative_error(results, reference):
    """The worst output's root-mean-square error, relative to the reference's."""
    if results is None or reference is None:
        return np.inf
    errors = [0.0]
    for name, expected in reference.items():
        a, b = np.asarray(results[name], np.float64), np.asarray(expected, np.float64)
        with np.errstate(all="ignore"):
            gap = np.linalg.norm(a - b) if a.shape == b.shape else np.inf
            errors.append(np.nan_to_num(gap and gap / np.linalg.norm(b), nan=np.inf))
    return max(errors)


def difference(first, second, tolerance):
    """Words for the largest, if it is beyond `tolerance` of the value or of the output's spread."""
    if first is None or second is None:
        return "" if first is second else "only one of them runs"
    for name in second:
        a, b = np.asarray(first[name], np.float64), np.asarray(second[name], np.float64)
        if a.shape != b.shape:
            return f"{name}: shape {a.shape} against {b.shape}"
        finite = np.isfinite(a) & np.isfinite(b)
        typical = np.sqrt(np.mean(b[finite] ** 2)) if finite.any() else 0
        # Below 2**-14, fp16's steps stop shrinking.
        allowed = tolerance * np.maximum(np.abs(np.where(finite, b, 0)), max(typical, 2**-14))
        with np.errstate(invalid="ignore"):
            excess = np.where(finite, np.abs(a - b) - allowed, np.inf)
        excess = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, excess)
        if excess.size and excess.max() > 0:
            worst = excess.argmax()
            return f"{name}: {a.flat[worst]:.5g} against {b.flat[worst]:.5g}"
    return ""
