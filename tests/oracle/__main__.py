"""Compare the emulator with the oracle over the zoo and onnx's operator cases, and count."""

import argparse
import sys
import tempfile
from collections import Counter

import onnx
import tensorrt_rtx

from models.zoo import ZOO
from tests.oracle import comparison
from trtbisect import Precision


def trials(pattern):
    for name in filter(lambda name: pattern in name, ZOO):
        yield "zoo, plain", name, comparison.zoo_trial(name, repair=False)
        if ZOO[name]().verdict == "fixed":
            yield "zoo, repaired", name, comparison.zoo_trial(name, repair=True)
    for name, trial in comparison.operator_trials():
        if pattern in name:
            yield "operator cases", name, trial


def main():
    parser = argparse.ArgumentParser("python -m tests.oracle", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only names that contain this")
    parser.add_argument("--precision", type=Precision, default=Precision.FP16)
    arguments = parser.parse_args()
    counts = Counter()
    for group, name, trial in trials(arguments.pattern):
        with tempfile.TemporaryDirectory() as folder:
            outcome = comparison.compare(trial, folder, arguments.precision)
        counts[outcome.kind, group] += 1
        if outcome.detail:
            print(f"{name} ({group}): {outcome.kind}: {outcome.detail}", flush=True)
    groups = list(dict.fromkeys(group for _, group in counts))
    print(f"\nTensorRT-RTX {tensorrt_rtx.__version__}, onnx {onnx.__version__}\n")
    print(f"| Outcome | {' | '.join(groups)} |\n|---|{'---|' * len(groups)}")
    for kind in dict.fromkeys([*comparison.OUTCOMES, *(kind for kind, _ in counts)]):
        print(f"| {kind} | {' | '.join(str(counts[kind, group]) for group in groups)} |")
    return int(any(kind in (comparison.DISAGREE, comparison.UNBUILT) for kind, _ in counts))


sys.exit(main())
