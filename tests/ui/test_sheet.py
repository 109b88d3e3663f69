import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageEnhance
from playwright.sync_api import expect

import fewshift
from fewshift import InputError
from tests.helpers import TINY, list_images, read_csv, write_csv, write_set
from tests.ui.pages import (
    add_class,
    assert_usable_on_phones,
    click_element,
    get_current_image,
    get_shortcuts,
    get_true_label,
    has_horizontal_overflow,
    press_key,
    wait_until_ready,
)

NAMES = {'=blue, "</script><b>"': "blue", "grün": "green", "7 red": "red"}


@pytest.fixture
def unlabelled_run(tmp_path):
    write_set(tmp_path / "source", 8, seed=1)
    classes = {colour: name for name, colour in NAMES.items()}
    rows = [(path, classes[path.parent.name]) for path in list_images(tmp_path / "source")]
    options = TINY | {"source": write_csv(tmp_path / "source.csv", rows), "out": tmp_path / "run"}
    options["unlabeled"] = write_set(tmp_path / 'field, "one"', 12, seed=2, tint=35)
    fewshift.fit(**options)
    return options


def save_sheet(page, file):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(file)
    return file


def test_two_rounds_of_labeling_saving_and_refitting(unlabelled_run, tmp_path, visit, cli):
    classes, suggested = {colour: name for name, colour in NAMES.items()}, []
    for number, width in ((1, 1200), (2, 360)):
        sheet = tmp_path / f"round{number}.csv"
        output = cli("suggest", tmp_path / "run", "--count", 5, "--out", sheet).out
        rows = read_csv(sheet)
        assert {(row["label"], row["picked"]) for row in rows} == {("", "informative")}
        suggested += [row["path"] for row in rows]
        names = [classes[get_true_label(row["path"])] for row in rows]

        page = wait_until_ready(visit(sheet.with_suffix(".html"), width))
        assert not has_horizontal_overflow(page)
        assert page.locator(".guess").count() == 1
        page.locator("#classes button").filter(has_text=names[0]).tap()
        press_key(page, dict(get_shortcuts(page))[names[1]])
        page.keyboard.type(f"/{NAMES[names[2]][:2].upper()}")
        press_key(page, "Enter")
        press_key(page, "1")
        press_key(page, "Backspace")
        press_key(page, "?")
        add_class(page, "+new")
        assert page.inner_text("#saved") == "5 of 5, not saved yet"
        save_sheet(page, sheet)
        assert page.inner_text("#saved") == "5 of 5, download started"
        page.reload()
        assert wait_until_ready(page).inner_text("#saved") == "5 of 5, kept in this browser"
        page.set_input_files("#file", sheet)
        expect(page.locator("#saved")).to_have_text(f"5 of 5, saved in {sheet.name}")
        click_element(page, "#frame button")  # offers the skipped image again
        assert get_current_image(page) == rows[3]["path"]
        assert [(row["label"].lstrip("'"), row["note"]) for row in read_csv(sheet)] == [
            *((name, "") for name in names[:3]),
            ("", "cannot tell"),
            ("+new", "new class" * (number == 1)),
        ]
        assert "'+new" in sheet.read_text()
        result = cli(*shlex.split(output.splitlines()[-1])[1:])
        assert f"{4 * number} labelled target" in result.out
    assert len(set(suggested)) == 10


