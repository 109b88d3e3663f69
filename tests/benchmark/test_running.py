import gc
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from fewshift import InputError, benchmark
from fewshift.benchmark import splits
from fewshift.benchmark.analyses import ANALYSES
from fewshift.benchmark.datasets import find_dataset
from fewshift.benchmark.store import Store
from fewshift.options.presets import METHODS
from fewshift.training import checkpoints, duration
from fewshift.training.loop import Trainer
from tests.helpers import EXAMPLES, to_flags

pytestmark = pytest.mark.usefixtures("shared_cache")


def load_runs(grid_options):
    return Store(grid_options["out"]).load_runs()[0]


def test_all_methods_run_and_rerun_skips_finished_runs(grid_options):
    grid_options |= {"methods": ["spread", *METHODS], "steps": 30, "head_rate": 0.003}
    assert benchmark.run(**grid_options) == (18, 0, [])
    assert min(run.scores["test"] for run in load_runs(grid_options)) > 0.5
    new_path = grid_options["dataset"].parent / "moved" / "colours"
    grid_options["dataset"] = Path(shutil.move(grid_options["dataset"], new_path))
    assert benchmark.run(**grid_options | {"methods": "st", "seeds": [0, 1]}) == (2, 2, [])


def test_finished_trainer_is_freed_before_the_next_run(grid_options, monkeypatch, request):
    trainers, live_counts, run = [], [], Trainer.run

    def record_run(trainer, *arguments):
        live_counts.append(sum(reference() is not None for reference in trainers))
        trainers.append(weakref.ref(trainer))
        return run(trainer, *arguments)

    monkeypatch.setattr(Trainer, "run", record_run)
    request.addfinalizer(gc.enable)
    gc.disable()
    benchmark.run(**grid_options | {"steps": 2})
    assert live_counts == [0, 0]


def test_vary_deduplicates_control_runs(grid_options):
    vary = {"alpha": [0.1, 0.5], "warmup": [2, 9]}
    assert benchmark.run(**grid_options | {"variants": None}, vary=vary).finished_count == 1 + 2 + 4
    assert "MME + SLA (alpha=0.5, warmup=9)" in benchmark.table(grid_options["out"])


def test_changed_method_code_or_image_invalidates_stored_runs(grid_options, tmp_path):
    file = shutil.copy(EXAMPLES / "fixmatch.py", tmp_path / "custom.py")
    grid_options |= {"methods": f"{file}:FixMatch", "variants": "sla"}
    benchmark.run(**grid_options | {"seeds": [0, 1]})
    initial_runs, original_source = load_runs(grid_options), file.read_text()
    file.write_text(original_source.replace("=consistency", "=2 * consistency"))
    assert benchmark.run(**grid_options).finished_count == 1
    assert len(load_runs(grid_options)) == 1
    assert "Left out: 2 runs" in benchmark.table(grid_options["out"])
    assert "FixMatch [outdated" in benchmark.table(grid_options["out"], outdated=True)
    file.write_text(original_source)
    assert benchmark.run(**grid_options).finished_count == 0
    assert load_runs(grid_options) == initial_runs
    (grid_options["dataset"] / "studio/red/0.png").unlink()
    assert benchmark.run(**grid_options).finished_count == 1


def test_failed_run_is_isolated_and_retried(grid_options, tmp_path, cli):
    file = tmp_path / "broken.py"
    file.write_text((EXAMPLES / "fixmatch.py").read_text().replace("dim=1)\n", "dim=9)\n"))
    grid_options |= {"methods": f"{file}:FixMatch,st", "variants": "sla"}
    result = cli("benchmark", "run", grid_options.pop("dataset"), *to_flags(**grid_options))
    assert result.status == 1
    assert "1 run failed" in result.err
    assert "FixMatch + SLA: 1 (1 failed)" in result.out
    assert [run.method for run in load_runs(grid_options) if run.scores] == ["S+T"]
    _, skipped_count, failed = benchmark.run(tmp_path / "colours", **grid_options)
    assert (skipped_count, len(failed)) == (1, 1)


