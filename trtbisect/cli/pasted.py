"""Make command lines pasted from trtexec or Polygraphy readable for Typer."""

import re
from collections.abc import Sequence

from trtbisect.core.errors import InputError

# Polygraphy separates the values of these with spaces.
_TAKE_SEVERAL = {
    *("--input-shapes", "--trt-min-shapes", "--trt-opt-shapes", "--trt-max-shapes"),
    *("--shapes", "--minShapes", "--optShapes", "--maxShapes", "--val-range"),
    *("--mean", "--std"),
}
_FURTHER_VALUE = re.compile(r".*\],?|.+:[\dxX]+|-?[\d.]+,?")
_TAKE_SEVERAL_FILES = {"--inputs", "--load-inputs"}
_SAMPLE_FILE = re.compile(r"(?i)\.(npz|npy|json|jpe?g|png|tiff?|bmp|webp|wav)$")

# What these ask for is what trtbisect does anyway.
_ALREADY_SO = {"--explicitBatch", "--noTF32", "--trt", "--onnxrt"}

_INT8 = "only fp16 and bf16 are checked. Remove it"
_PINS = "trtbisect chooses the pins itself. Remove it, or check your own with `compare --plan`"
_REFUSED = {
    **dict.fromkeys(("--int8", "--fp8", "--int4", "--best", "--calib"), _INT8),
    **dict.fromkeys(("--layerPrecisions", "--layerOutputTypes", "--precisionConstraints"), _PINS),
    **dict.fromkeys(("--layer-precisions", "--precision-constraints", "--strictTypes"), _PINS),
    **dict.fromkeys(("--atol", "--rtol"), "errors are relative L2 norms here. Use --tolerance"),
    **dict.fromkeys(("--batch", "--maxBatch"), "give the batch size in --shapes instead"),
    "--loadInputs": "raw files carry no shape or type. Save the arrays as .npz, and use --inputs",
}


def normalized(arguments: Sequence[str]) -> list[str]:
    result: list[str] = []
    open_flag = ""
    for argument in arguments:
        flag, equals, _ = argument.partition("=")
        if flag in _REFUSED:
            raise InputError(f"{flag} is not supported: {_REFUSED[flag]}.")
        if argument in ("--stronglyTyped", "--strongly-typed"):
            argument, flag = "--typing=strong", "--typing"
        if flag == "-o" and equals:
            argument, flag = "--output" + argument[2:], "--output"
        if argument.startswith("--"):
            open_flag = flag
            result += [] if flag in _ALREADY_SO and not equals else [argument]
        elif result and result[-1] == open_flag:
            result.append(argument)
        elif open_flag in _TAKE_SEVERAL and _FURTHER_VALUE.fullmatch(argument):
            result[-1] += f" {argument}"
        elif open_flag in _TAKE_SEVERAL_FILES and _SAMPLE_FILE.search(argument):
            result += [open_flag, argument]
        else:
            open_flag = ""
            result.append(argument)
    return result


def workspace_mib(workspace: str | None, pools: str | None, pool_limit: str | None) -> float | None:
    """A bare number is MiB for trtexec's two flags, and bytes for Polygraphy's."""
    given = [
        (flag, text, unit)
        for flag, text, unit in (
            ("--workspace", workspace and f"workspace:{workspace}", "M"),
            ("--memPoolSize", pools, "M"),
            ("--pool-limit", pool_limit, "B"),
        )
        if text
    ]
    sizes = set()
    for flag, text, unit in given:
        match = re.fullmatch(
            r"(?i)workspace:\s*(\d+\.?\d*(?:e\d\d?)?)\s*(?:([KMG])i?B?|(B))?", text
        )
        if match is None:
            raise InputError(
                f"Cannot read {flag} {text!r}. Only the workspace can be set, "
                "as in --workspace=4096 or --memPoolSize=workspace:4G."
            )
        power = "BKMG".index((match[2] or match[3] or unit).upper())
        sizes.add(float(match[1]) * 1024.0 ** (power - 2))
    if len(sizes) > 1:
        raise InputError(f"{given[0][0]} and {given[1][0]} disagree. Give one of them.")
    return sizes.pop() if sizes else None
