"""The terminal and the pages show the same figure and warnings."""

import html

import pytest

import fewshift
from fewshift.evaluation.scores import score_predictions
from fewshift.ui import messages
from fewshift.ui.accuracy import format_percent, summarize_run
from tests.helpers import list_images, to_flags, write_csv, write_set

HEADER = ("path", "label", "picked", "note")


@pytest.mark.parametrize(
    ("proportion", "digits", "expected"),
    [
        (37 / 40, 0, "93%"),
        (0.575, 0, "58%"),
        (0.996, 0, "99%"),
        (0.996, 1, "99.6%"),
        (0.001, 0, "1%"),
        (-1e-17, 0, "0%"),
        (1 - 1e-16, 0, "100%"),
    ],
)
def test_percent_rounds_half_up_and_not_to_the_extremes(proportion, digits, expected):
    assert format_percent(proportion, digits) == expected


def test_class_without_errors_is_not_ranked_weakest():
    labels, predicted = [0] * 2 + [1] * 40, [0] * 3 + [1] * 39
    score = score_predictions(labels, predicted, range(42), ["rare", "common"])
    assert [name for name, _ in messages.rank_classes(score.per_class)] == ["common", "rare"]


@pytest.mark.parametrize(
    ("picked", "per_class", "headline"),
    [
        ("random", 10, "Right on about 100% of your images"),
        ("random", 1, "These are too few test images"),
        ("informative", 10, "These images cannot tell"),
    ],
)
def test_fit_and_evaluate_show_one_summary(task, tmp_path, cli, picked, per_class, headline):
    skipped, *images = list_images(write_set(tmp_path / "test", per_class, seed=8, tint=35))
    rows = [(skipped, "", picked, "cannot tell"), *((p, p.parent.name, picked, "") for p in images)]
    test, run, page = write_csv(tmp_path / "t.csv", rows, HEADER), tmp_path / "run", "scores.html"
    fitted = cli("fit", *to_flags(**task, test=test, out=run))
    evaluated = cli("evaluate", run, test, "--report", run / page)
    pages = [html.unescape((run / name).read_text("utf-8")) for name in ("report.html", page)]

    summary = summarize_run(fewshift.load(run).record)
    assert summary.headline.startswith(headline)
    assert len(summary.warnings) == 1 + (picked == "informative")
    assert summary.interval.low < len(images) / len(rows)
    for text in (fitted.out, evaluated.out + evaluated.err, *pages):
        for sentence in (summary.headline, summary.detail, *summary.warnings):
            assert sentence in text
    assert ("--random" in fitted.out) != summary.is_conclusive
    assert f"the model in {run}" in pages[1]


def test_skipped_images_are_named_and_shown(task, tmp_path, cli):
    skipped = list_images(task["unlabeled"])[:2]
    rows = [(path, "", "informative", "cannot tell") for path in skipped]
    task["labeled"] = [task["labeled"], write_csv(tmp_path / "sheet.csv", rows, HEADER)]
    output = cli("fit", *to_flags(**task, out=tmp_path / "run")).out
    assert f"you skipped 2 images. Label {skipped[0]}, {skipped[1]} too" in output
    assert (tmp_path / "run/report.html").read_text("utf-8").count("<b>cannot tell</b>") == 2