def test_labels_are_shared_between_tabs_but_not_sheets(unlabelled_run, tmp_path, visit):
    model = fewshift.load(tmp_path / "run")
    for name in ("a.csv", "b.csv"):
        fewshift.suggest(model, 30, tmp_path / name, random=True)
    page, second = visit(tmp_path / "a.html", 360), visit(tmp_path / "a.html")
    assert wait_until_ready(page).locator(".guess, #likely button").count() == 0
    press_key(page, "1")
    press_key(second, "ArrowRight")
    press_key(second, "2")
    expect(page.locator("#saved")).to_have_text("2 of 30, not saved yet")
    other = wait_until_ready(visit(tmp_path / "b.html"))
    assert other.inner_text("#saved") == "0 of 30"
    assert other.is_disabled("#save")

    page.locator("#strip button").last.tap()
    assert press_key(page, "3") == read_csv(tmp_path / "a.csv")[-1]["path"]
    expect(page.locator("#picture")).to_be_in_viewport(ratio=1)
    filled = save_sheet(page, tmp_path / "filled.csv")
    assert sum(bool(row["label"]) for row in read_csv(filled)) == 3

    # The Open button imports a sheet that was edited in another program.
    filled.write_text(filled.read_text().replace('","', '";"'))
    other.set_input_files("#file", filled)
    expect(other.locator("#notice")).to_contain_text("Read 3 answers")
    assert (
        save_sheet(other, tmp_path / "b.csv").read_text().replace('","', '";"')
        == filled.read_text()
    )


def test_every_answer_can_be_corrected_and_no_key_is_misassigned(project, visit):
    for path in list_images(Path("field"))[::20]:
        Path("large").mkdir(exist_ok=True)
        Image.open(path).resize((1400, 1000)).save(f"large/#{path.parent.name} {path.stem}.jpg")
    sheet = project.directory / "sheet.csv"
    fewshift.suggest(fewshift.load("run"), 6, sheet, images="large", random=True)
    paths = [row["path"] for row in read_csv(sheet)]
    page = wait_until_ready(visit(sheet.with_suffix(".html")))
    assert_usable_on_phones(page, "#skip", "#save", "#strip")

    def get_labels():
        return wait_until_ready(page).locator("#strip span").all_text_contents()

    press_key(page, " ")
    expect(page.locator("#zoom img")).to_have_js_property("naturalWidth", 1400)
    press_key(page, " ")
    Path(paths[1]).unlink()
    assert click_element(page, "#skip") == paths[0]
    press_key(page, " ")
    assert "small copy" in page.inner_text("#zoom")
    expect(page.locator("#zoom img")).to_have_js_property("height", 800)
    press_key(page, " ")

    # The third key comes after the minimum display time, but belongs to the same burst.
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 5"))
    page.keyboard.type("12")
    expect(page.locator("#name")).to_have_text(paths[2])
    page.clock.run_for(300)
    page.keyboard.press("3")
    page.clock.resume()
    assert "too soon" in page.inner_text("#notice")
    assert get_labels() == ["", "blue", "", "", "", ""]

    page.keyboard.type("/red")
    page.dispatch_event("#search", "keydown", {"key": "Enter", "keyCode": 229})
    page.keyboard.type("x")
    page.click("#prompt")
    assert page.locator("#classes button:visible").count() == 3
    assert get_current_image(page) == paths[2]
    page.keyboard.type("/red")
    click_element(page, "#classes [value=red]")
    for typed in ("gren", "None"):
        add_class(page, typed)
        assert "Did you mean" in page.inner_text("#question")
        press_key(page, "Enter")
    assert get_labels() == ["", "blue", "red", "green", "(none)", ""]
    click_element(page, "#strip button >> nth=3")
    click_element(page, "#clear")
    assert (before := get_labels()) == ["", "blue", "red", "", "(none)", ""]

    older = write_csv(Path("older.csv"), [(paths[0], "red"), (paths[1], "green")])
    for choice, expected in (("Keep", ["red", "blue"]), ("Use", ["red", "green"])):
        page.set_input_files("#file", older)
        page.click(f"#question button:has-text('{choice}')")
        assert get_labels() == expected + before[2:]
        press_key(page, "Backspace")
        assert get_labels() == before


