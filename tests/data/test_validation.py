import shutil

import pytest
from PIL import Image

from fewshift.data.preprocessing import Preprocessing
from fewshift.data.reading import read_dataset
from fewshift.data.validation import validate_dataset
from fewshift.options.inputs import InputOptions
from tests.helpers import list_images, write_csv, write_set, write_task

PREPROCESSING = Preprocessing((48, 48), (0, 0, 0), (1, 1, 1), "bilinear")


@pytest.fixture
def sets(tmp_path):
    return write_task(tmp_path)


def build_dataset(sets):
    inputs = read_dataset(InputOptions(**sets))
    inputs.decode_images(lambda images: list(map(PREPROCESSING.resize_and_crop, images)))
    dataset = validate_dataset(inputs)
    return dataset, {role: len(items) for role, items in dataset.sets.items()}


def get_finding_kinds(dataset):
    return [finding.kind for finding in dataset.findings]


def test_missing_or_empty_class_does_not_shift_indices(sets):
    shutil.rmtree(sets["labeled"] / "blue")
    (sets["source"] / "amber").mkdir()
    (sets["labeled"] / "red").rename(sets["labeled"] / "RED ")
    dataset, _ = build_dataset(sets)
    assert dataset.classes == ["blue", "green", "red"]
    assert sorted(dataset.get_labels("labeled")) == [1, 1, 2, 2]
    assert [(f.kind, f.details) for f in dataset.findings] == [("no_target_labels", ["blue"])]


def test_image_in_both_target_sets_counts_as_labeled(sets, tmp_path):
    rows = [(path, path.parent.name) for path in list_images(sets["unlabeled"])[::10]]
    unlabeled_entry = (sets["unlabeled"] / "red/5.png", "")
    dataset, sizes = build_dataset(
        sets | {"labeled": write_csv(tmp_path / "labels.csv", [*rows, unlabeled_entry])}
    )
    assert (sizes["labeled"], sizes["unlabeled"], dataset.findings) == (3, 27, [])
    assert dataset.get_labels("unlabeled") == []


def test_duplicates_of_test_images_are_excluded_from_other_sets(sets, tmp_path):
    sets["validation"] = write_set(tmp_path / "validation", 2, seed=4)
    (test := tmp_path / "test/red").mkdir(parents=True)
    for role, directory in sets.items():
        shutil.copy(directory / "red/0.png", test / f"{role}.png")
    dataset, sizes = build_dataset(sets | {"test": test.parent})
    assert sizes == {"source": 29, "labeled": 5, "unlabeled": 29, "validation": 5, "test": 4}
    assert get_finding_kinds(dataset) == ["leak"] * 4


def test_groups_of_test_images_are_excluded_from_other_sets(sets, tmp_path):
    def write_grouped_csv(name, paths):
        rows = [(path, path.parent.name, f"Patient {path.stem}") for path in paths]
        return write_csv(tmp_path / name, rows, ("path", "label", "group"))

    sets["labeled"] = write_grouped_csv("labeled.csv", list_images(sets["labeled"]))
    sets["test"] = write_grouped_csv(
        "test.csv", list_images(write_set(tmp_path / "test", 1, seed=5))
    )
    dataset, sizes = build_dataset(sets)
    assert sizes["labeled"] == 3
    assert "(group patient 0)" in dataset.findings[0].details[0]


def test_row_without_label_still_assigns_group(sets, tmp_path):
    header = ("path", "label", "group")
    unlabeled_entry = [(sets["unlabeled"] / "red/0.png", "", "p2")]
    test_rows = [(write_set(tmp_path / "test", 1, seed=5) / "red/0.png", "red", "p2")]
    sets["labeled"] = write_csv(tmp_path / "labeled.csv", unlabeled_entry, header)
    assert (
        build_dataset(sets | {"test": write_csv(tmp_path / "t.csv", test_rows, header)})[1][
            "unlabeled"
        ]
        == 29
    )


def test_labeled_target_image_is_excluded_from_source(sets):
    shutil.copy(sets["labeled"] / "red/0.png", sets["source"] / "red/copy.png")
    _, sizes = build_dataset(sets)
    assert (sizes["source"], sizes["labeled"]) == (30, 6)


def test_unsupported_image_format_is_reported(sets):
    (sets["source"] / "red/scan.dcm").write_bytes(bytes(200))
    assert get_finding_kinds(build_dataset(sets)[0]) == ["unreadable"]


def test_validation_set_equal_to_labeled_set_is_fatal(sets):
    dataset, _ = build_dataset(sets | {"validation": sets["labeled"]})
    assert [finding.fatal for finding in dataset.findings] == [True]


def test_identical_images_with_different_labels_are_reported(sets):
    shutil.copy(sets["source"] / "red/0.png", sets["source"] / "blue/copy.png")
    (finding,) = build_dataset(sets)[0].findings
    assert finding.kind == "conflicting_labels"
    assert "copy.png (blue) = " in finding.details[0]


@pytest.mark.parametrize(("unreadable_count", "fatal"), [(5, False), (6, True)])
def test_few_unreadable_files_are_skipped_and_many_are_fatal(sets, unreadable_count, fatal):
    for path in list_images(sets["source"])[:unreadable_count]:
        path.write_text("<html>Not found</html>")
    dataset, sizes = build_dataset(sets)
    assert sizes["source"] == 30 - unreadable_count
    assert [(len(f.details), f.fatal) for f in dataset.findings] == [(unreadable_count, fatal)]


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("copy.bmp", lambda image: image),
        ("copy.jpg", lambda image: image),
        ("copy.png", lambda image: image.resize((112, 80))),
    ],
    ids=["other bytes", "compressed", "resized"],
)
def test_reencoded_source_image_in_test_set_is_a_leak(sets, tmp_path, name, transform):
    sets["test"] = write_set(tmp_path / "test", 2, seed=5)
    transform(Image.open(sets["source"] / "red/0.png")).save(
        sets["test"] / "red" / name, quality=95
    )
    (finding,) = build_dataset(sets)[0].findings
    assert (finding.kind, finding.details) == ("leak", [str(sets["source"] / "red/0.png")])


def test_set_of_uniform_images_is_fatal(sets):
    for index, path in enumerate(list_images(sets["unlabeled"])):
        Image.new("L", (20 + index, 20), index % 3).save(path)  # like a segmentation mask
    assert [(f.kind, f.fatal) for f in build_dataset(sets)[0].findings] == [("flat", True)]
