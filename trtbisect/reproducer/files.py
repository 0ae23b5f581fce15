"""The files of one reproducer."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from trtbisect.core.arrays import shape_text
from trtbisect.core.files import atomic_file, write_text
from trtbisect.core.precision import Precision
from trtbisect.core.version import TOOL
from trtbisect.graph.write import write_model
from trtbisect.report.text import printable
from trtbisect.reproducer.cut import Piece
from trtbisect.samples.files import polygraphy_json
from trtbisect.system.store import save_npz

MODEL, INPUTS, POLYGRAPHY_INPUTS, TEXT = "repro.onnx", "inputs.npz", "inputs.json", "issue.md"
RAW_INPUTS = "input_*.bin"


def write_piece(piece: Piece, folder: Path) -> None:
    piece.model.header.producer_name = TOOL
    write_model(piece.model, folder / MODEL)
    save_npz(folder / INPUTS, piece.feeds)
    write_text(folder / POLYGRAPHY_INPUTS, polygraphy_json(piece.feeds))
    for raw, array in zip(_raw_names(piece), piece.feeds.values(), strict=True):
        with atomic_file(folder / raw) as file:
            file.write(array.tobytes())


def _raw_names(piece: Piece) -> list[str]:
    return [RAW_INPUTS.replace("*", str(number)) for number in range(len(piece.feeds))]


def issue_text(
    piece: Piece,
    precision: Precision,
    title: str,
    comparison: Mapping[str, str],
    versions: Mapping[str, str],
    survivors: Sequence[str] | None,
) -> str:
    """`survivors` is None unless the piece is anonymous. Names appear in code blocks only."""
    raw = ",".join(f"{n}:{file}" for n, file in zip(piece.feeds, _raw_names(piece), strict=True))
    commands = [
        [TOOL, "compare", MODEL, f"--{precision}", "--inputs", INPUTS],
        [
            "polygraphy",
            "run",
            MODEL,
            "--onnxrt",
            "--trt",
            f"--{precision}",
            "--load-inputs",
            POLYGRAPHY_INPUTS,
        ],
        ["trtexec", f"--onnx={MODEL}", f"--{precision}", f"--loadInputs={raw}", "--dumpOutput"],
    ]
    graph = [
        *(f"input {name}: {a.dtype} {shape_text(a.shape)}" for name, a in piece.feeds.items()),
        *(f"{node.op} {node.name}" for node in piece.model.graph.walk()),
    ]
    if survivors is None:
        data = "These files hold **real weights and activations** of the original model."
    else:
        data = "All names, weights and inputs are synthetic. Only these values are the original's:"
        data += f"\n\n{_block(survivors or ['none'])}"
    sections = [
        f"<!-- Made by {TOOL} -->\n# {title}",
        _block([f"{label}: {text}" for label, text in comparison.items()]),
        f"## The model\n\n{_block(graph)}",
        f"## To reproduce\n\n{_block(list(map(shlex.join, commands)))}",
        f"TensorRT 11 has no `--{precision}`; there, use the first command.",
        f"## Versions\n\n{_block([f'{name} {version}' for name, version in versions.items()])}",
        f"## Data\n\n{data}",
    ]
    return "\n\n".join(sections) + "\n"


def _block(lines: Sequence[str]) -> str:
    return textwrap.indent("\n".join(map(printable, lines)), "    ")
