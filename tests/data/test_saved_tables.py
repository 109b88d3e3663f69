"""Label files as R, pandas and labelling tools save them."""

import json

import pandas as pd
import pytest

from fewshift import InputError
from fewshift.data import duplicates
from fewshift.data.columns import Columns
from fewshift.data.digests import hash_image_file
from fewshift.data.images import InputImage, scan_images
from fewshift.data.listing import Lister
from fewshift.data.reading import read_dataset
from fewshift.data.rows import CONFIRMED, CORRECTED, INFORMATIVE, PREDICTED, Row
from fewshift.model.label_file import LabelFile
from fewshift.options.inputs import InputOptions
from tests.helpers import list_images, write_csv, write_set

PREDICTION_HEADER = ("path", "label", "confidence", "problem", "model", "predicted", "checked")


@pytest.fixture
def paths(tmp_path):
    return list(map(str, list_images(write_set(tmp_path / "images", 1, seed=0))))


def read_field(source, field, **columns):
    rows = Lister(columns=Columns(**columns)).read(source, labeled=True).rows
    return [getattr(row, field) for row in rows]


@pytest.mark.parametrize(
    ("labels", "checked", "expected"),
    [
        ("0 1 0", "NA NA yes", [PREDICTED, PREDICTED, CONFIRMED]),  # R's write.csv
        ("0.0 1.0 1.0", "1.0 0.0 0.0", [CONFIRMED, PREDICTED, CORRECTED]),  # pandas' floats
    ],
)
def test_resaved_predictions_do_not_become_labels(paths, tmp_path, labels, checked, expected):
    cells = zip(paths, labels.split(), "010", checked.split(), strict=True)
    rows = [(path, label, 0.9, "", "m", *others) for path, label, *others in cells]
    assert read_field(write_csv(tmp_path / "p.csv", rows, PREDICTION_HEADER), "picked") == expected


def test_manual_answers_beside_predictions_are_all_labels(paths, tmp_path):
    rows = [(path, "a", 0.9, "", "m", "a", "", "a") for path in paths]
    table = write_csv(tmp_path / "p.csv", rows, (*PREDICTION_HEADER, "truth"))
    assert read_field(table, "picked", label="truth") == [""] * 3
    assert read_field(table, "picked", label="label") == [PREDICTED] * 3

    annotations = [{"result": [{"from_name": "choice", "value": {"choices": ["a"]}}]}]
    imported = (dict(zip(PREDICTION_HEADER, row, strict=False)) for row in rows)
    tasks = [{"data": data, "annotations": annotations} for data in imported]
    (export := tmp_path / "export.json").write_text(json.dumps(tasks))
    assert read_field(export, "picked") == [""] * 3


def test_float_groups_and_renamed_labels_match_integers(paths, tmp_path):
    rows = zip(paths, ["0.0", "1.0", "1.0"], ["17.0", "17", ""], strict=True)
    table = write_csv(tmp_path / "labels.csv", rows, ("path", "label", "group"))
    dataset = read_dataset(InputOptions(labeled=table, rename={"0": "cat", "1": "dog"}))
    assert dataset.classes == ["cat", "dog"]
    assert [example.group for example in dataset.sets["labeled"]] == ["17", "17", ""]


def test_boolean_one_hot_frame_is_read(paths):
    frame = pd.get_dummies(pd.Series(["a", "b", "a"])).assign(path=paths)
    assert read_field(frame, "label") == ["a", "b", "a"]


@pytest.mark.parametrize("label", ["['a', 'b']", "{'choices': ['a', 'b']}", [1, 2]])
def test_several_labels_are_rejected(paths, label):
    with pytest.raises(InputError, match="several labels"):
        read_field({"path": paths[:1], "label": [label]}, "label")


def test_label_studio_python_literals_and_urls_without_project_are_read(paths, tmp_path):
    row = ("/data/upload/0123abcd-0.png", 1, 1, "[{'taxonomy': [['cold', 'blue']]}]")
    header = ("image", "annotator", "annotation_id", "colour")
    (result,) = (
        Lister().read(write_csv(tmp_path / "images/blue/e.csv", [row], header), labeled=True).rows
    )
    assert (result.path, result.label) == (paths[0], "blue")


def test_answer_keeps_numbers_and_formulas_in_other_cells(paths, tmp_path):
    cells = "-3,=C2*2,'=text,-5 degrees"
    (tmp_path / "labels.csv").write_text(f"path,label,t,u,v,note\nimages/blue/0.png,,{cells}\n")
    file = LabelFile(tmp_path, Lister())
    file.save({hash_image_file(paths[0]): Row(paths[0], "=a", "", INFORMATIVE)})
    assert f"images/blue/0.png,'=a,{cells},informative," in file.path.read_text()


def test_pixel_comparisons_decode_each_image_once(paths, monkeypatch):
    decoded, decode = [], InputImage.decode
    monkeypatch.setattr(InputImage, "decode", lambda i, n: decoded.append(i.name) or decode(i, n))
    images = scan_images(paths)
    matches = [duplicates.compare_pixels(a, b) for a in images for b in images]
    assert (sum(matches), decoded) == (3, paths)
