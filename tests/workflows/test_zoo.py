import numpy as np
import onnx
import pytest

import trtbisect
from models.zoo import ZOO
from tests.graphs import assert_well_made, error, in_onnxruntime, in_true_fp16
from trtbisect import Options


def draws(case, seed, rounds=1):
    random = np.random.default_rng(seed)
    return [case.sample(random, batch) for batch in case.batches * rounds]


def origins(result):
    return {finding.node: finding.cause for finding in result.findings if finding.node}


@pytest.mark.parametrize("name", ZOO)
def test_verdict_origins_and_repair(name, zoo):
    case = zoo(name)
    options = Options(backend="emulate", inputs=draws(case, seed=1))
    result = trtbisect.run("model.onnx", options)
    assert result.verdict == case.verdict
    assert origins(result) == case.origins
    assert bool(result.pinned or result.rescaled) == (case.verdict == "fixed")

    compared = trtbisect.compare("model.onnx", options, out="compared")
    assert origins(compared) == case.origins
    assert compared.ok == (case.verdict == "clean" or name.startswith("low_headroom"))
    if result.ok:
        assert_well_made(onnx.load(result.files["model"]), case.model)
        unseen = Options(backend="emulate", inputs=draws(case, seed=2, rounds=3))
        assert trtbisect.compare("model.onnx", unseen, plan=result.files["plan"]).ok


SIMPLE_FAULTS = [
    *("layer_norm_overflow", "attention_overflow", "softplus_overflow", "log_of_zero"),
    *("large_constant", "large_positions", "two_faults", "inside_if", "masked_row"),
]


@pytest.mark.parametrize("name", SIMPLE_FAULTS)
def test_repair_holds_in_another_implementation_of_fp16(name, zoo, emulated):
    case = zoo(name)
    emulated("--inputs", "inputs.npz")
    feeds = case.sample(np.random.default_rng(5), 2)
    results = in_true_fp16(onnx.load("model.trtbisect/mixed.onnx"), feeds)
    for got, expected in zip(results, in_onnxruntime(case.model, feeds), strict=True):
        assert error(got, expected) < 0.02


@pytest.mark.parametrize("name", ["vanishing_squares", "large_positions", "large_coordinates"])
def test_every_searched_pin_is_needed(name, zoo):
    zoo(name)
    options = Options(backend="emulate", inputs="inputs.npz")
    plan = trtbisect.Plan.load(trtbisect.run("model.onnx", options).files["plan"])
    assert plan.pins
    for pin in plan.pins:
        without = trtbisect.Plan(plan.precision, tuple(p for p in plan.pins if p is not pin))
        assert trtbisect.compare("model.onnx", options, plan=without).score.error > 0.01


@pytest.mark.parametrize(
    ("name", "stage"), [("nan_in_body", "body"), ("nan_in_post_processing", "post_processing")]
)
def test_nan_is_placed_in_the_body_or_after_it(name, stage, zoo, emulated):
    zoo(name)
    (finding,) = emulated("--inputs", "inputs.npz", code=1)["findings"]
    assert finding["details"]["stage"] == stage


def test_spread_error_blames_no_single_node(zoo, emulated):
    zoo("accumulated_rounding")
    report = emulated("--inputs", "inputs.npz")
    assert [finding["cause"] for finding in report["findings"]] == ["accumulated_rounding"]
    assert len(report["pinned"]) < len(report["layers"]) * 0.75


def test_victims_are_kept_apart_from_origins(zoo, emulated):
    case = zoo("layer_norm_overflow")
    report = emulated("--inputs", "inputs.npz", command="compare", code=1)
    status = {layer["node"]: layer["status"] for layer in report["layers"]}
    assert {status[name] for name in case.origins} == {"origin"}
    assert {status[name] for name in case.victims} == {"victim"}
    assert (
        "times fp16's limit; the Div after it then returns zeros"
        in report["findings"][0]["message"]
    )


def test_a_fault_at_one_batch_size_needs_the_profile(zoo, emulated):
    zoo("one_batch_size")
    feeds = dict(np.load("inputs.npz"))
    np.savez("one.npz", input=feeds["input"][:1])
    assert emulated("--inputs", "one.npz")["verdict"] == "clean"
    profile = ("--minShapes=input:1x3x16x16", "--maxShapes=input:8x3x16x16")
    assert emulated("--inputs", "one.npz", *profile)["verdict"] == "fixed"


def test_headroom_can_be_given_up(zoo, emulated):
    zoo("low_headroom")
    assert emulated("--inputs", "inputs.npz", "--headroom", "1")["verdict"] == "clean"


@pytest.mark.parametrize("name", ["layer_norm_overflow", "healthy_cnn", "inside_loop"])
def test_bf16_has_the_range(name, zoo, emulated):
    case = zoo(name)
    assert emulated("--inputs", "inputs.npz", "--bf16")["verdict"] == "clean"
    mixed = onnx.load("model.trtbisect/mixed.onnx")
    assert_well_made(mixed, case.model)
    assert onnx.TensorProto.BFLOAT16 in {tensor.data_type for tensor in mixed.graph.initializer}


def test_bf16_lacks_the_digits(zoo, emulated):
    case = zoo("large_coordinates")
    report = emulated("--inputs", "inputs.npz", "--bf16")
    assert set(case.origins) <= set(report["pinned"])


@pytest.mark.parametrize("name", ["two_faults", "inside_loop", "large_constant"])
def test_a_mixed_model_is_judged_as_it_is_typed(name, zoo, emulated, cli):
    zoo(name)
    pinned = emulated("--inputs=inputs.npz")["pinned"]
    flags = ("--inputs=inputs.npz", "--backend=emulate", "--json")
    report = cli("compare", "model.trtbisect/mixed.onnx", *flags).json
    assert (report["ok"], report["pinned"]) == (True, pinned)
    assert cli("sweep", "model.trtbisect/mixed.onnx", "--batches=2", *flags).json["ok"]


def test_a_badly_typed_model_fails(zoo, emulated):
    zoo("layer_norm_overflow")
    trtbisect.apply("model.onnx", trtbisect.Plan(Options().precision), "half.onnx")
    assert not trtbisect.compare("half.onnx", Options(backend="emulate", inputs="inputs.npz")).ok