def test_legacy_sheet_format_is_read(task, tmp_path):
    first, skipped, last, unreached = list_images(task["unlabeled"])[:4]
    rows = [(first, "blue"), (skipped, ""), (last, "blue"), (unreached, "")]
    header = ("path", "label", "picked")
    sheet = write_csv(tmp_path / "old.csv", [(*row, "random") for row in rows], header)
    metrics = fewshift.fit(**task | {"labeled": sheet}).metrics
    assert (metrics["images"]["labeled"], metrics["untold_paths"]) == (2, [str(skipped)])


def test_suggest_never_overwrites_labels_or_other_pages(unlabelled_run, tmp_path):
    model, sheet = fewshift.load(tmp_path / "run"), tmp_path / "labels.csv"
    fewshift.suggest(model, 3, sheet)
    sheet.write_text(typed := sheet.read_text().replace(",,", ",grün,", 1))
    for out in (sheet, tmp_path / "run/report.csv", tmp_path / "run/predictions.csv"):
        with pytest.raises(InputError, match="exists"):
            fewshift.suggest(model, 3, out)
    assert sheet.read_text() == typed


@pytest.mark.parametrize("random", [False, True])
def test_suggest_excludes_near_duplicates_and_labeled_images(unlabelled_run, tmp_path, random):
    originals = list_images(unlabelled_run["unlabeled"])
    for path in originals:
        shutil.copy(path, path.with_name(f"{path.stem}_same.png"))
        ImageEnhance.Brightness(Image.open(path)).enhance(1.01).save(f"{path}_lit.png")
    labeled_copy = shutil.copy(originals[0], tmp_path / "labelled.png")
    for path in originals[0].parent.glob("0[._]*"):
        if "lit" not in path.name:
            path.unlink()
    labels = write_csv(tmp_path / "labels.csv", [(labeled_copy, "grün")])
    model = fewshift.fit(**unlabelled_run | {"out": None}, labeled=labels)
    paths = map(Path, fewshift.suggest(model, 200, random=random))
    group_ids = [(path.parent.name, path.name.replace("_", ".").split(".")[0]) for path in paths]
    assert len(set(group_ids)) > 10
    # A random sample keeps near-duplicates, so that it matches the image distribution.
    assert (len(group_ids) > len(set(group_ids))) == random
    assert ("blue", "0") not in group_ids


def test_random_sample_is_seeded_and_informative_test_set_warns(unlabelled_run, tmp_path, cli):
    arguments = "suggest", tmp_path / "run", "--count", 6, "--out"
    samples = []
    for name, seed in (("test.csv", 0), ("other.csv", 1), ("again.csv", 0)):
        cli(*arguments, tmp_path / name, "--random", "--seed", seed)
        samples.append(read_csv(tmp_path / name))
    assert samples[0] == samples[2] != samples[1]
    cli(*arguments, tmp_path / "picked.csv")
    for name, warns in {"test.csv": False, "picked.csv": True}.items():
        (file := tmp_path / name).write_text(file.read_text().replace(",,", ",grün,"))
        assert ("fair sample" in cli("evaluate", tmp_path / "run", file).err) == warns


def test_conflicting_label_files_are_rejected(task, tmp_path):
    image = list_images(task["unlabeled"])[0]
    label_files = [write_csv(tmp_path / f"{n}.csv", [(image, n)]) for n in ("red", "RED", "blue")]
    assert fewshift.check(**task | {"labeled": label_files[:2]})["images"]["labeled"] == 1
    with pytest.raises(InputError, match=r"blue\.csv labels .* 'blue', and an earlier .* 'red'"):
        fewshift.fit(**task | {"labeled": label_files})


def test_test_images_are_not_suggested(unlabelled_run, tmp_path):
    test = list_images(unlabelled_run["unlabeled"])[::2]
    file = write_csv(tmp_path / "test.csv", [(path, "grün") for path in test])
    fewshift.fit(**unlabelled_run, test=file, overwrite=True)
    assert not set(fewshift.suggest(fewshift.load(tmp_path / "run"), 99)) & set(map(str, test))
