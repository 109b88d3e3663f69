"""End-to-end tests of the labelling app, with a browser and a server subprocess."""

import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import fewshift
from tests.helpers import TINY, have_same_weights, list_images, read_csv, write_csv, write_set
from tests.ui.pages import (
    add_class,
    assert_usable_on_phones,
    click_element,
    get_current_image,
    get_shortcuts,
    get_true_label,
    has_horizontal_overflow,
    label_correctly,
    press_key,
    read_answers,
    wait_until_ready,
    wait_until_trained,
    write_stripes,
)

INJECTION_NAME = '=1+1, "</script><img src=x>"'


def test_labeling_from_scratch_gives_same_model_as_fit(project, launch, visit):
    app = launch()
    page = visit(app.address)
    expect(page.locator("#figure")).to_contain_text("not known yet")
    assert get_shortcuts(page) == [("blue", "1"), ("green", "2"), ("red", "3")]
    assert page.locator("#classes img").count() == 9
    assert_usable_on_phones(wait_until_ready(page), "#figure", "#finish", "nav [value=browse]")

    expected = {
        name: (get_true_label(name), "informative", "") for name in label_correctly(page, 9)
    }
    mislabeled = press_key(page, "1")
    press_key(page, "Backspace")
    assert get_current_image(page) == mislabeled
    assert read_answers(project.labels) == expected
    expected[press_key(page, "-")] = ("(none)", "informative", "")
    expected[press_key(page, "?")] = ("", "informative", "cannot tell")
    expected[add_class(page, INJECTION_NAME)] = (f"'{INJECTION_NAME}", "informative", "new class")
    assert get_shortcuts(page) == [
        ("blue", "1"),
        ("green", "2"),
        ("red", "3"),
        (INJECTION_NAME, "4"),
    ]
    assert page.locator("#others small").all_inner_texts() == ["1", "1", "1"]
    assert page.locator("#classes .guess, #none.guess").count() == 1

    click_element(page, "nav [value=measure]")
    for _ in range(6):
        assert page.locator(".guess, #likely button").count() == 0
        (name,) = label_correctly(page)
        expected[name] = (get_true_label(name), "held out", "")
    assert read_answers(project.labels) == expected
    assert len(expected) == 18
    assert page.inner_text("#saved") == "18 saved in labels.csv"
    assert all(row["path"].startswith("../field/") for row in read_csv(project.labels))

    assert wait_until_trained(page).inner_text("#model") == "Model lacks 18 answers"
    live_range = re.search(r"\d+% to \d+%", page.inner_text("#figure"))[0]
    page.click("#finish")
    expect(page.locator("#finished")).to_contain_text("fewshift export run", timeout=20_000)
    assert live_range in page.inner_text("#finished")
    assert page.inner_text("#model") == "Model is up to date"
    finished = fewshift.load("run")
    fitted = fewshift.fit(**project.options, labeled=project.labels, out="again")
    assert have_same_weights(finished, fitted)
    assert finished.classes == [INJECTION_NAME, "blue", "green", "red"]
    assert (finished.metrics["images"]["labeled"], finished.metrics["images"]["test"]) == (11, 6)
    assert read_csv(Path("run/predictions.csv")) == read_csv(Path("again/predictions.csv"))
    with page.expect_popup() as report:
        page.click("#finished a.primary")
    expect(report.value.locator("h1")).to_have_text(page.inner_text("#finished h2"))

    app.send_signal(signal.SIGINT)
    assert app.wait(20) == 0
    assert "Saved in run" in app.stdout.read()
    assert sorted(os.listdir("run")) == sorted([*os.listdir("again"), "labels.csv"])


