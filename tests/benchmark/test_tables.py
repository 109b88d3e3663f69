import csv
import io
from pathlib import Path

import pytest
from scipy import stats

from fewshift import InputError, benchmark
from fewshift.benchmark.store import Run, Store

CONTROL_ACCURACIES = {("a", 0): 50, ("a", 1): 54, ("b", 0): 70, ("b", 1): 72}
SLA_ACCURACIES = {("a", 0): 53, ("a", 1): 55, ("b", 0): 72, ("b", 1): 76}


@pytest.fixture
def add_runs(tmp_path):
    def save_runs(method, variant, accuracies, **options):
        default_options = {"steps": 100, "backbone": "net"}
        if variant != "plain":
            default_options |= {"warmup": 5, "alpha": 0.3 * (variant == "sla")}
        for (source, seed), accuracy in accuracies.items():
            identity_fields = {"dataset": "d/", "task": (source, "t"), "shots": 1, "seed": seed}
            method_fields = {
                "method": method,
                "variant": variant,
                "options": default_options | options,
            }
            other_fields = {"versions": {}, "classes": [], "departures": None}
            Store(tmp_path).save_run(
                Run(
                    **identity_fields,
                    **method_fields,
                    **other_fields,
                    scores={"test": accuracy / 100},
                )
            )

    save_runs("MME", "control", CONTROL_ACCURACIES)
    save_runs("MME", "sla", SLA_ACCURACIES)
    return save_runs


def read_table_rows(directory, **options):
    reader = csv.DictReader(io.StringIO(benchmark.table(directory, "csv", **options)))
    return {(row["row"], row["task"]): row for row in reader}


def test_table_reports_mean_std_and_paired_interval(add_runs, tmp_path):
    expected_interval = stats.ttest_rel(
        [*SLA_ACCURACIES.values()], [*CONTROL_ACCURACIES.values()]
    ).confidence_interval()
    row = read_table_rows(tmp_path)["MME + SLA", "mean"]
    actual = [float(row[name]) for name in ("mean", "sd", "gain", "gain_low", "gain_high")]
    assert actual == pytest.approx([64, 3 / 2**0.5, 2.5, *expected_interval], abs=1e-3)
    text = benchmark.table(tmp_path)
    assert "| MME + SLA | 54.0 ± 1.4 | 74.0 ± 2.8 | 64.0 ± 2.1 | +2.5 (+0.4 to +4.6) |" in text
    assert "\n- " not in text


def test_gain_requires_control_with_same_warmup(add_runs, tmp_path):
    add_runs("MME", "sla", SLA_ACCURACIES, warmup=50)
    add_runs("MME", "plain", CONTROL_ACCURACIES)
    assert read_table_rows(tmp_path)["MME + SLA (warmup=50)", "mean"]["gain"] == ""
    text = benchmark.table(tmp_path)
    assert "No control to measure a gain against: MME + SLA (warmup=50)" in text
    assert "Rows differ in the step of the restart: none (MME)" in text


def test_table_notes_missing_runs_and_differing_settings(add_runs, tmp_path):
    add_runs("Mine", "sla", {("a", 0): 90, ("a", 1): 92, ("b", 0): 10}, steps=200, backbone="other")
    add_runs("ENT", "sla", {("a", 0): 90})
    text = benchmark.table(tmp_path)
    assert r"| Mine + SLA | 91.0 ± 1.4 | 10.0\* | 50.0\* |" in text
    assert r"| ENT + SLA | 90.0\* | missing | missing |" in text
    for note in ("Mine + SLA: 1", "differ in steps", "differ in backbone"):
        assert note in text
    assert "Mine" not in benchmark.table(tmp_path, where=["backbone=net"])


def test_gain_with_missing_pairs_is_marked_incomplete(add_runs, tmp_path):
    add_runs("ENT", "control", {("a", 0): 80})
    add_runs("ENT", "sla", SLA_ACCURACIES)
    assert r"| 64.0 ± 2.1 | -27.0\* |" in benchmark.table(tmp_path)


def test_baseline_option_accepts_any_method(add_runs, tmp_path):
    add_runs("Mine", "sla", {key: value + 1 for key, value in SLA_ACCURACIES.items()})
    row = read_table_rows(tmp_path, baseline="mme+sla")["Mine + SLA", "mean"]
    assert [row[key] for key in ("gain", "gain_low", "against")] == ["1.000", "1.000", "MME + SLA"]
    assert read_table_rows(tmp_path, baseline="MME")["Mine + SLA", "mean"]["gain"] == "3.500"
    assert (
        read_table_rows(tmp_path, baseline="m.py:Mine+sla")["MME + SLA", "mean"]["gain"] == "-1.000"
    )
    with pytest.raises(InputError, match="The methods are MME, Mine"):
        benchmark.table(tmp_path, baseline="cdac")


def test_special_characters_in_names_are_escaped(add_runs, tmp_path):
    add_runs("=A|b_c&<i>", "plain", CONTROL_ACCURACIES)
    assert ("'=A|b_c&<i>", "mean") in read_table_rows(tmp_path)
    assert r"| =A\|b_c&\<i\> |" in benchmark.table(tmp_path)
    latex = benchmark.table(tmp_path, "LaTeX")
    assert r"=A$|$b\_c\&$<$i$>$ & 52.0 $\pm$ 2.8" in latex
    assert latex.isascii()


def test_corrupt_or_newer_run_file_raises_error_with_file_name(add_runs, tmp_path):
    file = next(tmp_path.glob("runs/*.json"))
    for text, message in [
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format_version": 9}', "Upgrade"),
    ]:
        file.write_text(text)
        with pytest.raises(InputError, match=f"{file.name} .*{message}"):
            benchmark.table(tmp_path)


def test_stored_format_versions_remain_readable(tmp_path):
    directory = Path(__file__).parent / "formats" / "1"
    assert benchmark.table(directory, "csv") == (directory / "expected.csv").read_text("utf-8")
    assert tmp_path / "tsne.png" in benchmark.figures(directory, tmp_path)
