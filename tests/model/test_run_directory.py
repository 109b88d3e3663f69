import errno
import os
import shutil
from pathlib import Path

import pytest

import fewshift
from fewshift import InputError
from tests.helpers import have_same_weights, write_set

pytestmark = pytest.mark.usefixtures("shared_cache")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture
def original_files(task, tmp_path):
    task["out"] = tmp_path / "run"
    fewshift.fit(**task)
    (task["out"] / "notes.txt").write_text("mine")
    return read_files(task["out"])


def test_finished_run_is_replaced_only_with_overwrite(task, original_files):
    with pytest.raises(InputError, match="holds a finished run"):
        fewshift.fit(**task, alpha=0.5)
    with pytest.raises(InputError, match="holds a finished run"):
        fewshift.fit(**task | {"out": None}, alpha=0.5).save(task["out"])
    assert read_files(task["out"]) == original_files
    replaced = fewshift.fit(**task, alpha=0.5, overwrite=True)
    assert have_same_weights(replaced, fewshift.load(task["out"]))
    assert (task["out"] / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "predictions.csv"])
def test_user_file_is_never_overwritten(task, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"{name} is not part of a run"):
        fewshift.fit(**task, out=tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "{}"


def test_predictions_used_as_labels_are_never_overwritten(task, original_files):
    task["labeled"] = task["out"] / "predictions.csv"
    with pytest.raises(InputError, match=r"--labeled .* would be replaced"):
        fewshift.fit(**task, overwrite=True)
    assert read_files(task["out"]) == original_files


@pytest.mark.parametrize("successful_write_count", range(5))
def test_disk_full_error_preserves_previous_run(
    task, original_files, monkeypatch, successful_write_count
):
    written = []

    def fsync_until_disk_full(descriptor):
        if len(written) == successful_write_count:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_disk_full)
        with pytest.raises(fewshift.FewshiftError, match=r"No space left.*Free some disk space"):
            fewshift.fit(**task, alpha=0.5, overwrite=True)
    assert read_files(task["out"]) == original_files
    assert fewshift.fit(**task, alpha=0.5, resume=True, overwrite=True).settings["alpha"] == 0.5


def test_resume_completes_commit_interrupted_between_renames(task, original_files, monkeypatch):
    replace = Path.replace

    def replace_or_interrupt(path, target):
        if target == task["out"] / "metrics.json":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            fewshift.fit(**task, alpha=0.5, overwrite=True)
    resumed = fewshift.fit(**task, alpha=0.5, resume=True)
    assert have_same_weights(resumed, fewshift.fit(**task | {"out": None}, alpha=0.5))


def test_rejected_run_creates_no_directory(task, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        fewshift.fit(**task | {"labeled": tmp_path / "absent"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_run_replacement_is_atomic(task, original_files, tmp_path, monkeypatch):
    """Snapshot the directory around each rename and unlink, to simulate a kill at that point."""
    snapshots = []

    def take_snapshot():
        snapshots.append(shutil.copytree(task["out"], tmp_path / "snapshots" / str(len(snapshots))))

    def wrap_with_snapshots(operation):
        return lambda *args, **options: (
            take_snapshot(),
            operation(*args, **options),
            take_snapshot(),
        )[1]

    old = fewshift.load(task["out"])
    write_set(task["source"], 3, seed=7, tint=-90, names={"dark": "red"})
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, wrap_with_snapshots(getattr(os, name)))
        new = fewshift.fit(**task, overwrite=True)
    is_new = []
    for directory in snapshots:
        loaded = fewshift.load(directory)
        is_new.append("dark" in loaded.classes)
        assert have_same_weights(loaded, new if is_new[-1] else old)
        assert list(loaded.metrics["predicted_counts"]) == loaded.classes
    assert is_new == sorted(is_new)
    assert set(is_new) == {False, True}


def test_locked_predictions_file_leaves_previous_model_intact(task, original_files, monkeypatch):
    def replace_unless_locked(path, target, replace=Path.replace):
        if target == task["out"] / "predictions.csv":
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_locked)
        with pytest.raises(InputError, match=r"predictions\.csv.*Close any program.*--resume"):
            fewshift.fit(**task, alpha=0.5, overwrite=True)
    assert read_files(task["out"]) == original_files
    assert fewshift.load(task["out"]).settings["alpha"] == 0.3
    assert fewshift.fit(**task, alpha=0.5, resume=True).settings["alpha"] == 0.5


def test_edited_predictions_are_backed_up_on_overwrite(task, original_files):
    fewshift.fit(**task, overwrite=True)
    assert read_files(task["out"]).keys() == original_files.keys()
    corrected = original_files["predictions.csv"].replace(b",red,", b",blue,", 1)
    (task["out"] / "predictions.csv").write_bytes(corrected)
    fewshift.fit(**task, overwrite=True)
    assert read_files(task["out"])["predictions-edited-1.csv"] == corrected


def test_symlinks_in_run_directory_are_not_followed_on_write(task, original_files, tmp_path):
    (user_file := tmp_path / "thesis.txt").write_text("mine")
    (task["out"] / "report.html").unlink()
    (task["out"] / "report.html").symlink_to(user_file)
    fewshift.fit(**task, overwrite=True)
    assert user_file.read_text() == "mine"
    (task["out"] / ".fewshift-work").symlink_to(tmp_path / "source")
    with pytest.raises(InputError, match="is a link"):
        fewshift.fit(**task, overwrite=True)
