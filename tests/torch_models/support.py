"""What the adapter's test files share."""

import onnx
import pytest
import torch

from trtbisect import Options
from trtbisect.pytorch import launch
from trtbisect.pytorch.pipeline import perform
from trtbisect.workflows.export import export

torch.set_num_threads(1)  # Its threads spin, which starves the other test workers.

PROFILE = {"min_shapes": "input:1x8", "opt_shapes": "input:2x8", "max_shapes": "input:4x8"}


@pytest.fixture
def no_child(monkeypatch):
    """Loads sources in this process, which saves importing torch for each of them."""
    monkeypatch.setattr(launch, "_in_child", perform)


def exported(model, opset=None, **options):
    return export(model, "model.onnx", Options(**options), opset=opset)


def causes(result):
    return [(str(finding.cause), finding.warning) for finding in result.findings]


def input_shapes(path="model.onnx"):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in onnx.load(path).graph.input
    }
