"""Imports follow the layer order, and common commands do not import PyTorch."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fewshift
from tests.helpers import read_csv, to_flags

SOURCE = Path(fewshift.__file__).parent
# Each layer may import only earlier layers.
LAYERS = [
    *("utils", "options", "data", "sla", "networks", "features", "solvers", "patches", "model"),
    *("evaluation", "methods", "training", "ui", "workflow", "app", "benchmark", "estimator"),
    *("api", "cli"),
]
PYTORCH = {"torch", "torchvision", "timm"}
# Only these may import PyTorch at module level. Other modules import it lazily.
PYTORCH_DEPENDENTS = (
    *("networks", "methods", "training", "benchmark"),
    *("workflow.loop_learner", "workflow.tuning_learner"),
)


def iter_imported_names(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


MODULES = {
    ".".join(file.relative_to(SOURCE).with_suffix("").parts): ast.parse(file.read_bytes())
    for file in SOURCE.rglob("*.py")
    if file not in (SOURCE / "__init__.py", SOURCE / "__main__.py")
}


def test_imports_follow_layer_order():
    assert {module.split(".")[0] for module in MODULES} == set(LAYERS)
    violations = [
        (module, name)
        for module, tree in MODULES.items()
        for name in iter_imported_names(ast.walk(tree))
        for higher_layer in LAYERS[LAYERS.index(module.split(".")[0]) + 1 :]
        if name.startswith(f"fewshift.{higher_layer}.")
    ]
    assert violations == []


def test_only_pytorch_dependents_import_it_at_module_level():
    pytorch_prefixes = tuple(f"fewshift.{name}." for name in PYTORCH_DEPENDENTS)
    violations = [
        (module, name)
        for module, tree in MODULES.items()
        for name in iter_imported_names(tree.body)
        if not module.startswith(PYTORCH_DEPENDENTS)
        and (PYTORCH & set(name.split(".")) or name.startswith(pytorch_prefixes))
    ]
    assert violations == []


def run_program(program, commands, variables):
    commands = json.dumps([list(map(str, arguments)) for arguments in commands])
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        [sys.executable, "-c", program, commands], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_without_pytorch(*commands, **variables):
    program = f"""
import json, sys
from fewshift.cli.main import app
for words in json.loads(sys.argv[1]):
    app(words, standalone_mode=False)
assert not {PYTORCH} & set(sys.modules)
"""
    run_program(program, commands, variables)


def test_plain_install_fits_default_and_names_extra_for_the_rest(default_run, tiny_run, tmp_path):
    program = f"""
import json, sys
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {PYTORCH} else find_spec(name, *rest)
from fewshift import InputError
from fewshift.cli.main import app
for words in json.loads(sys.argv[1]):
    try:
        app(words, standalone_mode=False)
    except InputError as error:
        print(error)
"""
    fit = ["fit", *to_flags(**vars(default_run) | {"out": tmp_path / "run"})]
    flags = ["--method=mme", "--tune", "--backbone=resnet18", "--precision=bfloat16"]
    failing = [[*fit, flag] for flag in flags] + [
        ["predict", tiny_run.out, tiny_run.labeled],
        ["predict", default_run.out, default_run.labeled, "--device=cuda"],
        ["benchmark", "table", tmp_path],
    ]
    output = run_program(program, [*failing, fit], {})
    assert output.count("'torch' extra: pip install torch torchvision timm") == len(failing)
    actual, expected = (
        read_csv(run / "predictions.csv") for run in (tmp_path / "run", default_run.out)
    )
    assert [row["label"] for row in actual] == [row["label"] for row in expected]


@pytest.mark.parametrize("run", ["tiny_run", "default_run"])
def test_cached_fit_and_report_do_not_import_pytorch(run, request, tmp_path):
    options = vars(request.getfixturevalue(run))
    cache = shutil.copytree(options["out"].with_name("cache"), tmp_path / "copied")
    commands = [["fit", *to_flags(**options | {"out": tmp_path / "run"}, alpha=0.5)]]
    commands += [["suggest", tmp_path / "run", "--count", 2, "--out", tmp_path / "next.csv"]]
    run_without_pytorch(*commands, FEWSHIFT_CACHE=cache, CUDA_VISIBLE_DEVICES="")
    assert (tmp_path / "run/report.html").exists()
    assert len(read_csv(tmp_path / "next.csv")) == 2


def test_moved_default_model_runs_without_pytorch_network_or_cache(default_run, tmp_path):
    moved = shutil.copytree(default_run.out, tmp_path / "moved")
    run_without_pytorch(
        ["predict", moved, default_run.unlabeled, "--device", "cpu", "--out", tmp_path / "p.csv"],
        ["evaluate", moved, default_run.labeled, "--device", "cpu"],
        ["export", moved, "--precision", "int8", "--out", tmp_path / "model.onnx"],
        HF_HUB_OFFLINE=1,
        HF_HOME=tmp_path / "empty",
    )
    before, after = read_csv(moved / "predictions.csv"), read_csv(tmp_path / "p.csv")
    assert [row["label"] for row in before] == [row["label"] for row in after]
    confidences = ([float(row["confidence"]) for row in rows] for rows in (before, after))
    np.testing.assert_allclose(*confidences, atol=1e-5)
