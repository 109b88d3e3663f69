import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import pytest
from PIL import Image

import fewshift
from fewshift.ui.accuracy import format_percent
from tests.helpers import TINY, have_same_weights, list_images, write_csv, write_set, write_task
from tests.ui.pages import has_horizontal_overflow, write_stripes

INJECTION_NAME = "<script>console.log(1)<script> & $x$ {{ 7 }}"


def get_gallery_links(page, heading):
    return page.locator(f":is(h2, h3):has-text('{heading}') ~ .gallery").first.locator("a")


def get_link_path(link):
    return Path(url2pathname(urlsplit(link.evaluate("link => link.href")).path))


def test_report_shows_accuracy_outliers_and_label_errors(tmp_path, visit):
    names = {INJECTION_NAME: "blue", "green": "green", "red": "red"}
    counts = {"source": 15, "labeled": 3, "unlabeled": 25, "test": 8}
    options = {
        role: write_set(tmp_path / "old" / role, count, seed, tint=20 * bool(seed), names=names)
        for seed, (role, count) in enumerate(counts.items())
    }
    (options["source"] / "red/0.png").rename(options["source"] / 'green/"><b>#wrong.png')
    (options["test"] / "red/1.png").replace(options["test"] / "green/1.png")
    write_stripes(options["unlabeled"] / "stripes")
    model = fewshift.fit(**options, **TINY, out=tmp_path / "old/run")
    moved = (tmp_path / "old").rename(tmp_path / "new")

    for width in (1200, 360):
        page = visit(moved / "run/report.html", width)
        assert not has_horizontal_overflow(page)
    assert format_percent(model.metrics["estimated_accuracy"]["value"]) in page.inner_text("h1")
    assert "before adapting" in page.locator(".bars").first.inner_text()
    assert INJECTION_NAME in page.inner_text("main")
    assert "stripes/" in get_gallery_links(page, "fit no class").first.inner_text()
    mislabeled_link = get_gallery_links(page, "clearest cases").first
    assert mislabeled_link.inner_text().split("\n") == [
        "labelled green, looks like red",
        'green/"><b>#wrong.png',
    ]
    misclassified, test = (
        get_gallery_links(page, "got wrong").all_inner_texts(),
        model.metrics["test"],
    )
    assert "green, called red\ntest/green/1.png" in misclassified
    assert len(misclassified) == round(test["images"] * (1 - test["accuracy"]))
    assert get_link_path(mislabeled_link) == moved / 'source/green/"><b>#wrong.png'
    assert all(get_link_path(link).is_file() for link in page.locator(".gallery a").all())
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") > 20
    prose = " ".join(page.locator("h1, h2, h3, p:visible, th:visible").all_inner_texts())
    assert not re.findall("source|target|backbone|SLA", prose)


@pytest.mark.parametrize("method", [{}, {"method": "st", "steps": 20}])
def test_suggested_commands_run(task, tmp_path, visit, cli, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    Path("labels.csv").write_text("mine")
    fewshift.fit(**task, **method, out="my run")
    lines = visit(tmp_path / "my run/report.html").locator("pre:visible").all_inner_texts()
    steps = [shlex.split(line)[1:] for line in lines]
    first = ["suggest", "fit"] if method else ["label"]
    assert [arguments[:1] for arguments in steps] == [
        [name] for name in (*first, "suggest", "predict", "export")
    ]
    assert "--random" in steps[-3]
    assert steps[-1] == ["export", "my run", "--out", "model.onnx"]
    for arguments in steps[not method : -1]:
        result = cli(*arguments)
        assert result.status == 0, result.err


def test_evaluation_report_shows_errors_and_skipped_row_counts(tiny_run, tmp_path, visit):
    rows = [(path, path.parent.name) for path in list_images(tiny_run.unlabeled)]
    for day, (path, _) in {"monday": rows[0], "tuesday": rows[1]}.items():
        (tmp_path / day / "camera").mkdir(parents=True)
        rows.append((shutil.copy(path, tmp_path / day / "camera/IMG_0001.png"), "red"))
    (tmp_path / "broken.png").write_text("no image")
    rows[2:4] = [(rows[2][0], ""), (tmp_path / "broken.png", "red")]
    model, table = fewshift.load(tiny_run.out), write_csv(tmp_path / "test.csv", rows)
    fewshift.evaluate(model, table, report=tmp_path / "scores.html")
    page = visit(tmp_path / "scores.html", 360)
    assert get_gallery_links(page, "got wrong").all_inner_texts() == [
        f"red, called blue\n{day}/camera/IMG_0001.png" for day in ("monday", "tuesday")
    ]
    assert page.locator(".gallery img").count() == 2
    assert "1 row whose file cannot be read and 1 row with no label" in page.inner_text("main")
    assert not has_horizontal_overflow(page)
    fewshift.evaluate(model, table, report=tmp_path / "scores.html", thumbnails=False)
    assert "image/" not in (tmp_path / "scores.html").read_text()


def test_report_command_reproduces_run_and_thumbnails_are_optional(task, tmp_path, visit, cli):
    task |= {
        "method": "cdac",
        "image_size": "32x48",
        "flip": False,
        "alpha": 0.5,
        "seed": 3,
        "steps": 60,
    }
    model = fewshift.fit(**task, thumbnails=False, method_options={"ramp_steps": 9})
    model.save(tmp_path / "run")
    assert "image/" not in (tmp_path / "run/report.html").read_text()
    page = visit(tmp_path / "run/report.html")
    assert page.locator("polyline").count() == 10
    _, *arguments, _ = shlex.split(page.text_content("#technical pre"))
    assert cli(*arguments, tmp_path / "again").status == 0
    assert have_same_weights(model, fewshift.load(tmp_path / "again"))


def test_report_size_and_layout_are_bounded_with_345_classes(tmp_path, visit):
    rng, sets = np.random.default_rng(0), {"source": [], "unlabeled": [], "test": []}
    for label, colours in enumerate(rng.integers(0, 256, (345, 2, 2, 3))):
        for role, rows in sets.items():
            pixels = rng.normal(colours, 30).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(path := tmp_path / f"{role}{label}.png")
            rows.append((path, f"a_class_with_a_long_name_{label}"))
    files = {role: write_csv(tmp_path / f"{role}.csv", rows) for role, rows in sets.items()}
    fewshift.fit(**files, **TINY, out=tmp_path / "run")
    assert (tmp_path / "run/report.html").stat().st_size < 10**6
    page = visit(tmp_path / "run/report.html", width=360)
    assert not has_horizontal_overflow(page)
    assert page.locator(".matrix thead span").count() == 32
    assert page.locator(".track:visible").count() < 40


@pytest.mark.parametrize("unlabeled", [0, 1, 9])
def test_report_renders_with_empty_or_duplicate_target(tmp_path, visit, unlabeled):
    source = write_set(tmp_path / "source", 1, seed=0, names={"a": "red", "b": "blue"})
    options = {"method": "st", "sla": False, "steps": 1}
    if unlabeled:
        options = {"unlabeled": tmp_path / "copies"}
        options["unlabeled"].mkdir()
    for index in range(unlabeled):
        shutil.copy(
            list_images(write_task(tmp_path / "x")["labeled"])[0], tmp_path / f"copies/{index}.png"
        )
    fewshift.fit(source, **TINY, **options, out=tmp_path / "run")
    text = visit(tmp_path / "run/report.html").text_content("main")
    assert "not yet measured" in text
    assert "nan" not in text.lower().split()
