"""Choosing a backend, and the cuda backend."""

import os

import numpy as np
import onnxruntime as ort
import pytest

from tests import standins
from tests.standins.driving import (
    PINS,
    X,
    converter_for,
    is_right,
    opened,
    outputs_of,
    overflowing,
)
from trtbisect.backends import cuda, isolated, select
from trtbisect.core.errors import BackendError, InputError
from trtbisect.core.options import Options


@pytest.fixture
def install(monkeypatch, tmp_path):
    return lambda version, **settings: standins.install(monkeypatch, tmp_path, version, **settings)


@pytest.fixture
def bare(monkeypatch):
    """A machine with nothing but the libraries in the list, on which no child may start."""
    libraries = []
    monkeypatch.setattr(select, "_installed", libraries.__contains__)
    monkeypatch.setattr("trtbisect.system.trtexec._USUAL_PLACES", ())
    monkeypatch.setattr(isolated, "run_child", pytest.fail)
    return libraries


def selected(has_gpu=lambda: True, **settings):
    with select.open_backend(converter_for(overflowing()), Options(**settings), has_gpu) as found:
        return found


def test_with_nothing_installed_auto_emulates_without_looking_for_a_gpu(bare):
    found = selected(has_gpu=pytest.fail)
    assert (found.backend, found.prover) == (None, None)
    assert "TensorRT is not installed" in found.reason


def test_rtx_with_no_gpu_only_proves(bare):
    bare.append("tensorrt_rtx")
    found = selected(lambda: False)
    assert found.backend is None
    assert found.prover is not None
    assert "no NVIDIA GPU" in found.reason
    assert selected(lambda: False, backend="emulate").prover is None
    with pytest.raises(BackendError, match="can build engines but not run them"):
        selected(lambda: False, backend="tensorrt")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backend": "tensorrt"}, "pip install tensorrt"),
        ({"backend": "trtexec"}, "no trtexec on the PATH"),
        ({"trtexec": "absent/trtexec"}, "no trtexec at absent/trtexec"),
        ({"trtexec": "true"}, "is not the trtexec"),
    ],
)
def test_a_named_backend_never_falls_back(bare, settings, words):
    with pytest.raises(BackendError, match=words):
        selected(**settings)


@pytest.mark.parametrize(
    ("version", "python", "reason"),
    [
        ("10.3", True, "TensorRT 10.3.0 on Stand-in GPU"),
        ("10.3", False, "TensorRT 10.3.0 through trtexec"),
        ("8.2", True, "TensorRT 8.2.1 through trtexec"),
    ],
)
def test_auto_takes_the_module_and_then_trtexec(install, version, python, reason):
    install(version, python=python)
    assert reason in selected().reason


@pytest.mark.parametrize(("python", "words"), [(True, "error: 35"), (False, "driver version")])
def test_a_broken_stack_is_an_error_where_there_is_a_gpu(install, python, words):
    install("10.3", python=python, gpu=False)
    with pytest.raises(BackendError, match=words):
        selected()
    assert selected(lambda: False).backend is None


@pytest.mark.parametrize(
    ("version", "settings", "words"),
    [
        ("8.6", {"typing": "strong"}, "no strong typing"),
        ("8.6", {"precision": "bf16"}, "no bf16"),
        ("11", {"typing": "weak"}, "no weak typing"),
        ("11", {"plugins": ["lib/absent.so"]}, "no plugin library lib/absent.so"),
        ("11", {"backend": "cuda"}, "--trtexec works through trtexec"),
    ],
)
def test_what_cannot_be_honoured_is_refused(install, version, settings, words):
    install(version)
    with pytest.raises(InputError, match=words):
        selected(trtexec="trtexec", **settings)


@pytest.mark.parametrize("name", ["tensorrt", "trtexec"])
def test_a_probe_keeps_to_a_short_time_limit(install, monkeypatch, tmp_path, name):
    install("10.3").program("trtexec", "sleep 100")
    (tmp_path / "tensorrt.py").write_text("import time; time.sleep(100)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(BackendError, match="ran out of time"):
        selected(backend=name, timeout=0.3)


def test_with_only_a_driver_the_wheels_cuda_runtime_is_used(install, monkeypatch, tmp_path):
    install("11", toolkit=False)
    with pytest.raises(BackendError, match=r"libcudart.*pip install nvidia-cuda-runtime"):
        selected()
    wheel = tmp_path / "nvidia" / "cu13" / "lib"
    wheel.mkdir(parents=True)
    (wheel / "libcudart.so.13").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with opened() as backend:
        assert is_right(outputs_of(backend, PINS))


def test_identity_follows_the_settings_and_not_the_scratch_folder(install):
    install("10.3")
    variants = ({}, {}, {"workspace": 64}, {"typing": "weak"}, {"precision": "bf16"})
    identities = [selected(backend="trtexec", **variant).backend.identity for variant in variants]
    assert identities[0] == identities[1]
    assert len(set(identities)) == 4


def test_cuda_trusts_only_a_provider_that_loaded(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(BackendError, match="CUDA") as error:
        selected(backend="cuda")
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        assert "onnxruntime-gpu" in str(error.value)


def test_cuda_runs_the_mixed_model_on_its_provider(monkeypatch):
    monkeypatch.setattr(cuda, "_PROVIDER", ("CPUExecutionProvider", {}))
    with opened(backend="cuda") as backend:
        outputs = outputs_of(backend, PINS, marked=["scale_output_0"])
    assert is_right(outputs)
    np.testing.assert_allclose(outputs["scale_output_0"][:, 0], (X * X).mean(1) / 1e5, rtol=1e-5)
