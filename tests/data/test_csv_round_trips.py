"""CSV cells round-trip, and are escaped against formula injection."""

import csv
import io
import os
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewshift.data.listing import Lister
from fewshift.utils.csv_cells import ENCODING, encode_path, escape_cell, unescape_cell, write_row

NAMES = [
    *("Prüfung.png", "猫.png", "a\rb.png", "a\nb.png", "a\r\nb.png", "x;=2+2.png", "=1.png"),
    *("'=1.png", "a,b.png", 'say "a".png', "a\\b.png", "100%41.png", "#1.png"),
    *(" a.png", "a.png ", "\ta.png", "-a.png", "a|b.png", "a\u2028b.png"),
    *map(os.fsdecode, [b"caf\xe9.png", b"%E9\xe9.png"] if sys.platform == "linux" else []),
]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids most of these names")
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_file_names_round_trip(tmp_path, name, relative):
    file, image = tmp_path / "labels.csv", tmp_path / name
    image.touch()
    (tmp_path / "a.png").touch()  # would match if whitespace were stripped from `name`
    with file.open("w", encoding=ENCODING, newline="") as text:
        write_row(text, ["path", "label"])
        write_row(text, [encode_path(str(image), file if relative else None), "-5; =cold"])
    (row,) = Lister().read_rows(file, labeled=True)
    assert (row.path, row.label) == (str(image), "-5; =cold")


@given(st.text("'\"=+-@\t\r\n;, a1"))
def test_no_cell_parses_as_formula_with_any_delimiter(text):
    assert unescape_cell(escape_cell(text)) == text
    write_row(file := io.StringIO(newline=""), ["first", text])
    for separator in ",;\t":
        for row in csv.reader(io.StringIO(file.getvalue(), newline=""), delimiter=separator):
            assert not [cell for cell in row if re.match(r"[\t\r]*[=+\-@]", cell)]
