"""Run the zoo through torch's own fp16 kernels, and count the results that the emulator foresaw.

The layers are those that TensorRT-RTX's parser makes, so this needs the `test` extra, and for a GPU
a CUDA build of torch. It also records the machine's facts as a fixture for `doctor`.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

import trtbisect
from models.zoo import ZOO
from tests.oracle import comparison
from tests.oracle.layers import NotExecuted

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures" / "doctor"
UNAVAILABLE = 3


def failures(name: str, repair: bool, device: str) -> tuple[bool, bool]:
    """Whether the emulator, and whether the kernels, miss the default tolerance on some sample."""
    trial = comparison.zoo_trial(name, repair)
    with tempfile.TemporaryDirectory() as folder:
        original, mixed = comparison.deliver(trial, folder, trtbisect.Precision.FP16)
        references = comparison.emulated(original, trial.samples)
        emulated = comparison.emulated(mixed, trial.samples)
        executed = comparison.executed(mixed, trial.samples, device=device, native=True)
    return tuple(
        max(map(comparison.relative_error, results, references)) > trtbisect.Options.tolerance
        for results in (emulated, executed)
    )


def record_machine(folder: Path) -> Path:
    result = trtbisect.doctor()
    gpu = result.facts.gpus[0].name if result.facts.gpus else "no GPU"
    path = folder / f"recorded_{'_'.join(re.findall('[a-z0-9]+', gpu.lower()))}.json"
    path.write_text(json.dumps(result.to_dict()["facts"], indent=2) + "\n")
    return path


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m scripts.verify_kernels", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help="default: the whole zoo")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--fixtures", type=Path, default=FIXTURES, metavar="FOLDER")
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.names if name not in ZOO]:
        parser.error(f"the zoo has no model {unknown[0]!r}")
    on_gpu = args.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        print("torch sees no GPU. Install a CUDA build, or pass --device cpu.", file=sys.stderr)
        return UNAVAILABLE
    torch.backends.cudnn.allow_tf32 = False  # As in an engine with pins.

    words = {True: "fails", False: "passes", None: ""}
    rows = []
    print("| Model | Emulator | Kernels | Kernels, once repaired |\n|---|---|---|---|")
    for name in args.names or ZOO:
        verdict = ZOO[name]().verdict
        if verdict == "not_precision":
            continue
        try:
            plain = failures(name, False, args.device)
        except NotExecuted as lack:
            print(f"| {name} | | not run: {lack} | |")
            continue
        rows.append((*plain, failures(name, True, args.device)[1] if verdict == "fixed" else None))
        print(f"| {name} | {' | '.join(words[cell] for cell in rows[-1])} |", flush=True)

    faults = [foreseen for foreseen, failed, _ in rows if failed]
    sound = [foreseen for foreseen, failed, _ in rows if not failed]
    repairs = [not failed for *_, failed in rows if failed is not None]
    where = torch.cuda.get_device_name(args.device) if on_gpu else "the CPU"
    print(
        f"\ntorch {torch.__version__} on {where}: the emulator foresaw {sum(faults)} of "
        f"{len(faults)} failures, and failed {sum(sound)} of {len(sound)} models that passed. "
        f"{sum(repairs)} of {len(repairs)} repairs hold."
    )
    print(f"Recorded {record_machine(args.fixtures)}.")
    return int(not all(repairs))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
