"""Any exponents that the rules allow leave every fp32 bit as it was, in onnxruntime."""

import json
import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.graphs import all_graphs, noise, parse, save
from trtbisect.core.errors import InputError
from trtbisect.core.rescaling import NO_RESCALING, Rescaling, ScaledNode
from trtbisect.core.sessions import literal_options
from trtbisect.graph.flow import Flow
from trtbisect.graph.infer import with_inferred_types
from trtbisect.graph.passes.normalize import normalized
from trtbisect.graph.passes.rescale import Changes, rescaled, rewrite, rules
from trtbisect.graph.read import read_model
from trtbisect.graph.write import write_model

SHAPE = (2, 4, 4, 4)
TENSOR = "float[2, 4, 4, 4]"
WEIGHTS = {
    **{name: noise(*SHAPE, seed=seed) for seed, name in enumerate(("w", "w2"))},
    "square": noise(4, 4, seed=2),
    "kernel": noise(4, 4, 3, 3, seed=3) / 6,
    "gain": noise(4, seed=4),
    "bias": noise(4, seed=5),
    "spread": 1 + noise(4, seed=6) ** 2,
    "gates": noise(1, 16, 4, seed=7),
    "grid": np.tanh(noise(2, 4, 4, 2, seed=8)),
    "boxes": np.float32([[0, 0, 3, 3], [0.5, 1, 2, 3]]),
    "scales": np.float32([1, 1, 2, 2]),
    **{name: np.float32(v) for name, v in {"half": 0.5, "two": 2, "three": 3, "one": 1}.items()},
    "minus_half": np.float32(-0.5),
    "odd": np.float32(0.3),
    "order": np.int64([3, 1, 0, 2]),
    "places": np.random.default_rng(0).permuted(np.indices(SHAPE)[3], axis=3),
    "rows": np.int64([[1], [0]]),
    "pair": np.int64([0, 1]),
    "lengths": np.int64([2, 1, 2, 1]),
    "shape": np.int64(SHAPE),
    "flat": np.int64([32, 4]),
    "steps": np.int64([8, 4, 4]),
    "signal": np.int64([2, 64, 1]),
    "pads": np.int64([0, 0, 0, 1, 0, 0, 0, -1]),
    "twice": np.int64([1, 1, 1, 2]),
    "last": np.int64([3]),
    "zero": np.int64([0]),
    "four": np.int64([4]),
    "trips": np.int64(3),
    "hop": np.int64(16),
    "yes": np.bool_(True),
    "keep": np.array([True] * 4),
}

