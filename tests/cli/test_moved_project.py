"""Label files and the test set stay valid after the project directory is moved."""

import shutil
from pathlib import Path

import fewshift
from tests.helpers import TINY, list_images, read_csv, to_flags, write_csv, write_set


def test_sheets_keep_paths_and_groups_and_exclude_test_images_after_move(
    tmp_path, monkeypatch, cli
):
    write_set(tmp_path / "before/source", 10, seed=1)
    write_set(tmp_path / "before/Prüfung", 12, seed=2, tint=35)
    monkeypatch.chdir(tmp_path / "before")
    groups = {
        path.as_posix(): f"part {int(path.stem) // 2}" for path in list_images(Path("Prüfung"))
    }
    write_csv(Path("target.csv"), groups.items(), ("path", "group"))
    write_csv(Path("test.csv"), [(f"Prüfung/{name}/0.png", name) for name in ("red", "blue")])
    fit_arguments = (
        "fit",
        *to_flags(**TINY, source="source", unlabeled="target.csv", test="test.csv", out="run"),
    )
    assert cli(*fit_arguments).status == 0
    assert cli("suggest", "run", "--count", 3, "--out", "first.csv").status == 0

    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(shutil.move("before", "after"))
    assert cli("suggest", "run", "--count", 36, "--out", "second.csv").status == 0
    suggested = {row["path"]: row["group"] for row in read_csv(Path("second.csv"))}
    assert suggested.items() <= groups.items()
    assert set(suggested.values()) == {f"part {number}" for number in range(1, 6)}

    first_paths = [row["path"] for row in read_csv(Path("first.csv"))]
    for file in ("first.csv", "run/predictions.csv"):
        assert Path(file).read_text("utf-8").startswith("\ufeff")
    write_csv(Path("first.csv"), [(path, Path(path).parent.name) for path in first_paths])
    assert cli(*fit_arguments, "--labeled", "first.csv", "--overwrite").status == 0
    assert fewshift.load("run").metrics["images"]["labeled"] == 3
