"""Families of operators that the analysis treats alike."""

import functools

import onnx

RECURRENT = frozenset({"LSTM", "GRU", "RNN"})
MATRIX = RECURRENT | {
    "MatMul",
    "Gemm",
    "Conv",
    "ConvTranspose",
    "DeformConv",
    "Einsum",
    "Attention",
}
SHAPE_READERS = frozenset({"Shape", "Size"})

# These move the elements of their first input, and take no other float input.
LAYOUT = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
    | {"Gather", "Slice", "Split"}
)
# Every element of the output is an element of some input.
COPYING = LAYOUT | {
    *("Concat", "Where", "Expand", "Tile", "Pad", "Trilu", "Stack", "Dropout", "Compress"),
    *("GatherElements", "GatherND", "ScatterND", "ScatterElements", "DepthToSpace", "SpaceToDepth"),
    *("Max", "Min", "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "TopK"),
}

BY_SCORE = frozenset({"TopK", "ArgMax", "ArgMin"})
RANKINGS = BY_SCORE | {"NonMaxSuppression", "Hardmax", "Multinomial"}
FILTERS = frozenset({"NonZero", "Compress", "Unique"})
COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"})
ROUNDINGS = frozenset({"Floor", "Ceil", "Round"})
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial"}
)
QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})
CONTROL = frozenset({"If", "Loop", "Scan"})

# The inputs at which an operator takes sizes or coordinates rather than data.
SIZE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(0, None)),
    **dict.fromkeys(("Reshape", "Resize", "Upsample", "Expand", "Slice"), slice(1, None)),
    **dict.fromkeys(("Tile", "Split", "TopK", "Pad", "OneHot"), slice(1, 2)),
}


@functools.cache
def schema(op: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    """None for a plugin or any other operator that the ONNX standard does not define."""
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        return None
