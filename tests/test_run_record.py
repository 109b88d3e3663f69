"""Commands read `record.json`, not the derived files that users may edit."""

import copy
import errno
import json
import pickle
import shlex
import shutil
from pathlib import Path

import filelock
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageSequence

import fewshift
from tests.helpers import TINY, list_images, read_csv, to_flags, write_csv, write_set

pytestmark = pytest.mark.usefixtures("shared_cache")

OPTIONS = TINY | {"source": "source", "unlabeled": "field"}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_set(Path("source"), 6, seed=1)
    write_set(Path("field"), 12, seed=2, tint=35)
    return fewshift.fit(**OPTIONS, out="run")


def rewrite_csv(file, rows):
    write_csv(Path(file), [row.values() for row in rows], rows[0].keys())


def label_sheet(file):
    rows = [row | {"label": Path(row["path"]).parent.name} for row in read_csv(Path(file))]
    rewrite_csv(file, rows)
    return {row["digest"] for row in rows}


def test_editing_derived_files_does_not_affect_loaded_run(model):
    expected = fewshift.suggest(fewshift.load("run"), 12, random=True), model.metrics
    assert json.loads(Path("run/metrics.json").read_text()) == model.metrics
    rewrite_csv("run/predictions.csv", read_csv(Path("run/predictions.csv"))[:15])
    Path("run/metrics.json").write_text("{}")
    loaded = fewshift.load("run")
    assert (fewshift.suggest(loaded, 12, random=True), loaded.metrics) == expected


@pytest.mark.parametrize("deleted", ["metrics.json", "record.json"])
def test_edited_predictions_are_backed_up_when_run_file_is_missing(model, deleted):
    Path("run/predictions.csv").write_text("path,label\na.png,mine\n")
    Path("run", deleted).unlink()
    fewshift.fit(**OPTIONS, out="run", overwrite=True)
    assert "mine" in Path("run/predictions-edited-1.csv").read_text()


def test_format_4_run_keeps_metrics_and_images(model):
    expected = fewshift.suggest(model, 5), model.metrics
    document = json.loads(Path("run/model.json").read_text())
    Path("run/model.json").write_text(json.dumps(document | {"format_version": 4}))
    Path("run/record.json").unlink()
    fewshift.load("run").save("again")
    for directory in ("run", "again"):
        loaded = fewshift.load(directory)
        assert (fewshift.suggest(loaded, 5), loaded.metrics) == expected
    rewrite_csv("run/predictions.csv", read_csv(Path("run/predictions.csv"))[:15])
    with pytest.raises(fewshift.InputError, match="--images"):
        fewshift.suggest(fewshift.load("run"), 5, random=True)


def test_save_warns_about_unused_labels(model, caplog):
    write_csv(Path("run/labels.csv"), [("../field/red/0.png", "red")])
    fewshift.fit(**OPTIONS, alpha=0.1).save("run", overwrite=True)
    for text in (caplog.text, Path("run/report.html").read_text()):
        assert "leaves out 1 label" in text


def test_suggest_does_not_overwrite_predictions_or_another_page(model, cli):
    assert cli("predict", "run", "field", "--out", "out.csv").status == 0
    assert "may hold your labels" in cli("suggest", "run", "--count", 3, "--out", "out.csv").err
    for _ in range(2):
        assert cli("suggest", "run", "--count", 3, "--out", "sheet.csv").status == 0
    page = Path("sheet.html").read_bytes()
    assert "not saved yet" in cli("suggest", "run", "--count", 4, "--out", "sheet.csv").err
    assert Path("sheet.html").read_bytes() == page


def test_second_sheet_excludes_images_of_first(model, cli):
    cli("suggest", "run", "--count", 6, "--out", "one/sheet.csv")
    first = label_sheet("one/sheet.csv")
    command = cli("suggest", "run", "--count", 6, "--out", "two/sheet.csv").out.splitlines()[-1]
    assert not first & label_sheet("two/sheet.csv")
    assert cli(*shlex.split(command)[1:]).status == 0
    assert fewshift.load("run").metrics["images"]["labeled"] == 12