# Each makes {y} from {a} and {b}, all of one shape. {p} is positive, and {t} and {u} are spare.
AS_WEIGHT = "{y} = Mul({t}, w)"
AS_WHOLE = "{u} = ReduceMean({t}) {y} = Add({u}, {b})"
RECIPES = [
    *(f"{{y}} = {op}({{a}}, {{b}})" for op in ("Add", "Sub", "Mul", "Max", "Min", "MatMul")),
    *(f"{{y}} = {op}({{a}}, w)" for op in ("Add", "Mul", "PRelu")),
    *(f"{{y}} = {op}({{a}}, {{b}}, w)" for op in ("Sum", "Mean")),
    *(f"{{y}} = {op}({{a}})" for op in ("Relu", "LeakyRelu", "Abs", "Neg", "Identity", "Dropout")),
    *(f"{{y}} = {op}({{a}})" for op in ("Tanh", "Softmax", "Sign", "Hardmax", "Trilu")),
    *(f"{{y}} = Pow({{p}}, {power})" for power in ("two", "three", "half", "minus_half", "odd")),
    *("{y} = Sqrt({p})", "{y} = Reciprocal({p})", "{y} = Div({a}, {p})", "{y} = Div(one, {p})"),
    *("{y} = Mul({a}, {a})", "{y} = Mod<fmod = 1>({a}, {p})", "{y} = LpNormalization({a})"),
    *(
        "{y} = Clip({a}, minus_half, half)",
        '{y} = Clip({a}, "", half)',
        "{y} = Pad({a}, pads, two)",
    ),
    *("{y} = Gather<axis = 1>({a}, order)", "{y} = GatherElements<axis = 3>({a}, places)"),
    *("{y} = GatherND({a}, rows)", "{y} = ScatterND({a}, rows, {b})", "{y} = CumSum({a}, trips)"),
    "{y} = ScatterElements<axis = 3>({a}, places, {b})",
    '{y} = ScatterElements<axis = 3, reduction = "add">({a}, places, {b})',
    '{y} = ScatterElements<axis = 3, reduction = "mul">({a}, places, {b})',
    *("{y} = Transpose<perm = [0, 3, 1, 2]>({a})", "{y} = Compress<axis = 1>({a}, keep)"),
    *("{y} = ReverseSequence({a}, lengths)", "{y}, {t} = TopK({a}, four)"),
    "{t} = Flatten({a}) {y} = Reshape({t}, shape)",
    "{t} = Shape({a}) {y} = Reshape({b}, {t})",
    "{t} = Unsqueeze({a}, zero) {y} = Squeeze({t}, zero)",
    "{t} = Tile({a}, twice) {y} = Slice({t}, zero, four, last)",
    "{t}, {u} = Split<axis = 1, num_outputs = 2>({a}) {y} = Concat<axis = 1>({u}, {t})",
    "{t} = SpaceToDepth<blocksize = 2>({a}) {y} = DepthToSpace<blocksize = 2>({t})",
    "{t} = ConstantOfShape<value = float[1] {{0.7}}>(shape) {y} = Add({a}, {t})",
    "{t} = Constant<value = float {{0.7}}>() {y} = Mul({a}, {t})",
    *(
        f"{{t}} = Reduce{op}({{a}}, last) {{y}} = Expand({{t}}, shape)"
        for op in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare")
    ),
    *(f"{{t}} = Global{op}Pool({{a}}) {AS_WEIGHT}" for op in ("Max", "Average")),
    *(
        f"{{y}} = {op}Pool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>({{a}})"
        for op in ("Max", "Average")
    ),
    *(f'{{t}} = Resize<mode = "{m}">({{a}}, "", scales) {AS_WHOLE}' for m in ("linear", "cubic")),
    *("{y} = GridSample({a}, grid)", '{y} = Einsum<equation = "abij,abjk->abik">({a}, {b})'),
    "{t} = Reshape({a}, signal) {u} = DFT({t}) {y} = ReduceMax({u})",
    '{t} = Reshape({a}, signal) {u} = STFT({t}, hop, "", hop) {y} = ReduceMax({u})',
    *(
        f"{{t}} = {op}({{a}}, {{b}}) {{y}} = Where({{t}}, {{a}}, w)"
        for op in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
    ),
    *(f"{{t}} = {op}({{a}}) {{y}} = Where({{t}}, one, {{b}})" for op in ("IsNaN", "IsInf")),
    *(
        f"{{u}} = {op}({{a}}) {{t}} = Cast<to = 1>({{u}}) {AS_WEIGHT}"
        for op in ("ArgMax", "ArgMin")
    ),
    *(
        f"{{y}} = {op}<pads = [1, 1, 1, 1]>({{a}}, kernel{bias})"
        for op in ("Conv", "ConvTranspose")
        for bias in ("", ", bias")
    ),
    "{t} = Reshape({a}, flat) {u} = Gemm<alpha = 0.3>({t}, square, bias) {y} = Reshape({u}, shape)",
    "{t} = Reshape({a}, steps) {u} = LSTM<hidden_size = 4>({t}, gates, gates)"
    " {y} = Reshape({u}, shape)",
    *("{y} = LayerNormalization({a}, gain)", "{y} = InstanceNormalization({a}, gain, bias)"),
    "{t}, {u}, {y}_inverse = LayerNormalization<epsilon = 0.1>({a}, gain, bias)"
    " {y} = Sum({t}, {u}, {y}_inverse)",
    "{y} = RMSNormalization<epsilon = 0.1>({a}, gain)",
    "{y} = GroupNormalization<num_groups = 2, epsilon = 0.1>({a}, gain, bias)",
    "{y} = BatchNormalization<epsilon = 0.1>({a}, spread, bias, bias, spread)",
    """{t} = ReduceSum<keepdims = 0>({a}) {u} = Less({t}, one)
    {y} = If({u}) <
        else_branch = {y}_else () => (TENSOR {y}_no) {{ {y}_no = Mul({a}, w) }},
        then_branch = {y}_then () => (TENSOR {y}_yes) {{ {y}_yes = Add({a}, {b}) }}>""",
    """{t}, {u} = Loop(trips, yes, {a}) <body = {y}_body (
        int64 {y}_i, bool {y}_go, TENSOR {y}_in) => (bool {y}_on, TENSOR {y}_out, TENSOR {y}_row) {{
        {y}_on = Identity({y}_go) {y}_row = Mul({y}_in, w2) {y}_out = Add({y}_row, {b}) }}>
    {y}_all = ReduceMax<keepdims = 0>({u}, zero) {y} = Add({t}, {y}_all)""",
    """{t} = ReduceMean<keepdims = 0>({b}, zero)
    {u}, {y} = Scan({t}, {a}) <num_scan_inputs = 1, body = {y}_body (
        float[4, 4, 4] {y}_in, float[4, 4, 4] {y}_x
    ) => (float[4, 4, 4] {y}_out, float[4, 4, 4] {y}_row) {{
        {y}_out = Add({y}_in, {y}_x) {y}_row = MatMul({y}_out, square) }}>""",
]


