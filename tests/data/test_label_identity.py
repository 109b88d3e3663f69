"""Labels are matched to images by content digest, not by path."""

import shutil
from pathlib import Path

import pytest

from fewshift import InputError
from fewshift.data.digests import format_digest_cell, hash_image_file
from fewshift.data.reading import read_dataset
from fewshift.options.inputs import InputOptions
from tests.helpers import list_images, write_csv, write_set

HEADER = ("path", "label", "picked", "digest")


def write_flat_directory(directory, seed):
    """Write consecutively numbered images, and return the class of each digest."""
    labels = {}
    for number, path in enumerate(list_images(write_set(directory, 4, seed))):
        labels[hash_image_file(str(path))] = path.parent.name
        path.rename(directory / f"{number:03}.png")
    return labels


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    return write_flat_directory(Path("field"), seed=1)


def write_sheet(labels, with_digests=True, picked="informative"):
    rows = [
        (f"../field/{number:03}.png", label, picked, format_digest_cell(digest) * with_digests)
        for number, (digest, label) in enumerate(labels.items())
    ]
    return write_csv(Path("run/labels.csv"), rows, HEADER)


def read_labels(role="labeled", **options):
    dataset = read_dataset(InputOptions(**options))
    labels = {e.image.digest: dataset.classes[e.label] for e in dataset.sets[role]}
    return labels, [finding.kind for finding in dataset.findings]


def test_replaced_images_raise_error(expected):
    sheet = write_sheet(expected)
    shutil.rmtree("field")
    write_flat_directory(Path("field"), seed=2)
    with pytest.raises(InputError, match=r"12 of 12 labels.*000\.png \(it is not the image"):
        read_labels(labeled=sheet, unlabeled="field")


def test_swapped_file_names_keep_their_labels(expected):
    sheet = write_sheet(expected)
    Path("field/000.png").rename("first.png")
    Path("field/011.png").rename("field/000.png")
    Path("first.png").rename("field/011.png")
    assert read_labels(labeled=sheet, unlabeled="field") == (expected, [])


@pytest.mark.parametrize("with_digests", [True, False])
def test_deleted_image_drops_only_its_label(expected, with_digests):
    sheet = write_sheet(expected, with_digests)
    Path("field/000.png").unlink()
    remaining = dict(list(expected.items())[1:])
    assert read_labels(labeled=sheet, unlabeled="field") == (remaining, ["missing_images"])


@pytest.mark.parametrize(
    ("with_digests", "options"),
    [(True, {"unlabeled": "f2"}), (True, {"root": "."}), (False, {"root": "f2"})],
)
def test_renamed_directory_is_resolved(expected, with_digests, options):
    sheet = write_sheet(expected, with_digests)
    Path("field").rename("f2")
    assert read_labels(labeled=sheet, **options) == (expected, [])


def test_missing_paths_are_not_relocated_without_digests(expected):
    sheet = write_sheet(expected, with_digests=False)
    shutil.rmtree("field")
    write_flat_directory(Path("day2"), seed=2)
    with pytest.raises(InputError, match=r"there is no file .*000\.png"):
        read_labels(labeled=sheet, unlabeled="day2")


@pytest.mark.parametrize(
    ("deleted", "message"),
    [
        ("007.png", r"line 9: there is no file .*field/007\.png"),
        ("*", "day2, which no option names"),
    ],
)
def test_bare_names_never_resolve_to_sibling_directory(expected, deleted, message):
    write_flat_directory(Path("day2"), seed=2)
    rows = [(f"{number:03}.png", label) for number, label in enumerate(expected.values())]
    options = {"labeled": write_csv(Path("labels.csv"), rows), "unlabeled": "field"}
    assert read_labels(**options) == (expected, [])
    write_set(Path("field"), 1, seed=3)
    for path in Path("field").glob(deleted.replace("*", "*.png")):
        path.unlink()
    with pytest.raises(InputError, match=message):
        read_labels(**options)


def test_held_out_sample_applies_only_to_its_own_target(expected):
    options = {
        "source": write_set(Path("source"), 1, 3),
        "labeled": write_sheet(expected, picked="held out"),
    }
    shutil.copytree("field", "copy")
    assert read_labels("test", **options, unlabeled="copy") == (expected, [])
    write_flat_directory(Path("other"), seed=2)
    assert read_labels("test", **options, unlabeled="other") == ({}, ["foreign_sample"])
