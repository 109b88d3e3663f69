import pytest

from fewshift import InputError
from fewshift.data.names import LabelSpace
from fewshift.data.rows import Row
from fewshift.utils.errors import suggest_spelling


def make_label_space(*labels, **options):
    return LabelSpace.from_rows(
        [Row("/images/a.png", label) for label in labels], "source", **options
    )


def test_classes_match_by_normalized_name_and_none_is_last():
    classes = make_label_space("10", "2", "007", "(None)", "Cafe\u0301", "2")
    assert classes.classes == ["007", "10", "2", "Café"]
    assert [classes.get_index(name, "") for name in (" CAFÉ ", "(none)", "2")] == [3, 4, 2]
    with pytest.raises(InputError, match=r"labels.csv: 'cafe' is not.*Did you mean 'Café'"):
        classes.get_index("cafe", "labels.csv")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["A", "a", "b"], "'A' and 'a' differ only in letter case"),
        (["images"], "only the class 'images'"),
        (map(str, range(10_001)), "10,001 classes; the limit is 10,000"),
    ],
)
def test_invalid_class_sets_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        make_label_space(*labels)


@pytest.mark.parametrize("marker", ["NA", "#N/A", "nan", "NULL", "<NA>", "-", "?", "#REF!"])
def test_missing_value_marker_is_a_class_only_if_declared(marker):
    with pytest.raises(InputError, match="usually stands for a missing value"):
        make_label_space("cat", "dog", marker)
    with pytest.raises(InputError, match="usually stands for a missing value"):
        make_label_space("cat", "dog").get_index(marker, "labels.csv")
    assert marker in make_label_space("cat", "dog", marker, declared=[marker]).classes


def test_na_is_a_class_when_directory_has_that_name():
    rows = [Row(f"/regions/{name}/a.png", name) for name in ("EU", "NA")]
    assert LabelSpace.from_rows(rows, "source").classes == ["EU", "NA"]


@pytest.mark.parametrize(
    ("query", "candidates", "expected"),
    [
        ("metal", "paper glass", None),
        ("7", "001 070", None),
        ("7", "001 007 070", "007"),
        ("type_3", "type_1 type_2", None),
        ("grade_c", "grade_a other", None),
        ("hat", "cat dog", None),
        ("papre", "paper glass", "paper"),
        ("bottles", "bottle can", "bottle"),
        ("back pack", "back_pack bike", "back_pack"),
    ],
)
def test_spelling_suggestion_requires_close_match(query, candidates, expected):
    assert suggest_spelling(query, candidates.split()) == (
        f" Did you mean {expected!r}?" if expected else ""
    )
