"""Editing the classes and labels that come from files other than `labels.csv`."""

import shlex
import shutil
from pathlib import Path

import fewshift
from fewshift.app.session import Answer
from fewshift.app.views import render_saved_model
from fewshift.ui.accuracy import summarize_run
from tests.helpers import TINY, list_images, write_csv
from tests.ui.pages import get_true_label
from tests.ui.sessions import reopen_run


def finish_and_compare(app):
    """Return the classes, after checking that Finish agrees with the app."""
    assert app.wait_for_state()["unfitted"]
    model = app.finish()
    live, finished = app.session.status.summary, summarize_run(model.record)
    assert (model.classes, finished.detail) == (app.session.snapshot.names[:-1], live.detail)
    assert reopen_run().wait_for_state()["unfitted"] == 0
    return model.classes


def test_class_of_a_sheet_is_renamed_and_removed(project):
    field = list_images(Path("field"))
    rows = [(path, get_true_label(path), "") for path in field[::10]]
    rows += [(path, "cardbaord", "new class") for path in field[1:3]]
    sheet = write_csv(Path("sheet.csv"), rows, ("path", "label", "note"))
    original = sheet.read_bytes()
    fewshift.fit(**project.options, labeled=sheet, out="run", overwrite=True)
    app = reopen_run()
    origins = {each["name"]: each["origin"] for each in app.wait_for_state()["classes"]}
    assert (origins["cardbaord"], origins["red"]) == (None, "--source")

    step = app.session.edit_class("cardbaord", "cardboard")
    assert finish_and_compare(app) == ["blue", "cardboard", "green", "red"]
    app.session.undo_step(step)
    assert app.finish().classes == ["blue", "cardbaord", "green", "red"]

    app = reopen_run()
    first, _ = [k for k, label in app.session.labels.items() if label == "cardbaord"]
    app.session.edit_class("cardbaord", None)
    assert finish_and_compare(app) == ["blue", "green", "red"]

    app = reopen_run()
    assert (app.session.get_label(first), app.wait_for_state()["untold"]) == (None, 0)
    app.session.save_answers([Answer(first, "blue", "informative")])
    assert app.finish().metrics["images"]["labeled"] == 13
    assert sheet.read_bytes() == original


def test_class_directories_without_a_source_are_merged_and_cleared(project):
    shutil.copy("source/red/0.png", "source/red/copy.png")
    fewshift.fit(**TINY, labeled="source", unlabeled="field", out="run", overwrite=True)
    app = reopen_run()
    blue = next(k for k, label in app.session.labels.items() if label == "blue")
    app.session.save_answers([Answer(blue, None, was="blue")])
    app.session.edit_class("red", "green")
    assert finish_and_compare(app) == ["blue", "green"]
    assert blue in reopen_run().session.row_by_digest


def test_rename_command_changes_a_source_class_and_keeps_the_answers(project, cli):
    reopen_run().answer_images("next", 2, lambda name: "red")
    command = render_saved_model(fewshift.load("run"), Path("run"))["renameCommand"]
    assert cli(*shlex.split(command.replace("OLD=NEW", "red=warm"))[1:]).status == 0
    counts = {each["name"]: each["count"] for each in reopen_run().wait_for_state()["classes"]}
    assert counts == {"blue": 0, "green": 0, "warm": 2, "(none)": 0}
