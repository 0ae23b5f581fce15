import base64
import importlib.util
import math
import os
import shutil
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbisect
from trtbisect import Cause, Finding, Options, Precision
from trtbisect.core.precheck_results import (
    Check,
    ClampedWeight,
    JetPackRow,
    MemoryEstimate,
    PrecheckResult,
    Status,
    TargetInfo,
)
from trtbisect.core.results import (
    Analysis,
    BackendInfo,
    Binding,
    Cell,
    Layer,
    SweepResult,
    TrialRecord,
)
from trtbisect.reference.prepared import PreparedModel
from trtbisect.report.html import render
from trtbisect.report.html.drawing import Drawings, Edge

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"><!--{{7*7}}"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
ROWS = "#layer-table tbody tr"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    root = hasattr(os, "geteuid") and os.geteuid() == 0
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=chromium, args=QUIET, chromium_sandbox=not root
        )


@pytest.fixture
def show(browser):
    """Opens a report. Any console message, script error or request fails the test."""
    complaints, pages = [], []

    def open_page(result, flow=None, **settings):
        path = Path("report.html").resolve()
        path.write_text(render(result, flow), "utf-8")
        page = browser.new_page(**settings)
        pages.append(page)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on(
            "request", lambda sent: sent.url == path.as_uri() or complaints.append(sent.url[:200])
        )
        page.goto(path.as_uri())
        if page.locator("#charts").count():
            page.evaluate("drawing.then(() => null)")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []


def analyse(command=trtbisect.run, inputs="inputs.npz", precision=Precision.FP16):
    result = command("model.onnx", Options(inputs=inputs, backend="emulate", precision=precision))
    return result, PreparedModel.load(Path("model.onnx"), precision).flow


@pytest.fixture
def fixed(zoo):
    zoo("rms_norm_overflow")
    return analyse()


def column(page, key):
    keys = page.locator("#layer-table th").evaluate_all("all => all.map(th => th.dataset.key)")
    return page.locator(f"{ROWS} td:nth-child({keys.index(key) + 1})").all_text_contents()


def plotted(page, chart):
    """The heights of each series of markers."""
    return page.evaluate(
        """chart => plots[chart].renderers
            .filter(renderer => renderer.glyph.type === "Scatter")
            .map(renderer => [...renderer.data_source.data.y])""",
        chart,
    )


def sweep_result(result, name="1..8"):
    shared = {item.name: getattr(result, item.name) for item in fields(Analysis)}
    plain = [
        Cell(1, name, True, f"{name}:1x4", 0.001, latency_ms=0.25),
        Cell(8, name, False, f"{name}:8x4", math.inf, "NaN", origin=name),
        Cell(8, "static", False, "x:8x4", 0.09),
    ]
    return SweepResult(
        **shared | {"layers": []},
        cells=[replace(cell, ok=True, error=0.02, problem=None, origin=None) for cell in plain],
        plain_cells=plain,
        first_failing_batch=8,
        follows="batch",
        summary="It fails from batch 8 on.",
    )


def precheck_result(name="weight"):
    ok, fail = Status.OK, Status.FAIL
    return PrecheckResult(
        ok=False,
        model=Path("model.onnx"),
        precision=Precision.FP16,
        target=TargetInfo("JetPack 4.6.1"),
        summary="It will not parse.",
        checks=[Check("operators", fail, f"{name} needs 8.6."), Check("memory", ok, "It fits.")],
        findings=[Finding(Cause.UNEXPLAINED, "No parser.", name, name, remedy="Use opset 13.")],
        tolerance=0.05,
        memory=MemoryEstimate(2**20, 2**21, 2**30, 2**30 + 3 * 2**20, 2**32, name, False),
        clamped_weights=[ClampedWeight(name, name, "MatMul", 1e6, 3)],
        jetpacks=[JetPackRow("4.6.1", "8.2", fail, ok, fail, Status.UNKNOWN, [name])],
    )


def test_first_screen_says_what_where_why_and_what_next(show, fixed):
    result, flow = fixed
    page = show(result, flow, permissions=["clipboard-read", "clipboard-write"])
    summary = page.locator("#summary")
    finding = result.findings[0]
    for phrase in ("FIXED (emulated)", finding.node, finding.message, "Pinned", "mixed.onnx"):
        assert phrase in summary.text_content()
    box = summary.bounding_box()
    assert box["y"] + box["height"] <= page.viewport_size["height"]
    summary.get_by_role("button", name="Copy").click()
    summary.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == result.next_command
    assert page.locator("#trials tr").count() == len(result.trials) + 1
    assert finding.node in page.locator(".box.origin").first.text_content()
    assert finding.victim in page.locator(".box.victim").first.text_content()


