"""Third-party label formats are parsed with the semantics of the exporting tool."""

import json

import pandas as pd
import pytest

from fewshift import InputError
from fewshift.data.columns import Columns
from fewshift.data.listing import Lister
from fewshift.data.reading import read_dataset
from fewshift.options.inputs import InputOptions
from tests.helpers import list_images, write_csv, write_set


@pytest.fixture
def read_labels(tmp_path):
    """Return a function that writes a label file and parses it into {file name: label}."""

    def write_and_read(name, content, label_column=None, directory=""):
        (tmp_path / directory).mkdir(exist_ok=True)
        for image in ("a.png", "b c.png", "0a1b2c3d-d.png"):
            (tmp_path / directory / image).touch()
        if not isinstance(content, str):
            is_lines = name.endswith("l")
            content = "\n".join(map(json.dumps, content)) if is_lines else json.dumps(content)
        (tmp_path / name).write_text(content)
        lister = Lister(columns=Columns(label=label_column))
        return {
            r.path.rsplit("/")[-1]: r.label for r in lister.read_rows(tmp_path / name, labeled=True)
        }

    return write_and_read


def make_task(image, *results, **data):
    results = [{"from_name": name, "value": value} for name, value in results]
    return {"data": {"image": image, **data}, "annotations": [{"result": results}]}


def test_prodigy_labels_count_only_when_accepted(read_labels):
    answers = [("a.png", "dog", "reject"), ("a.png", "cat", "accept"), ("b c.png", "dog", "ignore")]
    rows = [{"image": image, "label": label, "answer": answer} for image, label, answer in answers]
    assert read_labels("l.jsonl", rows) == {"a.png": "cat", "b c.png": ""}


def test_prodigy_choices_are_read_from_accept(read_labels):
    rows = [
        {
            "image": "data:image/png;base64,AA",
            "path": "a.png",
            "accept": ["cat"],
            "answer": "accept",
        },
        {
            "image": "data:image/png;base64,AA",
            "path": "b c.png",
            "accept": ["cat"],
            "answer": "reject",
        },
    ]
    assert read_labels("l.jsonl", rows) == {"a.png": "cat", "b c.png": ""}


def test_answer_column_of_classes_is_not_parsed_as_prodigy(read_labels):
    content = "path,answer\na.png,accept\nb c.png,reject"
    assert read_labels("l.csv", content, "answer") == {"a.png": "accept", "b c.png": "reject"}


@pytest.mark.parametrize("question", ["choice", "defect"])
def test_label_studio_csv_with_imported_label_is_ambiguous(read_labels, question):
    content = f"annotation_id,annotator,image,label,{question}\n1,1,a.png,old,new"
    with pytest.raises(InputError, match=f"'label' and '{question}'.*--label-column"):
        read_labels("l.csv", content)
    assert read_labels("l.csv", content, question) == {"a.png": "new"}


def test_label_studio_json_prefers_annotation_and_separates_questions(read_labels):
    tasks = [
        make_task("a.png", ("animal", {"choices": ["cat"]}), label="old"),
        make_task("b c.png", label="old"),
    ]
    assert read_labels("l.json", tasks) == {"a.png": "cat", "b c.png": ""}
    tasks[1] = make_task("b c.png", ("quality", {"choices": ["blurry"]}))
    with pytest.raises(InputError, match="'animal' and 'quality'"):
        read_labels("l.json", tasks)
    assert read_labels("l.json", tasks, "animal") == {"a.png": "cat", "b c.png": ""}


