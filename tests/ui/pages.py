"""Playwright helpers for the labelling pages."""

from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.helpers import read_csv


def read_answers(file):
    """Return (label, picked, note) for each row, keyed by the displayed image name."""
    rows = read_csv(file)
    return {"/".join(r["path"].split("/")[-2:]): (r["label"], r["picked"], r["note"]) for r in rows}


def wait_until_ready(page):
    """Wait until the page accepts input."""
    page.wait_for_selector("body[aria-busy=false]")
    return page


def wait_until_trained(page):
    """Wait until the app has retrained on all saved answers."""
    wait_until_ready(page).wait_for_selector("body:not(.learning)")
    return page


def get_current_image(page):
    return wait_until_ready(page).text_content("#name")


def get_true_label(name):
    return Path(name).parent.name


def press_key(page, key):
    """Press `key`, and return the name of the image displayed before the key press."""
    name = get_current_image(page)
    page.keyboard.press(key)
    wait_until_ready(page)
    return name


def click_element(page, selector):
    name = get_current_image(page)
    page.click(selector)
    wait_until_ready(page)
    return name


def label_correctly(page, count=1):
    return [
        click_element(page, f"#classes [value={get_true_label(get_current_image(page))}]")
        for _ in range(count)
    ]


def add_class(page, name):
    image = press_key(page, "+")
    page.fill("#naming input", name)
    page.keyboard.press("Enter")
    wait_until_ready(page)
    return image


def assert_usable_on_phones(page, *selectors):
    """On small screens, the image is legible and `selectors` are visible without scrolling."""
    original_size = page.viewport_size
    for width, height in ((667, 375), (375, 553), (320, 568)):
        page.set_viewport_size({"width": width, "height": height})
        assert not has_horizontal_overflow(page)
        assert page.locator("#picture").bounding_box()["height"] >= 150
        for selector in ("#picture", "#classes button >> nth=0", "#untold", *selectors):
            expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    page.set_viewport_size(original_size)


def get_shortcuts(page):
    script = "all => all.map(button => [button.value, button.firstChild.textContent])"
    return [tuple(pair) for pair in page.locator("#classes button").evaluate_all(script)]


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def write_stripes(directory, count=12):
    """Write `count` striped outlier images."""
    directory.mkdir()
    rng, stripes = np.random.default_rng(0), np.tile([0, 0, 255, 255], (40, 14))
    for index in range(count):
        pixels = rng.normal(stripes, 40).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