def test_charts_plot_the_layers_and_follow_pointer_zoom_and_theme(show, fixed):
    result, flow = fixed
    page = show(result, flow, viewport={"width": 1200, "height": 1400})
    peaks, pins, origins = plotted(page, 0)
    expected = [math.log10(max(-layer.min, layer.max)) for layer in result.layers]
    assert peaks == pytest.approx(expected, abs=1e-3)
    assert len(pins) == len(result.pinned)
    assert min(origins) > math.log10(65504)
    plain, mixed, *_ = plotted(page, 1)
    assert mixed[-1] < math.log10(result.tolerance) < plain[-1]

    box = page.locator("#range-chart").bounding_box()
    right, middle = box["x"] + box["width"] - 25, box["y"] + 100
    page.mouse.move(right, middle)
    page.locator("#readout a").get_by_text(result.layers[-1].node).wait_for()
    page.mouse.down()
    page.mouse.move(right - 400, middle, steps=3)
    page.mouse.up()
    starts = "plots.map(plot => plot.x_range.start)"
    first, second = page.evaluate(starts)
    assert first == second > len(result.layers) / 2

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    page.evaluate("drawing.then(() => null)")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert page.evaluate("document.querySelectorAll('.chart > .bk-Figure').length") == 2
    assert page.evaluate(starts) == [first, first]
    page.click("#zoom-reset")
    assert max(page.evaluate(starts)) < 1


def test_table_of_20000_layers_searches_sorts_and_pages(show, fixed):
    result, flow = fixed
    layers = [
        Layer(f"block.{n}/Add", "Add", "fp16", "ok", -1.0, float(n), 1e-3, n / 1e6)
        for n in range(20_000)
    ]
    layers[7] = Layer("unmeasured", "Mul", "fp32", "not_run")
    layers[9] = Layer("spoilt", "Pow", "pinned", "origin", -math.inf, 2.0, None, math.inf)
    page = show(replace(result, layers=layers), flow)
    assert page.locator(ROWS).count() == 25
    assert page.text_content("#count").endswith("of 20,000")
    page.click("#next")
    assert column(page, "node")[0] == "block.25/Add"
    page.click("th[data-key=error]")
    assert column(page, "node")[:2] == ["spoilt", "block.19999/Add"]
    assert column(page, "error")[:2] == ["inf/NaN", "0.02"]
    page.click("th[data-key=error]")
    assert column(page, "node")[:2] == ["block.0/Add", "block.1/Add"]
    page.click("th[data-key=node]")
    assert column(page, "node")[8:10] == ["block.10/Add", "block.11/Add"]
    page.fill("#search", "BLOCK.1234/ add")
    assert column(page, "node") == ["block.1234/Add"]
    page.fill("#search", "pinned")
    assert column(page, "min") == ["-inf"]
    page.fill("#search", "(.*")
    assert page.text_content("#count") == "No layer matches"


def test_a_node_in_a_drawing_leads_to_its_row(show, fixed):
    result, flow = fixed
    page = show(result, flow)
    page.fill("#search", "no such layer")
    page.locator(".box.origin a").first.click()
    assert page.text_content("tr.chosen td.name") == result.findings[0].node


def test_hostile_names_stay_text(show, zoo):
    case = zoo("rms_norm_overflow")
    model = onnx.compose.add_prefix(case.model, HOSTILE + "\x1b[31m\u202e")
    onnx.save(model, "model.onnx")
    sample = Path("samples", "<img src=x onerror=alert(1)>.npy")
    sample.parent.mkdir()
    np.save(sample, *np.load("inputs.npz").values())
    result, flow = analyse(inputs=sample.parent)
    result = replace(
        result,
        notes=[HOSTILE],
        invocation=HOSTILE,
        model=Path("</title><img src=x>.onnx"),
        bindings=[Binding(HOSTILE, True, "float32", (1, 4), 16)],
    )
    page = show(result, flow)
    assert all(name.startswith(HOSTILE + r"\x1b[31m\u202e") for name in column(page, "node"))
    assert HOSTILE in page.text_content(".box.origin")
    assert HOSTILE in page.text_content("#repeat dl")
    assert sample.name in page.text_content("#summary")
    page.hover("#range-chart")
    assert HOSTILE in page.text_content("#readout a")
    others = [show(sweep_result(result, HOSTILE)), show(precheck_result(HOSTILE))]
    for opened in (page, *others):
        assert HOSTILE in opened.text_content("main")
        assert opened.locator("img").count() == 0
        assert opened.title() != "broken"


