import json

import pytest
from PIL import Image

import fewshift
from fewshift.ui import messages
from tests.helpers import TINY, list_images, to_flags, write_csv, write_set
from tests.ui.pages import write_stripes


@pytest.fixture
def scored(tmp_path):
    """The model is wrong on the four "red" images, which are blue."""
    return write_set(tmp_path / "test", 4, seed=8, tint=35, names={"red": "blue", "green": "green"})


@pytest.fixture
def old_model(scored, tmp_path):
    """Right on one red and one green, and silent on the last red."""
    labels = ["Green", "red", "red", "other", "red", "blue", "blue"]
    return write_csv(tmp_path / "old.csv", zip(list_images(scored), labels, strict=False))


def test_confusion_intervals_and_the_old_model(tiny_run, scored, old_model, tmp_path, cli):
    words = "evaluate", tiny_run.out, scored, "--compare", old_model
    done = cli(*words, "--json", "--report", tmp_path / "scores.html")
    result = json.loads(done.out)
    assert result["confusion"] == {"green": {"green": 4}, "red": {"blue": 4}}
    assert result["per_class"]["green"]["low"] == pytest.approx(4 / (4 + 1.6449**2), abs=1e-4)
    comparison = result["comparison"]
    assert [comparison[key] for key in ("images", "fixed", "broken")] == [7, 3, 1]
    reach = 1.6449 * ((3.5 + 1.5) - (3.5 - 1.5) ** 2 / 9) ** 0.5 / 9
    interval = comparison["low"], comparison["high"]
    assert interval == pytest.approx((2 / 9 - reach, 2 / 9 + reach), abs=1e-4)
    assert "lacks 1 image" in done.err
    assert "not classes: other" in done.err
    for text in (cli(*words).out, (tmp_path / "scores.html").read_text()):
        assert "corrects 3 mistakes and makes 1 new one" in text
    assert "Move it" in cli(*words, "--report", old_model).err


def test_fit_compares_on_its_test_set_beside_the_baselines(task, scored, old_model, tmp_path, cli):
    done = cli("fit", *to_flags(**task, test=scored, compare=old_model, out=tmp_path / "run"))
    for text in (done.out, (tmp_path / "run/report.html").read_text()):
        assert "corrects 3 mistakes" in text
    estimates = fewshift.load(tmp_path / "run").metrics["estimates"]
    assert [estimates[name]["value"] for name in ("model", "probe")] == [0.5, 0.5]
    assert all(messages.CLASSIFIERS[name] in done.out for name in ("source_only", "probe"))


def test_corrections_in_a_table_of_predictions_are_not_credited_to_its_model(tiny_run, tmp_path):
    rows = [(path, path.parent.name, "red") for path in list_images(tiny_run.labeled)]
    edited = write_csv(tmp_path / "edited.csv", rows, ("path", "label", "predicted"))
    result = fewshift.evaluate(fewshift.load(tiny_run.out), tiny_run.labeled, compare=edited)
    assert result["comparison"]["other_accuracy"] == pytest.approx(1 / 3)


def test_a_file_about_other_images_is_refused_before_training(
    task, scored, tmp_path, backbone_passes
):
    other = write_csv(tmp_path / "old.csv", [(path, "red") for path in list_images(task["source"])])
    with pytest.raises(fewshift.InputError, match="lists none of the images"):
        fewshift.fit(**task, test=scored, compare=other)
    assert not backbone_passes


def test_copies_and_groups_of_training_images_are_announced(task, tmp_path, caplog):
    def grouped(name, paths, group):
        rows = [(path, path.parent.name, group(path)) for path in paths]
        return write_csv(tmp_path / name, rows, ("path", "label", "group"))

    task["labeled"] = grouped("labeled.csv", list_images(task["labeled"]), lambda p: f"P{p.stem}")
    fewshift.fit(**task, out=tmp_path / "run")
    new = write_set(tmp_path / "new", 3, seed=6, tint=35)
    Image.open(task["source"] / "red/0.png").save(new / "red/resaved.png", compress_level=0)
    test = grouped("test.csv", list_images(new), lambda path: f"p{path.stem}")
    result = fewshift.evaluate(fewshift.load(tmp_path / "run"), test)
    assert (result["trained_on"]["with_labels"], result["shares_group"]["with_labels"]) == (1, 6)
    assert "group" in caplog.text


def test_unknown_class_is_scored_and_compared_with_a_run(tiny_run, tmp_path, cli):
    names = {"red": "red", "green": "green", "sea": "blue"}
    options = {"source": write_set(tmp_path / "source", 6, seed=1, names=names)}
    options["unlabeled"] = write_set(tmp_path / "field", 6, seed=2, tint=35, names=names)
    newer = fewshift.fit(**options, **TINY, out=tmp_path / "newer")
    test = write_set(tmp_path / "test", 3, seed=8, tint=35, names=names)

    done = cli("evaluate", tiny_run.out, test, "--compare", tmp_path / "newer", "--json")
    result = json.loads(done.out)
    assert (result["unknown_classes"], result["confusion"]["sea"]) == (["sea"], {"blue": 3})
    assert result["accuracy"] == pytest.approx(2 / 3)
    assert [result["comparison"][key] for key in ("images", "fixed", "broken")] == [9, 0, 3]
    assert "no class sea, so it is wrong on 3 images" in done.err
    comparison = fewshift.evaluate(newer, test, compare=fewshift.load(tiny_run.out))["comparison"]
    assert (comparison["fixed"], comparison["broken"]) == (3, 0)
    refitted = fewshift.fit(**options, **TINY, test=test, compare=tiny_run.out)
    assert refitted.metrics["test"]["comparison"] == comparison
    done = cli("evaluate", tmp_path / "newer", tiny_run.labeled, "--compare", tiny_run.out)
    assert "trained on the labels of 6 of these images" in done.err


def test_rejected_image_is_not_credited_to_an_unknown_class(tiny_run, tmp_path):
    test = write_set(tmp_path / "test", 1, seed=8, tint=35)
    write_stripes(test / "stripes", 2)
    write_stripes(test / "(none)", 3)
    confusion = fewshift.evaluate(fewshift.load(tiny_run.out), test)["confusion"]
    assert (confusion["stripes"], confusion["(none)"]) == ({"(none)": 2}, {"(none)": 3})


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["red", "gren"], "Did you mean 'green'"),
        (["red", "N/A"], "missing value"),
        (["0", "1"], "none of its labels"),
    ],
)
def test_label_that_is_unlikely_to_be_a_class_is_rejected(tiny_run, tmp_path, labels, message):
    table = write_csv(tmp_path / "t.csv", zip(list_images(tiny_run.labeled), labels, strict=False))
    with pytest.raises(fewshift.InputError, match=message):
        fewshift.evaluate(fewshift.load(tiny_run.out), table)