def test_label_studio_taxonomy_uses_leaf_unless_ambiguous(read_labels):
    branches = {
        "a.png": ["pet", "cat"],
        "b c.png": ["pet", "other"],
        "0a1b2c3d-d.png": ["wild", "other"],
    }
    tasks = [make_task(name, ("t", {"taxonomy": [branch]})) for name, branch in branches.items()]
    assert list(read_labels("l.json", tasks).values()) == ["cat", "pet/other", "wild/other"]
    cell = json.dumps([{"taxonomy": [["pet", "cat"]]}]).replace('"', '""')
    content = f'annotation_id,annotator,image,t\n1,1,a.png,"{cell}"'
    assert read_labels("l.csv", content) == {"a.png": "cat"}


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("/data/upload/1/0a1b2c3d-d.png", "0a1b2c3d-d.png"),
        ("/data/upload/1/ffffffff-a.png", "a.png"),
        ("data/local-files/?d=b%20c.png", "b c.png"),
        ("http://localhost:8080/data/local-files/?d=a.png", "a.png"),
    ],
)
def test_label_studio_urls_resolve(read_labels, url, name):
    assert read_labels("l.csv", f"image,choice\n{url},cat") == {name: "cat"}


def test_uploads_with_same_name_do_not_resolve_to_one_file(read_labels):
    content = "image,choice\n/data/upload/1/00000001-a.png,cat\n/data/upload/1/00000002-a.png,cat"
    with pytest.raises(InputError, match="there is no file"):
        read_labels("l.csv", content)


def test_one_hot_columns_define_classes(read_labels):
    content = "filename, target, group\na.png, 0, 1\nb c.png, 0, 0"
    assert read_labels("_classes.csv", content) == {"a.png": "group", "b c.png": ""}
    with pytest.raises(InputError, match="line 2 gives one image several labels"):
        read_labels("truth.csv", "image,MEL,NV\na.png,1.0,1.0")


def test_cvat_lists_use_synsets_and_may_omit_label(read_labels, tmp_path):
    (tmp_path / "synsets.txt").write_text("cat\nguinea pig\n")
    labels = read_labels("default.txt", 'a.png \n"b c".png 1\n', directory="images")
    assert labels == {"a.png": "", "b c.png": "guinea pig"}
    with pytest.raises(InputError, match=r"line 1: synsets\.txt has no class number 2"):
        read_labels("default.txt", "a.png 2", directory="images")


@pytest.mark.parametrize("marker", ["no_label", "_unlabeled", "Unlabeled", "-1"])
def test_unlabeled_marker_directory_is_not_a_class(tmp_path, marker):
    write_set(tmp_path, 2, seed=0, names={"red": "red", "blue": "blue", marker: "green"})
    dataset = read_dataset(InputOptions(labeled=tmp_path))
    assert (dataset.classes, len(dataset.sets["labeled"])) == (["blue", "red"], 4)
    assert marker in read_dataset(InputOptions(labeled=tmp_path, new_class=marker)).classes


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["-1", "0", "1", "2"], ["0", "1", "2"]),
        (["-1.0", "cat", "dog"], ["cat", "dog"]),
        (["-1", "1"], ["-1", "1"]),
        (["-2", "-1", "0"], ["-1", "-2", "0"]),
        (["0", "0.0", "1.0", "1"], ["0", "1"]),
    ],
)
def test_minus_one_is_a_class_only_in_signed_label_sets(tmp_path, labels, expected):
    rows = zip(list_images(write_set(tmp_path / "images", 2, seed=0)), labels, strict=False)
    assert (
        read_dataset(InputOptions(labeled=write_csv(tmp_path / "l.csv", rows))).classes == expected
    )


def test_minus_one_with_zero_and_one_is_ambiguous(tmp_path):
    rows = zip(list_images(write_set(tmp_path / "images", 1, seed=0)), (-1, 0, 1), strict=True)
    with pytest.raises(InputError, match="--new-class=-1"):
        read_dataset(InputOptions(labeled=write_csv(tmp_path / "l.csv", rows)))


@pytest.mark.parametrize("via_csv", [False, True])
def test_integer_column_with_missing_values_matches_integer_classes(tmp_path, via_csv):
    source = write_set(tmp_path / "source", 1, seed=0, names={"0": "red", "1": "blue"})
    paths = list_images(write_set(tmp_path / "target", 1, seed=1))
    frame = pd.DataFrame({"path": paths, "label": [1, None, 0]})
    frame.to_csv(tmp_path / "l.csv")
    options = InputOptions(source=source, labeled=tmp_path / "l.csv" if via_csv else frame)
    assert read_dataset(options).get_labels("labeled") == [1, 0]