def generated(recipes, random, opset=23):
    """Each recipe reads earlier results, so values and weights have several readers."""
    values, lines = ["x", "x2"], []
    for index, recipe in enumerate(recipes):
        a, b = values[-1], random.choice(values)
        names = {name: f"{name}{index}" for name in "yptu"} | {"a": a, "b": b}
        lines.append("{p}_abs = Abs({a}) {p} = Add({p}_abs, half)".format(**names))
        lines.append(recipe.replace("TENSOR", TENSOR).format(**names))
        # Of one shape and of modest size, however many powers came before.
        lines.append(
            f"wide{index} = Expand(y{index}, shape) v{index} = Clip(wide{index}, low, three)"
        )
        values.append(f"v{index}" if "Pow" in recipe or "{u})" in recipe[-5:] else f"y{index}")
    outputs = dict.fromkeys([values[-1], random.choice(values[2:])])
    text = "g ({}) => ({}) {{ {} }}".format(
        f"{TENSOR} x, {TENSOR} x2", ", ".join(f"{TENSOR} {v}" for v in outputs), "\n".join(lines)
    )
    save(text, opset=opset, low=np.float32(-3), **WEIGHTS)
    return loaded()


def loaded(path="model.onnx"):
    return normalized(with_inferred_types(read_model(Path(path))[0]))


def any_rescaling(model, random):
    entries = []
    for node in model.graph.walk():
        rule = rules.rule_of(node, model)
        knobs = {knob: int(random.choice([-5, -2, -1, 1, 3])) for knob in rule.knobs}
        if knobs and random.random() < 0.9:
            inputs, outputs = (
                tuple(rules.exponent_of(form, knobs) for form in side)
                for side in (rule.inputs, rule.outputs)
            )
            entries.append(ScaledNode(node.name, node.op, inputs, outputs))
    return Rescaling(tuple(entries))


def results(path, inputs=("x", "x2")):
    session = onnxruntime.InferenceSession(path, literal_options(), ["CPUExecutionProvider"])
    return session.run(None, {name: noise(*SHAPE, seed=20 + i) for i, name in enumerate(inputs)})


