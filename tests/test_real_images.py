"""End-to-end CLI tests on real images with pretrained backbones."""

import json

import pytest
from sklearn.datasets import load_digits

from fewshift.cli import demo_images
from tests.helpers import read_csv, run_process, to_flags

CLASS_COUNT = 5


def write_split_subset(real_data, tmp_path, name, per_class):
    """Write a split list with the first `per_class` images of the first `CLASS_COUNT` classes."""
    by_class = {}
    for line in (real_data / "splits/office" / name).read_text().splitlines():
        by_class.setdefault(int(line.split()[-1]), []).append(line)
    lines = [line for label in range(CLASS_COUNT) for line in by_class[label][:per_class]]
    (tmp_path / name).write_text("\n".join(lines))
    return tmp_path / name


def read_accuracy(run):
    rows = read_csv(run / "predictions.csv")
    return sum(f"/{row['label']}/" in row["path"] for row in rows) / len(rows)


def test_office31_webcam_to_amazon(real_data, tmp_path, cli):
    sets = {
        "source": write_split_subset(real_data, tmp_path, "labeled_source_images_webcam.txt", 4),
        "labeled": write_split_subset(real_data, tmp_path, "labeled_target_images_amazon_3.txt", 3),
        "unlabeled": write_split_subset(
            real_data, tmp_path, "unlabeled_target_images_amazon_3.txt", 10
        ),
    }
    root, out = real_data / "office31", tmp_path / "run"
    result = run_process("fit", *to_flags(**sets, root=root, out=out))
    assert result.returncode == 0, result.stderr
    assert len(read_csv(out / "predictions.csv")) == 10 * CLASS_COUNT
    assert (accuracy := read_accuracy(out)) > 0.8
    evaluation = cli("evaluate", out, sets["unlabeled"], "--root", root, "--json")
    assert json.loads(evaluation.out)["accuracy"] == accuracy

    for method in ("mme", "cdac"):
        flags = to_flags(**sets, root=root, out=out, method=method, steps=100)
        assert cli("fit", *flags, "--overwrite").status == 0
        assert read_accuracy(out) > 0.75


@pytest.fixture
def small_demo(monkeypatch):
    """Reduce the demo from 2,367 images to 390."""
    digits = load_digits()
    digits.images, digits.target = digits.images[::4][:200], digits.target[::4][:200]
    monkeypatch.setattr(demo_images, "load_digits", lambda: digits)
    monkeypatch.setattr(demo_images, "_TEST_IMAGE_COUNT", 60)
    monkeypatch.setattr(demo_images, "_COPIES_PER_FONT", 1)


def test_demo_beats_source_only_accuracy(tmp_path, cli, small_demo):
    result = cli("demo", "--out", tmp_path / "demo")
    source_only_accuracy, _, adapted_accuracy = (
        float(line.split()[-1].rstrip("%")) for line in result.out.splitlines()[1:4]
    )
    assert adapted_accuracy > source_only_accuracy + 20
    assert "fewshift fit --source" in result.out


def test_demo_does_not_overwrite_user_images(task, tmp_path, cli, small_demo):
    result = cli("demo", "--out", tmp_path)
    assert (result.status, "is not the demo's" in result.err) == (2, True)
