"""The main jobs in Firefox. The other browser tests use Chromium."""

import fewshift
from tests.helpers import read_csv
from tests.ui.firefox import wait_until
from tests.ui.pages import read_answers


def test_sheet_and_app_record_labels(project, launch, firefox):
    fewshift.suggest(fewshift.load("run"), 3, sheet := project.directory / "sheet.csv")
    firefox.send("Navigate", url=sheet.with_suffix(".html").as_uri())
    firefox.press_key(" ")
    assert "/field/" in firefox.get_property("#zoom img", "src")
    firefox.press_key(" ")
    names = [firefox.press_key("2"), firefox.press_key("-")]
    firefox.click("#save")
    download = firefox.download_directory / "sheet.csv"
    rows = wait_until(lambda: download.exists() and read_csv(download))
    assert [(r["path"], r["label"]) for r in rows[:2]] == [
        (names[0], "green"),
        (names[1], "(none)"),
    ]
    firefox.send("Refresh")
    assert firefox.get_property("#saved") == "2 of 3, kept in this browser"

    firefox.send("Navigate", url=launch().address)
    name = firefox.press_key("3")
    firefox.click("nav [value=browse]")
    firefox.click("#gallery option[value='label=red']")
    firefox.click("#gallery figure:only-child [aria-pressed]")
    firefox.press_key("1")
    firefox.click("#finish")
    assert "fewshift predict" in firefox.get_property("#finished")
    assert {k: label for k, (label, *_) in read_answers(project.labels).items()} == {name: "blue"}
    assert fewshift.load("run").metrics["images"]["labeled"] == 1