def assert_same_bits(model, rescaling, inputs=("x", "x2")):
    write_model(rescaled(model, rescaling), Path("rescaled.onnx"))
    onnx.checker.check_model("rescaled.onnx", full_check=True)
    pairs = zip(results("rescaled.onnx", inputs), results("model.onnx", inputs), strict=True)
    for got, expected in pairs:
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(got.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("index", range(len(RECIPES)))
def test_each_rule_keeps_the_bits(index):
    random = np.random.default_rng(index)
    model = generated([RECIPES[index]], random)
    for _ in range(2):
        assert_same_bits(model, any_rescaling(model, random))


@pytest.mark.parametrize("seed", range(40))
def test_generated_graphs_keep_their_bits(seed):
    random = np.random.default_rng(seed)
    model = generated(random.choice(RECIPES, 8).tolist(), random)
    rescaling = any_rescaling(model, random)
    assert Changes(Flow(model), rescaling).multipliers
    assert_same_bits(model, Rescaling.from_json(json.loads(json.dumps(rescaling.to_json()))))


OLD_RECIPES = [
    "y = RoiAlign<output_height = 4, output_width = 4>(x, boxes, pair)",
    "y = Clip<min = -0.5, max = 0.7>(x)",
    "y = Clip<min = 0.1, max = 3.4e38>(x)",
    "y = Pad<pads = [0, 0, 0, 1, 0, 0, 0, -1], value = 0.3>(x)",
    "big = Upsample(x, scales) y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(big)",
    """s = Reshape(x, steps) t = GRU<hidden_size = 4>(s, thrice, thrice)
    u = Reshape(t, steps) v = RNN<hidden_size = 4>(u, once, once) y = Reshape(v, shape)""",
]


@pytest.mark.parametrize("recipe", OLD_RECIPES)
def test_rules_of_old_opsets_keep_the_bits(recipe):
    opset = 9 if "Upsample" in recipe else 10
    gates = {"thrice": noise(1, 12, 4), "once": noise(1, 4, 4)}
    save(f"g ({TENSOR} x) => ({TENSOR} y) {{ {recipe} }}", opset=opset, **gates, **WEIGHTS)
    for seed in range(3):
        assert_same_bits(loaded(), any_rescaling(loaded(), np.random.default_rng(seed)), ["x"])


def test_every_rule_has_a_recipe():
    used = set(re.findall(r"= (\w+)", " ".join(RECIPES + OLD_RECIPES)))
    assert rules._FAMILIES.keys() - used == {"Log"}


def test_a_shifted_log_agrees_to_rounding_and_says_so():
    save(f"g ({TENSOR} x) => ({TENSOR} y) {{ p = Abs(x) [log] y = Log(p) }}")
    model, rescaling = loaded(), Rescaling((ScaledNode("log", "Log", (9,), (0,)),))
    changes = Changes(Flow(model), rescaling)
    assert not changes.exact
    assert changes.shifted_logs == {"log": "log_shift"}
    write_model(rescaled(model, rescaling), Path("rescaled.onnx"))
    (got,), (expected,) = results("rescaled.onnx", ["x"]), results("model.onnx", ["x"])
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-6)


TWO_LAYERS = f"""g ({TENSOR} x) => ({TENSOR} y) {{
    [first] a = MatMul(x, square)
    [square] b = Pow(a, two)
    [second] c = MatMul(b, square)
    [shift] d = Add(c, bias)
    [third] y = Mul(d, w) }}"""
SCALED_LAYERS = Rescaling(
    (
        ScaledNode("first", "MatMul", (0, -2), (-2,)),
        ScaledNode("square", "Pow", (-2, 0), (-4,)),
        ScaledNode("second", "MatMul", (-4, 0), (-4,)),
        ScaledNode("shift", "Add", (-4, -4), (-4,)),
    )
)