def test_repeated_options_are_all_used_or_rejected(model, cli):
    extra = {
        role: write_set(Path(role + "2"), 1, seed)
        for seed, role in enumerate(("source", "unlabeled"), 5)
    }
    tests = [write_set(Path(f"test{seed}"), 1, seed) for seed in (7, 8)]
    label_files = [write_csv(Path(f"{n}.csv"), [(f"field/red/{n}.png", "red")]) for n in (1, 2)]
    Path("run.toml").write_text('labeled = "1.csv"')
    arguments = to_flags(
        **OPTIONS, test=tests, labeled=label_files[1], config="run.toml", out="more"
    ) + to_flags(**extra)
    assert cli("fit", *arguments).status == 0
    expected = {"source": 21, "labeled": 2, "unlabeled": 37, "validation": 0, "test": 6}
    assert fewshift.load("more").metrics["images"] == expected
    assert "--out takes one value" in cli("fit", *arguments, "--out", "other").err
    assert "only one value" in cli("fit", *arguments, "--rename", "red=a", "--rename", "red=b").err


def test_data_frames_are_accepted_as_tables(model):
    paths = list_images(Path("field"))
    frame = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    fitted = fewshift.fit(**OPTIONS | {"unlabeled": frame}, labeled=frame[::4], min_precision=0.6)
    table = pd.DataFrame(fitted.predict_table(frame))
    assert " ".join(table) == "path label confidence problem review digest model predicted checked"
    assert list(table["label"]) == fitted.predict("field")
    assert fewshift.evaluate(fitted, frame, compare=table)["comparison"]["gain"] == 0
    assert len(fewshift.suggest(fitted, 2, images=frame)) == 2


def test_model_can_be_pickled_and_copied_after_predict(model, default_run):
    for original in (model, fewshift.load(default_run.out)):
        expected = original.predict_proba("field")
        for duplicate in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
            np.testing.assert_array_equal(duplicate.predict_proba("field"), expected)
            assert duplicate.metrics == original.metrics


def test_iterator_reusing_one_image_yields_every_frame(model):
    pages = [Image.open(f"field/{name}/0.png") for name in model.classes]
    pages[0].save("pages.tif", save_all=True, append_images=pages[1:])
    actual = model.predict_proba(ImageSequence.Iterator(Image.open("pages.tif")))
    np.testing.assert_array_equal(actual, model.predict_proba(pages))


@pytest.mark.parametrize("loaded", [False, True])
def test_opened_jpeg_predicts_same_as_its_path(model, loaded):
    Image.open("field/red/0.png").resize((1600, 1200), Image.Resampling.NEAREST).save("large.jpg")
    image = Image.open("large.jpg")
    if loaded:
        image.load()
    np.testing.assert_array_equal(model.predict_proba(image), model.predict_proba("large.jpg"))
    image.paste("blue", (0, 0, 1600, 1200))
    np.testing.assert_array_equal(
        model.predict_proba(image), model.predict_proba(np.asarray(image))
    )


def test_terminal_escape_codes_in_names_are_escaped(model, cli):
    shutil.move("source/red", "source/\x1b[2Jred")
    Path("field/\x1b]0;title\x07.txt").touch()
    result = cli("fit", *to_flags(**OPTIONS, out="-run"))
    assert "\x1b" not in result.out + result.err
    assert r"\x1b[2Jred" in result.out
    predict = next(line for line in result.out.splitlines() if "fewshift predict" in line)
    assert cli(*shlex.split(predict)[1:]).status == 0


def test_fit_works_on_file_system_without_locks(model, monkeypatch):
    def fail_to_lock(*args, **kwargs):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", fail_to_lock, raising=False)
    assert fewshift.fit(**OPTIONS, out="nfs").classes == fewshift.load("nfs").classes
