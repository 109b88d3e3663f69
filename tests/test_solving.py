"""End-to-end tests of the default method."""

import numpy as np
import pytest

import fewshift
from fewshift.options.loading import load_settings
from fewshift.workflow.learner import create_learner
from tests.helpers import (
    TINY,
    have_same_weights,
    list_images,
    read_csv,
    to_flags,
    write_patterns,
    write_set,
    write_task,
)

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture
def separable_task(tmp_path):
    return write_task(tmp_path, write_patterns) | TINY


def test_fit_reports_accuracy_estimate_and_baselines(separable_task, tmp_path, cli):
    separable_task["labeled"] = write_patterns(tmp_path / "many", 12, seed=4, tint=35)
    result = cli("fit", *to_flags(**separable_task, out=tmp_path / "run"))
    assert (result.status, result.err) == (0, "")
    for phrase in ("spread with SLA", "36 labels", "commonest"):
        assert phrase in result.out
    model = fewshift.load(tmp_path / "run")
    estimate = model.metrics["estimated_accuracy"]
    assert 0.7 < estimate["low"] < estimate["value"] <= estimate["high"] <= 1
    assert model.metrics["estimates"]["commonest_class"]["value"] == pytest.approx(1 / 3, abs=0.1)
    images = list_images(separable_task["unlabeled"])
    assert model.predict(images) == [path.parent.name for path in images]
    saved_confidences = [
        float(row["confidence"]) for row in read_csv(tmp_path / "run/predictions.csv")
    ]
    np.testing.assert_allclose(
        model.predict_proba(images).max(axis=1), saved_confidences, atol=1e-5
    )


def test_summary_says_when_labels_are_too_few_to_estimate(task, tmp_path, cli):
    # One of the two labels of a class is wrong, so the labels and the prior disagree.
    (task["labeled"] / "red/0.png").rename(task["labeled"] / "blue/wrong.png")
    (task["labeled"] / "blue/0.png").rename(task["labeled"] / "red/wrong.png")
    assert "labels cannot tell" in cli("fit", *to_flags(**task, out=tmp_path / "run")).out


def test_estimate_is_none_without_target_labels(separable_task):
    model = fewshift.fit(**separable_task | {"labeled": None})
    assert model.metrics["estimated_accuracy"] is None
    assert fewshift.evaluate(model, separable_task["unlabeled"])["accuracy"] == 1


def test_test_set_is_scored_and_does_not_affect_weights(separable_task, tmp_path):
    mislabeled = write_patterns(tmp_path / "test", 3, seed=8, tint=35)
    for path in list_images(mislabeled / "blue"):
        path.rename(mislabeled / "red" / f"blue-{path.name}")
    with_test_set = fewshift.fit(**separable_task, test=mislabeled)
    assert have_same_weights(with_test_set, fewshift.fit(**separable_task))
    assert with_test_set.metrics["estimated_by"] == "test"
    assert [with_test_set.metrics["estimates"][name]["value"] for name in ("model", "probe")] == [
        6 / 9
    ] * 2


def test_sla_can_be_disabled(task):
    assert not have_same_weights(fewshift.fit(**task, sla=False), fewshift.fit(**task))


def test_solver_warns_about_ignored_loop_options(task, caplog):
    fewshift.fit(**task, steps=7)
    assert "ignores --steps" in caplog.text


def test_only_default_method_subsamples_large_source(task, tmp_path):
    write_set(task["source"], 210, seed=1)
    source_counts = [
        fewshift.check(**task, **options)["images"]["source"]
        for options in ({}, {"source_per_class": 999}, {"method": "st", "steps": 1})
    ]
    assert source_counts == [600, 630, 630]
    learner = create_learner(load_settings(task).learner)
    assert [learner.get_source_limit(100, images) for images in (50, 5000)] == [20, 100]


def test_warm_start_finetune_updates_only_last_block(separable_task):
    options = {"mode": "finetune", "warm_start": True, "last_blocks": 1, "head_rate": 1e-9}
    frozen, tuned = (
        fewshift.fit(**separable_task),
        fewshift.fit(**separable_task, **options, steps=1),
    )
    assert fewshift.evaluate(tuned, separable_task["unlabeled"])["accuracy"] > 0.9
    changed = {
        name.split(".")[0]
        for name, value in tuned.encoder.weights.items()
        if name.endswith(".weight") and not np.array_equal(value, frozen.encoder.weights[name])
    }
    assert changed == {"layer4"}