def test_the_interface_and_unchanged_weights_stay():
    original = parse(TWO_LAYERS, **WEIGHTS)
    original.doc_string, original.producer_name = "About", "exporter"
    onnx.helper.set_model_props(original, {"labels": "cat,dog"})
    onnx.save(original, "model.onnx")
    model = loaded()
    assert rescaled(model, NO_RESCALING) is model
    result = rescaled(model, SCALED_LAYERS)
    assert result.constants["w"] is model.constants["w"]
    assert result.constants["square"] is model.constants["square"]
    np.testing.assert_array_equal(model.constants["bias"], WEIGHTS["bias"])
    assert_same_bits(model, SCALED_LAYERS, ["x"])
    written = onnx.load("rescaled.onnx")
    for field in ("doc_string", "producer_name", "metadata_props", "opset_import"):
        assert getattr(written, field) == getattr(original, field)
    assert (written.graph.input, written.graph.output) == (
        original.graph.input,
        original.graph.output,
    )
    names = [node.name for graph in all_graphs(written.graph) for node in graph.node]
    assert names == ["first", "square", "second", "shift", "d_rescale", "third"]


def test_the_changes_are_described():
    save(TWO_LAYERS, **WEIGHTS)
    changes = Changes(Flow(loaded()), SCALED_LAYERS)
    assert changes.exact
    assert changes.exponents == {
        "square_scaled": -2,
        "a": -2,
        "b": -4,
        "c": -4,
        "d": -4,
        "bias": -4,
    }
    assert changes.exponents["b"] == -4
    assert [(m.node, m.value, m.exponent) for m in changes.multipliers] == [("d_rescale", "d", 4)]
    assert changes.multipliers_of("square") == changes.multipliers
    nearest_first = [(c.name, c.exponent, c.node) for c in changes.constants_of("square")]
    assert nearest_first == [("square", -2, "first"), ("bias", -4, "shift")]
    assert changes.constants_of("third") == []


def test_it_applies_to_an_export_with_other_weights_and_value_names():
    text = TWO_LAYERS.replace("bias", "onnx_Add_7").replace("a =", "v12 =").replace("(a,", "(v12,")
    save(text, **WEIGHTS | {"square": noise(4, 4, seed=50), "onnx_Add_7": noise(4, seed=51)})
    assert_same_bits(loaded(), SCALED_LAYERS, ["x"])


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("[shift]", "[other]", "no such node"),
        ("Add(c", "Mul(c", "that node is a Mul"),
        ("Pow(a, two)", "Pow(a, three)", "would change the result"),
        ("Pow(a, two)", "Pow(a, x)", "would change the result"),
    ],
)
def test_exponents_that_do_not_fit_are_refused(old, new, reason):
    save(TWO_LAYERS.replace(old, new), **WEIGHTS)
    with pytest.raises(InputError, match=reason):
        rescaled(loaded(), SCALED_LAYERS)


def test_a_constant_is_never_scaled_to_infinity():
    save(TWO_LAYERS, **WEIGHTS | {"bias": np.float32([0, 0, 0, -3e38])})
    with pytest.raises(InputError, match="'bias' past the limit of fp32"):
        rescaled(loaded(), Rescaling((ScaledNode("shift", "Add", (1, 1), (1,)),)))


ENTRY = {"node": "n", "op": "Add", "inputs": [1, 1], "outputs": [1]}


@pytest.mark.parametrize(
    "entries",
    [
        *(ENTRY, [3], [ENTRY, ENTRY], [ENTRY | {"node": 3}], [ENTRY | {"inputs": None}]),
        *([ENTRY | {"outputs": [value]}] for value in (0.5, True, 10**9, "1")),
    ],
)
def test_damaged_json_is_refused(entries):
    with pytest.raises(ValueError, match="resca"):
        Rescaling.from_json(entries)


def test_heavy_weights_are_scaled_outside_memory(monkeypatch):
    monkeypatch.setattr(rewrite, "_MAPPED_FROM_BYTES", 1 << 20)
    save(TWO_LAYERS, **WEIGHTS)
    heavy = noise(2048, 1024)
    model = loaded()
    model = replace(model, constants={**model.constants, "square": heavy})
    tracemalloc.start()
    result = rescaled(model, SCALED_LAYERS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < heavy.nbytes / 4
    np.testing.assert_array_equal(result.constants["square_scaled"], heavy / 4)
    np.testing.assert_array_equal(result.constants["bias"], WEIGHTS["bias"] / 16)