def test_interrupted_run_resumes_from_checkpoint(grid_options, tmp_path, monkeypatch):
    grid_options |= {"variants": "sla"}
    benchmark.run(**grid_options | {"out": tmp_path / "uninterrupted"})
    run_step, steps = Trainer.run_step, []

    def run_step_or_interrupt(trainer):
        steps.append(trainer._last_step)
        if len(steps) == 8:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(checkpoints.Checkpoints, "should_save", lambda self, last: True)
    monkeypatch.setattr(Trainer, "run_step", run_step_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        benchmark.run(**grid_options)
    assert "missing" in benchmark.table(grid_options["out"])
    benchmark.run(**grid_options)
    assert steps == [*range(8), *range(7, 20)]
    (resumed,), (uninterrupted,) = (
        load_runs(grid_options),
        load_runs({"out": tmp_path / "uninterrupted"}),
    )
    assert (resumed.curve, resumed.losses) == (uninterrupted.curve, uninterrupted.losses)


def test_dry_run_estimates_duration_without_writing_results(grid_options, cli):
    result = cli(
        "benchmark",
        "run",
        grid_options.pop("dataset"),
        *to_flags(**grid_options | {"steps": 10**6}),
        "--dry-run",
    )
    assert "studio→field, 1-shot, seed 0: MME, control\n" in result.out
    assert 0.1 < float(result.out.split("roughly ")[1].split()[0]) < 100
    assert not grid_options["out"].exists()


def test_dry_run_estimate_includes_pretraining(grid_options, monkeypatch):
    monkeypatch.setattr(duration, "time_call", lambda function, **_: 36)
    grid_options |= {"methods": "decota", "variants": "sla", "steps": 100}
    assert benchmark.dry_run(**grid_options).training_hours == pytest.approx(1.22)


@pytest.mark.parametrize(
    ("corrector", "reads_ground_truth"),
    [("ppc", False), ("labeled-centres", False), ("ideal-centres", True), ("ideal-model", True)],
)
def test_only_oracle_correctors_read_ground_truth(
    grid_options, tmp_path, monkeypatch, corrector, reads_ground_truth
):
    grid_options |= {"variants": "sla", "corrector": corrector}
    benchmark.run(**grid_options)
    build_split = splits.SplitBuilder.build_split

    def build_permuted_split(*arguments):
        split = build_split(*arguments)
        return replace(split, ground_truth=[(label + 1) % 3 for label in split.ground_truth])

    monkeypatch.setattr(splits.SplitBuilder, "build_split", build_permuted_split)
    benchmark.run(**grid_options | {"out": tmp_path / "permuted"})
    (original_run,), (permuted_run,) = (
        load_runs(grid_options),
        load_runs({"out": tmp_path / "permuted"}),
    )
    assert (
        (original_run.losses != permuted_run.losses) == reads_ground_truth == original_run.is_oracle
    )
    assert ("[oracle]" in benchmark.table(grid_options["out"])) == reads_ground_truth


def get_plotted_series(axes):
    """Return the y values of each line, the widths of each bar group, and any scatter points."""
    series = [line.get_ydata() for line in axes.lines]
    series += [[bar.get_width() for bar in bars] for bars in axes.containers]
    series += [points.get_offsets() for points in axes.collections]
    return [np.asarray(values) for values in series]


def measure_coloured_proportion(file):
    """Return the proportion of saturated pixels, which excludes text, axes and background."""
    pixels = np.asarray(Image.open(file).convert("RGB"))
    return np.mean(np.ptp(pixels, axis=2) > 50)


def assert_chart_shows_data(figure, file):
    assert figure.axes, file.name
    for axes in figure.axes:
        series = get_plotted_series(axes)
        assert series, file.name
        for values in series:
            assert len(values) >= 2, file.name
            assert np.isfinite(values).all(), file.name
            assert values.any(), file.name
    assert measure_coloured_proportion(file) > 0.001, file.name


@pytest.mark.parametrize("values", [None, [], [np.nan, np.nan], [1, 2]], ids=str)
def test_chart_check_fails_without_visible_data(tmp_path, values):
    axes = (figure := Figure(figsize=(7.5, 3.6))).subplots()
    if values is not None:
        axes.plot(values, label="loss")
        axes.legend()
    axes.set(title="Title", xlabel="step", ylim=(10, 20))  # [1, 2] is outside ylim
    figure.savefig(file := tmp_path / "empty.png", dpi=130)
    with pytest.raises(AssertionError, match=file.name):
        assert_chart_shows_data(figure, file)


def test_figures_plots_every_analysis_from_stored_runs(grid_options, tmp_path, cli, monkeypatch):
    benchmark.run(**grid_options, vary={"warmup": [2, 9]})
    result = cli("benchmark", "figures", grid_options["out"], "--out", tmp_path / "figures")
    assert "No self-prediction: it needs a run with --corrector self" in result.err
    benchmark.run(**grid_options | {"methods": "st"}, vary={"corrector": "self,ideal-model"})
    savefig, saved_figures = Figure.savefig, []

    def record_and_save(figure, *arguments, **options):
        saved_figures.append(figure)
        savefig(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    captions = benchmark.figures(grid_options["out"], tmp_path / "figures", classes=["RED"])
    assert [file.stem for file in captions] == list(ANALYSES)
    for figure, file in zip(saved_figures, captions, strict=True):
        assert_chart_shows_data(figure, file)
    assert "target red is called" in captions[tmp_path / "figures/confusion-row.png"]
    store = Store(grid_options["out"])
    for run in load_runs(grid_options):
        confusion = store.load_arrays(run)["confusion"]
        assert torch.equal(confusion.sum(dim=1), torch.tensor([9, 9, 9]))
        assert confusion.trace() / 27 == pytest.approx(run.scores["last"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": "studio:feild"}, "no domain 'feild'; it has field, studio"),
        ({"tasks": "studio"}, "SOURCE:TARGET"),
        ({"shots": "1,x"}, "--shots should be"),
        ({"variants": "none"}, "--variants should be"),
        ({"vary": ["alpha=0.1,7"]}, "--alpha should be less"),
        ({"vary": ["alpah=0.1"]}, "Did you mean 'alpha'"),
        ({"method_options": ["radius"]}, "--method-options should be NAME=VALUE"),
        ({"method_options": ["radius=1"]}, "radius is not an option"),
        ({"seed": 1}, "--seed is not an option of a grid"),
        ({"dataset": "officehome"}, "Did you mean 'office-home'"),
        ({"dataset": "office-home"}, "needs --root.*hemanthdv"),
    ],
)
def test_invalid_grid_options_raise_before_any_run(grid_options, options, message):
    with pytest.raises(InputError, match=message):
        benchmark.run(**grid_options | options)
    assert not grid_options["out"].exists()


def test_method_option_is_varied_only_for_methods_that_define_it(grid_options):
    vary = {"method_options.entropy_weight": [0.1, 0.2], "corrector": "ideal-centres"}
    pending = benchmark.dry_run(
        **grid_options | {"methods": "st,mme", "variants": "sla"}, vary=vary
    ).pending
    assert len(set(pending)) == 3
    assert all(line.endswith("corrector=ideal-centres [oracle]") for line in pending)


def test_source_set_excludes_duplicates_of_scored_images(grid_options):
    shutil.copy(
        grid_options["dataset"] / "field/images/red/0.png",
        grid_options["dataset"] / "studio/red/copy.png",
    )
    dataset, root = find_dataset(str(grid_options["dataset"]), None)
    task = (
        splits.SplitBuilder(dataset, root, None)
        .build_split(dataset.parse_task("studio:field"), 1, 0, None)
        .task
    )
    assert len(task.sets["source"]) == 24