def test_labels_persist_after_kill_spreadsheet_edit_and_move(project, launch, visit, monkeypatch):
    app = launch()
    page = visit(app.address)
    answered = [*label_correctly(page, 9), press_key(page, "?"), add_class(page, "apple")]
    before = get_shortcuts(page)
    app.kill()
    app.wait()
    unsaved = press_key(page, "1")
    assert (page.inner_text("#saved"), get_current_image(page)) == ("No reply", unsaved)
    assert "has stopped" in page.inner_text("#notice")
    assert list(read_answers(project.labels)) == answered

    rows = [
        [r["note"], r["path"], r["label"].upper(), r["picked"], "me"]
        for r in read_csv(project.labels)
    ]
    lines = [["note", "path", "label", "picked", "who"], *rows]
    project.labels.write_text("".join(";".join(cells) + "\r\n" for cells in lines))
    monkeypatch.chdir(project.directory.parent)
    moved = project.directory.rename("moved")
    app = launch(moved / "run", stderr=subprocess.PIPE)
    page = visit(app.address)
    assert wait_until_ready(page).inner_text("#saved") == "11 saved in labels.csv"
    assert get_shortcuts(page) == [*before[:3], ("APPLE", "4")]
    expect(wait_until_trained(page).locator("#growth polyline")).to_have_count(1)
    assert len(page.get_attribute("#growth polyline", "points").split()) >= 2

    page.locator("#strip button").last.click()
    assert press_key(page, "-") == answered[1]
    assert not set(label_correctly(page, 3)) & set(answered)
    rows = read_csv(moved / "run/labels.csv", delimiter=";")
    assert [row["who"] for row in rows] == ["me"] * 11 + [""] * 3
    assert [row["label"] for row in rows[:2]] == [get_true_label(answered[0]).upper(), "(none)"]

    # The saved model's files stay reachable, and both the page and the terminal say it is outdated.
    click_element(page, "#model")
    assert "lacks 14 answers" in page.inner_text("#finished .warning")
    with page.expect_download() as download:
        page.click("#finished a[download]")
    assert download.value.path().read_bytes() == (moved / "run/predictions.csv").read_bytes()
    assert "not yet measured" in visit(f"{app.address}report").inner_text("h1")
    app.send_signal(signal.SIGINT)
    assert app.wait(60) == 0
    assert re.findall(r"saved model lacks (\d+) answers", app.stderr.read()) == ["11", "14"]


def test_repeated_input_labels_one_image_and_tabs_preserve_labels(project, launch, visit):
    address = launch().address
    page, other_page = visit(address), visit(address)
    first = get_current_image(page)
    assert get_current_image(other_page) == first
    page.dblclick("#classes [value=red]", delay=150)
    second = get_current_image(page)
    for _ in range(12):  # every press after the first is a repeat
        page.keyboard.down("2")
        page.wait_for_timeout(60)
    page.keyboard.up("2")
    third = get_current_image(page)
    page.keyboard.type("13")
    fourth = get_current_image(page)
    assert "too soon" in page.inner_text("#notice")
    labels = {name: label for name, (label, *_) in read_answers(project.labels).items()}
    assert labels == {first: "red", second: "green", third: "blue"}
    assert get_current_image(wait_until_trained(page)) == fourth

    assert press_key(other_page, "1") == first
    assert "another tab" in other_page.inner_text("#notice")
    press_key(other_page, "Backspace")
    assert read_answers(project.labels)[first][0] == "red"

    def drop_response(route):
        route.fetch()
        route.abort()

    page.route("**/answers", drop_response, times=1)
    assert press_key(page, "-") == fourth != get_current_image(page)
    assert (page.inner_text("#saved"), page.is_hidden("#notice")) == ("4 saved in labels.csv", True)
    page.dblclick("#undo", delay=50)
    assert get_current_image(page) == fourth
    assert list(read_answers(project.labels)) == [first, second, third]


