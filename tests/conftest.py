import copy
import gc
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest

import fewshift
from fewshift.cli.main import main
from fewshift.features.description import hash_weights
from fewshift.features.onnx_engine import OnnxEngine
from fewshift.features.onnx_session import disable_telemetry
from tests.helpers import QUICK_LOOP, TINY, write_task

disable_telemetry()
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_collection_finish():
    """Exclude the imported modules' objects from every later garbage collection."""
    gc.freeze()


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHIFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def shared_cache(private_cache, request, tmp_path_factory, monkeypatch):
    """Reuse other tests' backbones and features. Not for tests that mock either of them.

    A test that uses `backbone_passes` keeps its empty private cache.
    """
    if "backbone_passes" not in request.fixturenames:
        monkeypatch.setenv("FEWSHIFT_CACHE", str(tmp_path_factory.getbasetemp() / "shared-cache"))


@pytest.fixture(scope="session")
def exported_backbones():
    return {}


@pytest.fixture
def memoized_export(exported_backbones, monkeypatch):
    """Run `torch.onnx.export`, which takes seconds, once per backbone and preprocessing."""
    from fewshift.networks import onnx_export

    export_backbone = onnx_export.export_backbone

    def export_once(architecture, weights, preprocessing, opset):
        if (key := (hash_weights(architecture, weights), preprocessing)) not in exported_backbones:
            exported_backbones[key] = export_backbone(architecture, weights, preprocessing, opset)
        return copy.deepcopy(exported_backbones[key])

    monkeypatch.setattr(onnx_export, "export_backbone", export_once)


@pytest.fixture
def task(tmp_path):
    """Keyword arguments for a quick `fit` of the default method on a small generated task."""
    return write_task(tmp_path) | TINY


@pytest.fixture
def loop_task(task):
    """The same task for MME, which uses the gradient training loop."""
    return task | QUICK_LOOP


def create_run(directory, **options):
    """Fit a run and return its options. Tests must treat its directory, `out`, as read-only."""
    options |= write_task(directory) | {"out": directory / "run"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEWSHIFT_CACHE", str(directory / "cache"))
        fewshift.fit(**options)
    return SimpleNamespace(**options)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    return create_run(tmp_path_factory.mktemp("trained"), **TINY)


@pytest.fixture(scope="session")
def default_run(tmp_path_factory):
    """A run on the default backbone, which a subprocess can load without importing PyTorch."""
    return create_run(tmp_path_factory.mktemp("default"), image_size=56, device="cpu")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the CLI in-process, to avoid importing PyTorch again for each command."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fewshift", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("fewshift"), "handlers", [])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=captured.out, err=captured.err)

    return run_command


@pytest.fixture
def backbone_passes(monkeypatch):
    """Record the batch size of each PyTorch or ONNX forward pass, except all-zero probes."""
    from fewshift.networks.backbone import Backbone

    batch_sizes, forward, run_onnx = [], Backbone.forward, OnnxEngine.run

    def record_forward(self, images):
        if images.any():
            batch_sizes.append(len(images))
        return forward(self, images)

    def record_onnx_run(self, pixels):
        batch_sizes.append(len(pixels))
        return run_onnx(self, pixels)

    monkeypatch.setattr(Backbone, "forward", record_forward)
    monkeypatch.setattr(OnnxEngine, "run", record_onnx_run)
    return batch_sizes


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("FEWSHIFT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (directory / "office31").is_dir():
        reason = f"Office-31 is not in {directory}; set FEWSHIFT_DATA (see docs/development.md)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return directory
