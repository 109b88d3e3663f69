import json
import os
import shutil
import subprocess
import sys

import pytest

from fewshift.options.settings import FIELDS
from tests.helpers import (
    TINY,
    build_command,
    read_csv,
    run_process,
    to_flags,
    write_csv,
    write_set,
)

pytestmark = pytest.mark.usefixtures("shared_cache")


def test_fit_writes_output_files_and_summary(task, tmp_path, cli):
    task["validation"] = write_set(tmp_path / "validation", 2, seed=4, tint=35)
    task["test"] = write_set(tmp_path / "test", 4, seed=5, tint=35)
    result = cli("fit", *to_flags(**task, out=tmp_path / "run"))
    assert (result.status, result.err) == (0, "")
    for phrase in (
        "spread with SLA",
        "3 classes: blue, green, red",
        "best on validation",
        "Accuracy on 12 test images",
    ):
        assert phrase in result.out
    names = {path.name for path in (tmp_path / "run").iterdir()}
    assert names - {"model.json", "model.safetensors"} == {
        "features.safetensors",
        "held_out.csv",
        "metrics.json",
        "record.json",
        "predictions.csv",
        "report.html",
    }


def test_omitted_flag_does_not_override_config_file(task, tmp_path, cli):
    (tmp_path / "run.toml").write_text('sla = false\nmethod = "cdac"\nout = "run"')
    task["steps"] = 2
    arguments = "--config", tmp_path / "run.toml", "--method-options", "threshold=0.5"
    assert "CDAC without SLA" in cli("fit", *to_flags(**task), *arguments).out
    settings = json.loads((tmp_path / "run/model.json").read_text())["settings"]
    assert settings["method_options"]["threshold"] == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit --source s", "--out is required"),
        ("fit --out o", "--source is required"),
        ("fit --source s --out o --steps many", "--steps should be a valid integer"),
        ("fit --source s --unlabeled u --out o", "s does not exist"),
        ("fit --source s --unlabeled u --out o --method mme --method-options x=1", "x is not an"),
        ("evaluate . images", "does not hold a finished run"),
        ("predict . absent", "absent does not exist"),
    ],
)
def test_usage_error_exits_with_2_and_one_line(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_help_lists_every_option_without_importing_pytorch():
    arguments = [sys.executable, "-X", "importtime", "-m", "fewshift", "fit", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, env={"COLUMNS": "200"})
    assert all(f"--{name.replace('_', '-')} " in result.stdout for name in FIELDS)
    assert "pydantic" in result.stderr
    assert "torch" not in result.stderr


def test_formula_like_class_names_are_escaped_and_round_trip(tmp_path, cli):
    names = {"=1+1": "red", "-5, cold": "blue", "@home": "green"}
    source = write_set(tmp_path / "source", 8, seed=1, names=names)
    cli("fit", *to_flags(**TINY, source=source, method="st", sla=False, out=tmp_path / "run"))
    cli("predict", tmp_path / "run", source, "--out", tmp_path / "p.csv")
    assert {row["label"] for row in read_csv(tmp_path / "p.csv")} == {f"'{n}" for n in names}
    rows = [row | {"checked": "yes"} for row in read_csv(tmp_path / "p.csv")]
    checked = write_csv(tmp_path / "checked.csv", [row.values() for row in rows], rows[0])
    result = json.loads(cli("evaluate", tmp_path / "run", checked, "--json").out)
    assert (result["accuracy"], set(result["per_class"])) == (1, set(names))


def test_non_ascii_names_are_printed_in_any_locale(default_run, tmp_path):
    image = shutil.copy(default_run.labeled / "red/0.png", tmp_path / "猫.png")
    ascii_environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = run_process("predict", default_run.out, image, env=ascii_environment, encoding="utf-8")
    assert f"{image},red," in result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="requires /dev/full")
@pytest.mark.parametrize(
    "arguments", ["cache", "--version", "fit --help", "predict {run} {images}"]
)
def test_stdout_disk_full_error_is_one_line(default_run, arguments):
    arguments = arguments.format(run=default_run.out, images=default_run.labeled).split()
    with open("/dev/full", "w") as full_device:
        result = subprocess.run(
            build_command(*arguments), stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Cannot write the standard output: No space left" in result.stderr


def test_evaluate_reports_overlap_with_training_images(tiny_run, tmp_path, cli):
    mixed = write_set(tmp_path / "mixed", 1, seed=6, tint=35)
    assert cli("evaluate", tiny_run.out, mixed).err == ""
    shutil.copy(tiny_run.labeled / "red/0.png", mixed / "red/a.png")
    for name in ("0", "1"):
        shutil.copy(tiny_run.unlabeled / f"red/{name}.png", mixed / f"blue/wrong-{name}.png")
    result = cli("evaluate", tiny_run.out, mixed, "--json")
    scores = json.loads(result.out)
    assert scores["accuracy"] == 4 / 6
    assert scores["trained_on"] == {"with_labels": 1, "for_selection": 0, "without_labels": 2}
    assert "1 of these 6 images were trained on with their labels" in result.err


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_check_reports_counts_findings_and_time(task, cli, mode, monkeypatch):
    monkeypatch.setattr("fewshift.workflow.check.time_encoder", lambda _: 0.01)
    corrupt_path = task["unlabeled"] / "red/0.png"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:200])
    shutil.rmtree(task["labeled"] / "green")
    shutil.copy(task["source"] / "red/0.png", task["labeled"] / "blue/copy.png")
    result = json.loads(cli("check", *to_flags(**task, mode=mode), "--json").out)
    assert result["per_class"]["labeled"] == {"blue": 3, "green": 0, "red": 2}
    kinds = [finding["kind"] for finding in result["findings"]]
    assert kinds == ["unreadable", "conflicting_labels", "no_target_labels"]
    assert result["first_fit_seconds"] >= (10 if mode == "finetune" else 0.6)
    assert str(corrupt_path) in cli("check", *to_flags(**task)).out


def test_check_fails_on_fatal_finding(task, cli):
    result = cli("check", *to_flags(**task, test=task["unlabeled"]))
    assert (result.status, "nothing is left of --unlabeled" in result.out) == (2, True)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"method": "decota", "labeled": None}, 2, "DECOTA needs labelled target images"),
        ({"method": "mme", "unlabeled": None}, 2, "MME needs unlabelled target images"),
        ({"method": "mme", "source": None}, 2, "MME needs --source"),
        ({"labeled": None, "unlabeled": None}, 0, "spread needs unlabelled target images"),
        ({"source": None}, 0, "The first fit will take"),
    ],
)
def test_check_reports_missing_inputs_for_method(task, cli, options, status, message):
    fit_options = {name: value for name, value in (task | options).items() if value}
    result = cli("check", *to_flags(**fit_options))
    assert (result.status, message in result.out) == (status, True)