@pytest.mark.skipif(sys.platform != "linux", reason="requires resource.prlimit")
def test_disk_full_error_is_shown_and_labels_are_preserved(project, launch, visit):
    # Under RLIMIT_FSIZE, Python would leave truncated .pyc files behind.
    app = launch(env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    page = visit(app.address)
    label_correctly(page, 2)
    before, limits = project.labels.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(app.pid, resource.RLIMIT_FSIZE, (len(before) + 5, limits[1]))
    name = press_key(page, "1")
    assert "Free some disk space" in page.inner_text("#notice")
    assert (page.inner_text("#saved"), get_current_image(page)) == ("Not saved", name)
    assert project.labels.read_bytes() == before
    resource.prlimit(app.pid, resource.RLIMIT_FSIZE, limits)
    press_key(page, "1")
    assert page.inner_text("#saved") == "3 saved in labels.csv"
    assert read_answers(project.labels)[name][0] == "blue"


def test_grids_confirm_predictions_and_correct_label_error(project, launch, visit):
    field = list_images(project.directory / "field")
    label_file = write_csv(
        Path("given.csv"), [(field[1], "red"), *((p, get_true_label(p)) for p in field[::8])]
    )
    write_stripes(Path("field/stripes"))
    fewshift.fit(**project.options, labeled=label_file, out="run", overwrite=True)
    page = wait_until_trained(visit(launch().address))
    tiles = page.locator("#grid [aria-pressed]")

    click_element(page, "nav [value=review]")
    assert page.locator("#grid figcaption").first.inner_text() == "red or blue?"
    tiles.first.click()
    press_key(page, "Enter")
    assert press_key(page, "1") == "blue/1.png"
    assert read_answers(project.labels)["blue/1.png"] == ("blue", "reviewed", "")

    click_element(page, "nav [value=confirm]")
    press_key(page, "2")
    names = [tile.get_attribute("title") for tile in tiles.all()]
    assert len(names) == 24
    assert set(map(get_true_label, names[:12])) == {"green"}  # sorted by descending confidence
    tiles.nth(2).click()
    page.reload()
    for selector in ("nav [value=confirm]", "nav [value=teach]", "nav [value=confirm]"):
        click_element(page, selector)
    press_key(page, "2")
    assert page.get_attribute("#grid [aria-pressed=true]", "title") == names[2]
    before = read_answers(project.labels)
    click_element(page, "#confirm")
    press_key(page, "Backspace")
    assert read_answers(project.labels) == before
    assert tiles.nth(2).get_attribute("aria-pressed") == "true"
    press_key(page, "Enter")
    assert press_key(page, "3") == names[2]
    expected = dict.fromkeys(names, ("green", "confirmed", ""))
    assert read_answers(project.labels) == before | expected | {names[2]: ("red", "corrected", "")}

    press_key(page, "-")
    assert get_true_label(tiles.first.get_attribute("title")) == "stripes"
    page.click("#finish")
    page.wait_for_selector("#finished[open]")
    metrics = fewshift.load("run").metrics
    assert metrics["images"]["labeled"] == 16 + len(names)
    assert str(field[1]) not in [entry["path"] for entry in metrics["doubtful_labels"]]


def test_mobile_viewport_supports_300_classes_and_zoom(tmp_path, launch, visit):
    rng, rows = np.random.default_rng(0), []
    (tmp_path / "field").mkdir()
    for label, colours in enumerate(rng.integers(0, 256, (300, 2, 2, 3), np.uint8)):
        Image.fromarray(colours).save(path := tmp_path / f"{label}.png")
        rows.append((path, label))
        if label < 8:
            Image.fromarray(colours).resize((1500, 1100)).save(tmp_path / f"field/{label}.jpg")
    source = write_csv(tmp_path / "source.csv", rows)
    fewshift.fit(source, unlabeled=tmp_path / "field", out=tmp_path / "run", **TINY)
    page = wait_until_ready(visit(launch(tmp_path / "run").address, width=360))
    assert not has_horizontal_overflow(page)
    assert {name: key for name, key in get_shortcuts(page) if key.isdigit()} == {
        d: d for d in "0123456789"
    }
    for selector in ("#picture", "#figure", "#untold", "#finish"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)

    page.tap("#frame button")
    expect(page.locator("#zoom img")).to_have_js_property("width", 1500)
    page.keyboard.press("1")  # shortcuts are disabled while the zoom overlay is open
    page.tap("#zoom")
    page.keyboard.type("/27")
    press_key(page, "Enter")
    top_prediction = page.locator("#likely button").first
    prediction = top_prediction.inner_text()
    top_prediction.tap()
    press_key(page, "7")
    assert [row["label"] for row in read_csv(tmp_path / "run/labels.csv")] == [
        "27",
        prediction,
        "7",
    ]


def test_two_classes_without_source_can_be_labeled_until_exhausted(tmp_path, launch, visit):
    field = write_set(tmp_path / "field", 3, seed=0, names={"red": "red", "blue": "blue"})
    label_file = write_csv(
        tmp_path / "given.csv", [(p, get_true_label(p)) for p in list_images(field)[::3]]
    )
    fewshift.fit(labeled=label_file, unlabeled=field, out=tmp_path / "run", **TINY)
    page = wait_until_trained(visit(launch(tmp_path / "run").address))
    answered = []
    while get_current_image(page):
        answered += label_correctly(page)
        wait_until_trained(page)
    assert 0 < len(answered) == len(set(answered)) <= 4
    expect(page.locator("#frame")).to_contain_text("No image is left")
    expect(page.locator("#advice b")).to_have_text("Finish")
    page.click("#finish")
    page.wait_for_selector("#finished[open]")
    assert fewshift.load(tmp_path / "run").metrics["images"]["labeled"] == 2 + len(answered)
