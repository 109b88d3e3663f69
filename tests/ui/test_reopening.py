"""Tests of reopened runs, label sessions and advice, without a browser."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import fewshift
from fewshift.app import advice
from fewshift.app.learning_curve import EvaluationStatus, LearningCurve, Trend
from fewshift.model.results import Interval, TrainingResults
from fewshift.ui.accuracy import AccuracySummary, summarize_run
from tests.helpers import list_images, read_csv, to_flags, write_csv, write_set
from tests.ui.pages import get_true_label
from tests.ui.sessions import reopen_run

RESULTS = TrainingResults(selection={"rule": "last round"}, doubtful_labels=[])
NO_FIGURE = AccuracySummary(None, "no labels measure it")
HEADER = ("path", "label", "picked", "note")


def edit_json(file, change):
    change(document := json.loads(Path(file).read_text()))
    Path(file).write_text(json.dumps(document))


def test_held_out_sample_is_scored_and_not_trained_on(project):
    app = reopen_run()
    training_images = app.answer_images("next", 6)
    assert app.wait_for_state()["progress"]["basis"] == "estimated from 6 labels"
    before = app.session.selection.decisions.probabilities
    rounds_with_every_image = app.session.status.results.rounds
    wrong_label = {"red": "green", "green": "blue", "blue": "red"}
    sample = app.answer_images("sample", 1, lambda name: wrong_label[get_true_label(name)])
    progress = app.wait_for_state()["progress"]
    assert (progress["caption"], progress["verdict"]) == ("Anything from 0% to 73%", advice.MEASURE)
    assert summarize_run(app.finish().record) == app.session.status.summary

    sample += app.answer_images("sample", 14, lambda name: wrong_label[get_true_label(name)])
    progress = app.wait_for_state()["progress"]
    assert (progress["basis"], progress["figure"]) == ("measured on 15 test images", "0%")
    assert np.array_equal(app.session.selection.decisions.probabilities, before)
    assert not set(sample) & set(training_images)

    # The upper bound counts skipped images as correct.
    app.answer_images("sample", 2, lambda name: "")
    widened = app.wait_for_state()["progress"]
    figure = widened["curve"][-1]
    assert figure["high"] == pytest.approx((15 * progress["curve"][-1]["high"] + 2) / 17)
    assert "2 test images that could not be told" in widened["warnings"][0]
    live_rounds = app.session.status.results.rounds
    metrics = app.finish().metrics
    assert metrics["rounds"] == live_rounds != rounds_with_every_image
    assert metrics["images"] | {"labeled": 6, "test": 15} == metrics["images"]
    assert metrics["estimated_accuracy"] == {end: figure[end] for end in ("value", "low", "high")}
    assert reopen_run().wait_for_state()["progress"]["curve"][-1] == figure


def test_training_and_held_out_groups_are_disjoint(project):
    field = list_images(Path("field"))
    rows = [(path, f"day {index % 12}") for index, path in enumerate(field)]
    table = write_csv(Path("field.csv"), rows, ("path", "group"))
    fewshift.fit(**project.options | {"unlabeled": table}, out="run", overwrite=True)
    app, group = reopen_run(), {f"{path.parent.name}/{path.name}": day for path, day in rows}
    first, sample, later = (
        app.answer_images("next", 2),
        app.answer_images("sample", 8),
        app.answer_images("next", 12),
    )
    assert not {group[name] for name in sample} & {group[name] for name in first + later}
    images = app.finish().metrics["images"]
    assert (images["labeled"], images["test"]) == (14, 8)


def test_held_out_sample_takes_one_image_per_duplicate_group(project):
    rng = np.random.default_rng(0)
    for original in list_images(write_set(Path("bursts"), 6, seed=3, tint=35)):
        pixels = np.asarray(Image.open(original))
        for frame in range(9):
            noisy_pixels = rng.normal(pixels, 0.5).clip(0, 255).astype(np.uint8)
            Image.fromarray(noisy_pixels).save(original.with_stem(f"{original.stem}-{frame}"))
    fewshift.fit(**project.options | {"unlabeled": "bursts"}, out="run", overwrite=True)
    app = reopen_run()
    sample = app.answer_images("sample", 100)
    images = app.finish().metrics["images"]
    assert images["test"] == len({name[:-4].split("-")[0] for name in sample}) == len(sample) > 3
    assert images["unlabeled"] > 90


def test_refit_preserves_and_warns_about_unused_labels(project, cli):
    app = reopen_run()
    answered = app.answer_images("next", 3) + app.answer_images("next", 1, lambda name: "")
    saved, arguments = (
        project.labels.read_bytes(),
        to_flags(**project.options, out="run", overwrite=True),
    )
    result = cli("fit", *arguments)
    for text in (result.out, result.err, Path("run/report.html").read_text()):
        assert "leaves out 3 labels that run/labels.csv holds" in text
    assert project.labels.read_bytes() == saved
    suggested = fewshift.suggest(fewshift.load("run"), 500)
    assert not any(path.endswith(tuple(answered)) for path in suggested)
    assert "leaves out" not in cli("fit", *arguments, "--labeled", "run/labels.csv").err
    assert reopen_run().wait_for_state()["answers"] == 4


def test_blank_sheet_is_reused_and_labels_are_not_renamed_twice(project):
    swapped = {"rename": {"red": "blue", "blue": "red"}, "out": "run", "overwrite": True}
    fewshift.suggest(fewshift.fit(**project.options, **swapped), 30, project.labels)
    app = reopen_run()
    assert app.wait_for_state()["answers"] == 0
    app.answer_images("next", 2, lambda name: "red")
    assert len(read_csv(project.labels)) >= 30
    classes = reopen_run().wait_for_state()["classes"]
    assert {entry["name"]: entry["count"] for entry in classes}["red"] == 2
    assert app.finish().metrics["untold_paths"] == []


def test_undoing_only_label_removes_new_class(project):
    app = reopen_run()
    app.answer_images("next", 1, lambda name: "(none)")
    app.answer_images("next", 1, lambda name: "Violet")
    app.answer_images("next", 1, lambda name: " violet")
    app.wait_for_state()
    assert app.session.selection.names == ["blue", "green", "red", "Violet", "(none)"]
    assert sorted(app.session.snapshot.data.labels.values) == [3, 3, 4]
    for step in (2, 1, 0):
        app.session.undo_step(step)
    classes = app.wait_for_state()["classes"]
    assert [entry["name"] for entry in classes] == ["blue", "green", "red", "(none)"]
    assert app.finish().classes == ["blue", "green", "red"]


def test_new_images_are_accepted_only_in_original_run_directory(project, cli):
    write_set(Path("field/later"), 1, seed=9)
    assert len(reopen_run().session.row_by_digest) == 123
    shutil.copytree("run", "received")
    assert "leads to 3 images that it was not fitted on" in cli("label", "received").err


def set_custom_method(document):
    Path("untrusted.py").write_text("open('ran', 'w')")
    document["settings"]["method"] = "untrusted.py:Method"


def set_tuned_local_backbone(document):
    document["settings"]["backbone"] = "private.safetensors"
    document["identity"]["options"] |= {"tune": True, "architecture": "resnet18"}


@pytest.mark.parametrize(
    ("corrupt_run", "message"),
    [
        (lambda: edit_json("run/model.json", set_tuned_local_backbone), "needs the file private"),
        (lambda: shutil.rmtree("field"), "field, which is no longer there"),
        (
            lambda: edit_json("run/model.json", set_custom_method),
            "fitted with --method untrusted.py:Method",
        ),
        (lambda: Path("run/record.json").unlink(), "before fewshift 0.4"),
        (
            lambda: edit_json("run/model.json", lambda d: d["identity"]["options"].update(alpha=9)),
            "model.json has unusable settings: --alpha",
        ),
        (
            lambda: write_csv(Path("run/labels.csv"), [("../field/red/0.png", "gren")], HEADER),
            "Did you mean 'green'?",
        ),
        (
            lambda: write_csv(Path("run/labels.csv"), [("gone.png", "red")], HEADER),
            "labels.csv, line 2: there is no file",
        ),
        (lambda: Path("run/labels.csv").symlink_to("../other.csv"), "is not a plain file"),
    ],
)
def test_invalid_run_is_rejected_with_reason(project, cli, corrupt_run, message):
    corrupt_run()
    result = cli("label", "run", "--no-browser")
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("label_count", "trend", "can_measure", "verdict"),
    [
        (12, Trend(4, 0, False), True, advice.GO_ON),
        (24, Trend(8, 0, False), False, advice.GO_ON),
        (48, Trend(16, 0.1, False), True, advice.GO_ON),
        (48, Trend(16, 0.02, True), True, advice.MEASURE),
        (48, Trend(16, 0.02, True), False, advice.STOP),
        (90, None, True, advice.MEASURE),
        (90, Trend(30, 0.1, False), False, advice.GO_ON),
    ],
)
def test_stop_advice_requires_convergence_and_measurement(label_count, trend, can_measure, verdict):
    status = EvaluationStatus(label_count, {}, NO_FIGURE, trend, RESULTS)
    assert advice.choose_advice(status, 4, can_measure).verdict == verdict


def test_convergence_check_has_hysteresis():
    def check_convergence(changed):
        predictions_by_count = {30: np.arange(100) < changed, 60: np.zeros(100, bool)}
        curve._checkpoints = {
            n: SimpleNamespace(predictions=p, results=RESULTS, target=None)
            for n, p in predictions_by_count.items()
        }
        return curve.get_status(snapshot).trend.has_converged

    curve, dataset = LearningCurve(None, {}, 0), SimpleNamespace(sets={"test": []})
    snapshot = SimpleNamespace(label_count=60, base=SimpleNamespace(dataset=dataset))
    curve._score_checkpoints = lambda *_: {}
    assert list(map(check_convergence, [5, 3, 5, 7, 5])) == [False, True, True, False, False]


@pytest.mark.parametrize(
    ("accuracy", "radius", "can_tune", "is_advised"),
    [
        (0.7, 0.1, True, True),
        (0.7, 0.2, True, False),
        (0.95, 0.04, True, False),
        (0.7, 0.1, False, False),
    ],
)
def test_tuning_is_advised_only_for_conclusive_low_accuracy(accuracy, radius, can_tune, is_advised):
    interval = Interval(value=accuracy, low=accuracy - radius, high=accuracy + radius)
    status = EvaluationStatus(48, {}, AccuracySummary(interval, ""), Trend(16, 0.02, True), RESULTS)
    assert ("--tune" in advice.choose_advice(status, 4, False, can_tune).reason) == is_advised


def test_tuned_run_uses_untuned_backbone_until_finish(task, tmp_path):
    untuned = fewshift.fit(**task).encoder.description
    fewshift.fit(**task, tune=True, steps=3, out=tmp_path / "tuned")
    app = reopen_run(tmp_path / "tuned")
    assert app.session.snapshot.base.store.encoder.description == untuned
    app.answer_images("next", 2)
    finished = app.finish()
    assert finished.metrics["images"]["labeled"] == 8
    assert finished.encoder.description.weights_digest != untuned.weights_digest


def test_labels_from_another_target_are_not_trained_on_or_scored(project):
    app = reopen_run()
    app.answer_images("next", 3), app.answer_images("sample", 4)
    saved = project.labels.read_bytes()
    options = project.options | {"unlabeled": write_set(Path("other"), 10, seed=9, tint=-20)}
    fewshift.fit(**options, out="run", overwrite=True)
    for _ in range(2):  # after Finish, labels.csv is among the run's settings
        app = reopen_run()
        assert app.wait_for_state()["answers"] == 0
        metrics = app.finish().metrics
        assert (metrics["images"]["labeled"], metrics["test"]) == (0, None)
    assert project.labels.read_bytes() == saved


def test_app_tolerates_deleted_or_replaced_image(project):
    deleted, replaced, _ = (Path("field", name) for name in reopen_run().answer_images("next", 3))
    deleted.unlink()
    shutil.copy(list_images(write_set(Path("new"), 1, seed=9))[0], replaced)
    app = reopen_run()
    assert app.wait_for_state()["answers"] == 1
    assert app.finish().metrics["images"]["labeled"] == 1
    assert len(read_csv(project.labels)) == 3


def test_run_fitted_from_data_frames_can_be_labeled(project):
    frame = {"path": list_images(Path("field"))}
    fewshift.fit(**project.options | {"unlabeled": frame}, out="run", overwrite=True)
    (app := reopen_run()).answer_images("next", 2)
    assert (
        app.finish().metrics["images"] | {"labeled": 2, "unlabeled": 118}
        == app.finish().metrics["images"]
    )