@pytest.mark.parametrize(
    ("name", "command", "precision", "verdict"),
    [
        ("healthy_cnn", trtbisect.run, Precision.BF16, "(emulated)"),
        ("nan_weight", trtbisect.run, Precision.FP16, "NOT_PRECISION (emulated)"),
        ("inside_loop", trtbisect.compare, Precision.FP16, "FAIL (emulated)"),
    ],
)
def test_other_results_fit_a_dark_phone(show, zoo, name, command, precision, verdict):
    zoo(name)
    result, flow = analyse(command, precision=precision)
    phone = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
    page = show(result, flow, color_scheme="dark", **phone)
    assert verdict in page.text_content("h1")
    assert page.get_attribute("html", "data-theme") == "dark"
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator(".box.origin").count() == sum(bool(f.node) for f in result.findings)
    page.tap("#range-chart")
    assert page.text_content("#readout a") in flow.nodes


def test_sweep_is_a_heat_map_that_needs_no_colour(show, fixed):
    page = show(sweep_result(fixed[0]))
    before, after = (table.locator("td") for table in page.locator(".heat").all())
    texts = [" ".join(text.split()) for text in before.all_text_contents()]
    assert texts == [
        "✓ pass 0.001 1..8:1x4 0.25 ms",
        "✕ fail NaN 1..8:8x4 from 1..8",
        "not run",
        "✕ fail 0.09 x:8x4",
    ]
    shades = before.locator("div").evaluate_all("all => all.map(cell => cell.className)")
    assert shades == ["shade-0", "shade-3", "shade-2"]
    assert after.get_by_text("pass").count() == 3


def test_precheck_shows_checks_memory_and_remedies():
    page = render(precheck_result(), None)
    for phrase in ("✕ fail", "It fits.", "lower bound", "4.0 GiB", "Use opset 13.", "? unknown"):
        assert phrase in page
    assert "emulated" not in page
    assert len(page) < 50_000


def test_on_a_real_engine_only_the_layers_are_called_emulated(fixed):
    result, flow = fixed
    real = replace(
        result,
        backend=BackendInfo("tensorrt", False, "10.3", "Orin"),
        notes=[],
        trials=[TrialRecord("tensorrt", None, "good", 1e-6, 61.0)],
        latency_ms={"mixed": 1.25},
    )
    page = render(real, flow)
    assert "FIXED (emulated)" not in page
    assert "Error along the graph (emulated)" in page
    for phrase in ("tensorrt, 10.3, Orin", "all (fp32)", "1.25 ms"):
        assert phrase in page


def test_drawing_follows_the_graph_and_shortens_a_long_way():
    nodes = [onnx.helper.make_node("Relu", [f"v{n}"], [f"v{n + 1}"], f"n{n}") for n in range(20)]
    nodes[2] = onnx.helper.make_node("Add", ["v2", "v0"], ["v3"], "n2")
    x, y = (onnx.helper.make_tensor_value_info(n, 1, [1]) for n in ("v0", "v20"))
    graph = onnx.helper.make_graph(nodes, "chain", [x], [y])
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), "model.onnx")
    drawings = Drawings(PreparedModel.load(Path("model.onnx"), Precision.FP16).flow, [])

    def draw(node, victim):
        return drawings.of(Finding(Cause.OVERFLOW, "", node, victim=victim), leading=True)

    drawing = draw("n2", "n19")
    names = [box.name for box in drawing.boxes]
    assert names == ["v0", "n1", "n2", "n3", "n4", "n5", "n17", "n18", "n19"]
    assert {Edge(0, 2), Edge(1, 2), Edge(5, 6, hidden=11)} <= set(drawing.edges)
    assert Edge(0, 1) not in drawing.edges
    assert [box.name for box in draw("n5", "n0").boxes] == ["n4", "n5", "n6"]
    assert draw("not in the graph", None) is None


def test_page_is_marked_small_and_holds_no_weights_or_samples(fixed):
    page = render(*fixed)
    assert b'<meta name="generator" content="trtbisect">' in page.encode()[:500]
    assert "default-src 'none'" in page[:600]
    assert len(page) < 2_000_000
    weights = map(onnx.numpy_helper.to_array, onnx.load("model.onnx").graph.initializer)
    arrays = [a.ravel() for a in (*weights, *np.load("inputs.npz").values()) if a.size >= 64]
    assert len(arrays) > 1
    for array in arrays:
        assert base64.b64encode(array[:6].tobytes()).decode() not in page
        assert sum(f"{value:.5g}" in page for value in array[:64]) < 8


def test_without_bokeh_the_table_still_works(show, fixed, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: find_spec(name, *a) if name != "bokeh" else None,
    )
    page = show(*fixed)
    assert "pip install bokeh" in page.text_content("main")
    assert page.locator(ROWS).count() == len(fixed[0].layers)


def test_bokeh_is_read_but_not_imported():
    code = (
        "import sys; from trtbisect.report.html.page import _plotting_library as read;"
        "sys.exit(not read() or 'bokeh' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
