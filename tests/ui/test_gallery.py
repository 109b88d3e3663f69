"""Finding and correcting any answer, and editing classes."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import fewshift
from fewshift.app.gallery import GalleryQuery
from fewshift.app.session import Answer
from fewshift.ui.accuracy import format_percent, summarize_run
from fewshift.workflow import solver_results
from tests.helpers import list_images, read_csv, write_csv, write_set
from tests.ui.pages import (
    add_class,
    click_element,
    get_current_image,
    get_shortcuts,
    get_true_label,
    press_key,
    read_answers,
    wait_until_ready,
    wait_until_trained,
)
from tests.ui.sessions import reopen_run

HEADER = ("path", "label", "picked", "note")


def test_answers_and_classes_are_corrected_in_the_browser(project, launch, visit):
    rows = [(f"../{p}", get_true_label(p), "informative", "") for p in list_images(Path("field"))]
    wrong_row = ("../field/red/1.png", "(none)", "informative", "")
    write_csv(project.labels, [wrong_row, *rows[::10]], HEADER)
    page = wait_until_trained(visit(launch().address))
    tiles = page.locator("#gallery [aria-pressed]")

    def select_filter(name, label):
        page.select_option(f"#gallery [name={name}]", label=label)
        wait_until_ready(page)

    click_element(page, "nav [value=browse]")
    for _ in range(2):
        click_element(page, "#next")
    assert "97–120 of 120" in page.inner_text("#gallery .line")  # noqa: RUF001
    select_filter("label", "(none)")
    click_element(page, "#gallery .corner-button")
    assert "% sure" in page.inner_text("#details dl")
    assert page.locator(".neighbours span").first.inner_text() == "red"
    page.click("#details .heatmap-button")
    assert "A faithful heat map needs" in page.inner_text("#details [role=status]")
    click_element(page, "#details .primary")
    assert press_key(page, "3") == "red/1.png"
    assert read_answers(project.labels)["red/1.png"] == ("red", "informative", "")
    assert tiles.count() == 0

    # Keys in a filter are not shortcuts.
    select_filter("label", "No answer yet")
    before = read_answers(project.labels)
    page.click("#gallery [name=filename]")
    page.keyboard.type("GREEN/2\n")
    expect(tiles).to_have_count(10, timeout=20_000)
    assert read_answers(project.labels) == before
    wait_until_ready(page)
    tiles.nth(1).click()
    tiles.nth(3).click(modifiers=["Shift"])
    names = [tiles.nth(index).get_attribute("title") for index in (1, 2, 3)]
    add_class(page, "cardbaord")
    expected = before | dict.fromkeys(names, ("cardbaord", "corrected", "new class"))
    assert read_answers(project.labels) == expected

    def edit_class(action, new_name=None):
        click_element(page, "#edit-classes")
        page.click(f"#class-editor button:has-text('{action}')")
        if new_name:
            page.fill("#naming input", new_name)
            page.keyboard.press("Enter")

    def get_labels():
        wait_until_ready(page)
        return {read_answers(project.labels).get(name, [None])[0] for name in names}

    edit_class("Rename", "cardboard")
    assert get_labels() == {"cardboard"}
    assert get_shortcuts(page)[3:] == [("cardboard", "4")]
    edit_class("Remove")
    page.click("#question .primary")
    assert get_labels() == {None}
    press_key(page, "Backspace")
    assert get_labels() == {"cardboard"}
    edit_class("Rename", "Green")
    assert "Move 3 labels" in page.inner_text("#question")
    page.click("#question .primary")
    assert get_labels() == {"green"}
    assert len(get_shortcuts(page)) == 3

    select_filter("label", "green")
    page.click("#select-all")
    cleared = {tile.get_attribute("title") for tile in tiles.all()}
    press_key(page, "Delete")
    labeled = {name for name, (label, *_) in read_answers(project.labels).items() if label}
    assert labeled == expected.keys() - cleared
    assert len(cleared) == 4
    click_element(page, "nav [value=teach]")
    assert get_current_image(page) not in labeled


def test_gallery_agrees_with_the_saved_model_and_hides_held_out_predictions(project):
    field = list_images(project.directory / "field")
    rows = [(path, get_true_label(path), "", "") for path in field[::8]]
    rows += [(field[1], "red", "", ""), (field[2], "", "informative", "cannot tell")]
    given = write_csv(Path("given.csv"), rows, HEADER)
    fewshift.fit(**project.options, labeled=given, out="run", overwrite=True)
    app = reopen_run()
    sample = app.answer_images("sample", 2)
    app.wait_for_state()

    def find_cards(**query):
        return app.views.render_gallery(GalleryQuery(**query))["cards"]

    def relabel(card, label):
        assert not app.session.save_answers([Answer(card["id"], label, was=card["label"])])[1]

    model = app.finish()
    saved = {Path(p.path).parts[-2:]: p for p in model.unlabeled_predictions}
    cards = find_cards(subset="unanswered", order="least_confident")
    predictions = [saved[Path(card["name"]).parts] for card in cards]
    assert [(card["prediction"], card["confidence"]) for card in cards] == [
        (each.label, format_percent(each.confidence)) for each in predictions
    ]
    confidences = [each.confidence for each in predictions]
    assert confidences == pytest.approx(sorted(confidences), abs=1e-4)
    predicted = [card for name in model.label_space.labels for card in find_cards(prediction=name)]
    assert len(predicted) == 118
    assert all(c["prediction"] == "red" for c in find_cards(prediction="red", page=99))
    held_out = find_cards(order="latest")[:2]
    assert [card["name"] for card in held_out] == sample[::-1]
    assert not any("prediction" in card for card in held_out)
    assert app.views.render_details(held_out[0]["id"])["neighbours"] == []
    assert find_cards(name=project.directory.name) == []

    (skipped,), suspected = find_cards(label=""), find_cards(subset="suspected")[0]
    for card in (skipped, suspected, held_out[0]):
        relabel(card, "blue")
    relabel(cards[-1], cards[-1]["prediction"])
    assert {name: picked for name, (_, picked, _) in read_answers(project.labels).items()} == {
        **dict.fromkeys(sample, "held out"),
        "blue/10.png": "informative",
        "blue/1.png": "reviewed",
        cards[-1]["name"]: "confirmed",
    }
    assert app.finish().metrics["untold_paths"] == []


def test_class_from_an_earlier_session_is_renamed_and_removed(project, cli):
    field = list_images(Path("field"))
    rows = [(f"../{path}", get_true_label(path), "informative", "") for path in field[::10]]
    rows += [(f"../{path}", "cardbaord", "informative", "new class") for path in field[1:3]]
    write_csv(project.labels, rows, HEADER)
    fewshift.fit(**project.options, labeled=project.labels, out="run", overwrite=True)
    app = reopen_run()
    assert app.session.unfitted_count == 0
    with pytest.raises(fewshift.InputError, match="--rename"):
        app.session.edit_class("red", "crimson")

    app.session.edit_class("cardbaord", "Cardbaord")
    app.session.edit_class("Cardbaord", "wood")
    assert app.wait_for_state()["unfitted"] == 2
    for command in ("evaluate", "predict"):
        assert "lacks 2 answers" in cli(command, "run", "source").err
    model = app.finish()
    assert model.classes == app.session.snapshot.names[:-1] == ["blue", "green", "red", "wood"]
    live, finished = app.session.status.summary, summarize_run(model.record)
    assert (live.headline, live.detail) == (finished.headline, finished.detail)
    assert "lacks" not in cli("evaluate", "run", "source").err

    app.session.edit_class("wood", None)
    assert app.wait_for_state()["unfitted"] == 2
    assert [row["label"] for row in read_csv(project.labels)] == [r[1] for r in rows[:-2]] + [
        ""
    ] * 2
    assert app.finish().classes == ["blue", "green", "red"]


def test_updated_run_is_labeled_and_shows_clusters(project, monkeypatch):
    monkeypatch.setattr(solver_results, "LIKELY_SCORE", 0)
    write_set(Path("new"), 2, seed=5, tint=35)
    fewshift.update_model("run", unlabeled="new", min_recall={"red": 0.9}, out="next")
    report = Path("next/report.html").read_text("utf-8")
    for text in ("A recall of 90% for red", "its parent", "may be of a new class"):
        assert text in report
    shutil.rmtree("field/green")
    app = reopen_run("next")
    size = app.wait_for_state()["clusters"][0]["size"]
    assert app.views.render_gallery(GalleryQuery(cluster=0))["matchCount"] == size
    assert app.views.render_gallery(GalleryQuery(cluster=3))["matchCount"] == 0

    app.answer_images("next", 4), app.answer_images("sample", 2)
    paths = [Path("next", row["path"]).resolve() for row in read_csv(Path("next/labels.csv"))]
    assert all(path.exists() for path in paths)
    next(path for path in paths if "field" in path.parts).unlink()
    images = app.finish().metrics["images"]
    assert (images["labeled"], images["test"]) == (4, 2)
    assert reopen_run("next").wait_for_state()["answers"] == 6
