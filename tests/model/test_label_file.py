"""The app changes only its own cells of `labels.csv`."""

import pytest

from fewshift.data.digests import format_digest_cell, hash_image_file
from fewshift.data.listing import Lister
from fewshift.data.rows import CANNOT_TELL, INFORMATIVE, Row
from fewshift.model.label_file import LabelFile
from tests.helpers import list_images, write_set

TITLE = "Line 2, March\r\n\r\n"
BODY = (
    "blue/0.png;;part 7;\r\n"
    'green/0.png;red;;"blurry;\nask Ann"\r\n'
    ";;;\r\n"
    "green/0.png;;;second look\r\n"
    "gone.png;red;;deleted since\r\n"
)


@pytest.fixture
def images(tmp_path):
    """A `Row` for each image, and a label file that a user has edited."""
    paths = list_images(write_set(tmp_path, 1, seed=0))
    content = f"{TITLE}Path;Label;group;note;picked\r\n{BODY}"
    (tmp_path / "labels.csv").write_text(content, newline="")
    return [Row(str(path), digest=hash_image_file(str(path))) for path in paths]


def save_label(file, image, label, note=""):
    file.save({image.digest: Row(image.path, label, "", INFORMATIVE, note)})
    return file.path.read_bytes().decode("utf-8-sig")


def test_undoing_every_answer_restores_file_content(images, tmp_path):
    file = LabelFile(tmp_path, Lister())
    for image in images:
        save_label(file, image, "green")
    file.save({image.digest: None for image in images})
    expected = f"{TITLE}Path;Label;group;note;picked;digest\n{BODY}"
    assert file.path.read_bytes().decode("utf-8-sig") == expected


def test_answer_preserves_group_note_and_duplicate_rows(images, tmp_path):
    file = LabelFile(tmp_path, Lister())
    save_label(file, images[0], "blue")
    text = save_label(file, images[1], "", CANNOT_TELL)
    assert f"blue/0.png;blue;part 7;;informative;{format_digest_cell(images[0].digest)}" in text
    assert '"blurry;\nask Ann; cannot tell"' in text
    assert text.endswith(BODY[BODY.index(";;;\r\n") :])

    reopened = LabelFile(tmp_path, Lister())
    assert [row.skipped for row in reopened.to_listing().rows] == [False, True]
    assert '"green";"";"blurry;\nask Ann";' in save_label(reopened, images[1], "green")
