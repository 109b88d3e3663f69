import os

import pytest

import fewshift
from tests.helpers import list_images, read_csv, write_csv, write_set


def test_predict_lists_top_classes_in_order(tiny_run, tmp_path, cli):
    for top in (2, 3):
        result = cli(
            "predict", tiny_run.out, tiny_run.labeled, "--top", top, "--out", tmp_path / "p.csv"
        )
        assert result.status == 0
    model = fewshift.load(tiny_run.out)
    for row in read_csv(tmp_path / "p.csv"):
        ranked = sorted(zip(model.predict_proba([row["path"]])[0], model.classes, strict=True))
        assert [row[f"label{n}"] for n in ("_3", "_2", "")] == [name for _, name in ranked]
        assert float(row["confidence_2"]) == pytest.approx(ranked[1][0], abs=1e-5)
    assert "only 3 classes" in cli("predict", tiny_run.out, tiny_run.labeled, "--top", 4).err


def test_copy_to_stays_inside_output_directory_and_never_overwrites(task, tmp_path, cli):
    names = {"blue": "../up", "green": "a/b", "red": "a%2Fb"}
    rows = [(path, names[path.parent.name]) for path in list_images(task["source"])]
    task |= {"source": write_csv(tmp_path / "source.csv", rows), "labeled": None}
    fewshift.fit(**task, out=tmp_path / "run")
    for seed in (1, 2):
        write_set(tmp_path / "new" / str(seed), 1, seed)
    arguments = "predict", tmp_path / "run", tmp_path / "new", "--copy-to"
    output_directory = tmp_path / "sorted"
    assert cli(*arguments, output_directory).status == 0
    copies = {
        str(path.relative_to(output_directory)): path.read_bytes()
        for path in list_images(output_directory)
    }
    directories = ("%2E.%2Fup", "a%2Fb", "a%252Fb")
    assert set(copies) == {f"{f}/{name}" for f in directories for name in ("0.png", "0-2.png")}
    assert set(copies.values()) == {path.read_bytes() for path in list_images(tmp_path / "new")}
    assert "not empty" in cli(*arguments, output_directory).err
    assert "is inside" in cli(*arguments, tmp_path / "new/sorted").err


def test_predict_overwrites_only_its_unedited_output(tiny_run, tmp_path, cli):
    out = tmp_path / "new/p.csv"
    for _ in range(2):
        assert cli("predict", tiny_run.out, tiny_run.labeled, "--out", out).status == 0
    assert out.read_text() == "\ufeff" + cli("predict", tiny_run.out, tiny_run.labeled).out
    assert out.read_text().startswith("\ufeffpath,label,confidence")
    assert "also the input" in cli("predict", tiny_run.out, out, "--out", out).err
    out.write_text(corrected := out.read_text().replace(",red,", ",blue,", 1))
    assert "your corrections" in cli("predict", tiny_run.out, tiny_run.labeled, "--out", out).err
    assert out.read_text() == corrected
    cli("predict", tiny_run.out, tiny_run.labeled, "--out", out, "--overwrite")
    assert out.read_text() != corrected


def test_predict_writes_to_symlink_and_fifo(tiny_run, tmp_path, cli):
    expected = cli("predict", tiny_run.out, tiny_run.labeled).out
    (link := tmp_path / "link.csv").symlink_to(tmp_path / "real.csv")
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        for out in (link, link, pipe):
            assert cli("predict", tiny_run.out, tiny_run.labeled, "--out", out).status == 0
        assert reader.read() == (tmp_path / "real.csv").read_text("utf-8-sig") == expected
    assert (link.is_symlink(), pipe.is_fifo()) == (True, True)


def test_predict_flags_few_unreadable_files_and_fails_on_many(tiny_run, tmp_path, cli):
    images = write_set(tmp_path / "new", 4, seed=6)
    (images / "broken.jpg").write_bytes(b"")
    result = cli("predict", tiny_run.out, images, "--out", tmp_path / "p.csv")
    assert (result.status, "broken.jpg" in result.err) == (0, True)
    assert sum(bool(row["problem"]) for row in read_csv(tmp_path / "p.csv")) == 1
    for path in list_images(images)[:8]:
        path.write_bytes(path.read_bytes()[:200])
    assert cli("predict", tiny_run.out, images, "--out", tmp_path / "p.csv").status == 2
