import json
import os
import unicodedata

import openpyxl
import pytest

from fewshift import InputError
from fewshift.data.columns import Columns
from fewshift.data.listing import Lister


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def list_rows(path, base, labeled=True, root=None, columns=()):
    rows = Lister(root, Columns(*columns)).read_rows(path, labeled=labeled)
    return [(os.path.relpath(row.path, base), row.label) for row in rows]


def test_directory_listing_skips_system_files(tmp_path):
    expected = ["007/a b, c.JPG", "NA/deep/er/x.png", "猫/y.tiff"]
    system_files = [".git/a.png", "__MACOSX/NA/a.png", "NA/._x.png", ".DS_Store", "NA/Thumbs.db"]
    system_files += [
        f"{bin}/NA/a.png" for bin in ("#recycle", "$RECYCLE.BIN", "@eaDir", "lost+found")
    ]
    create_files(
        tmp_path, *expected, *system_files, "README.txt", "NA/.cache/a.png", "empty/notes.md"
    )
    assert list_rows(tmp_path, tmp_path) == [(name, name.split("/")[0]) for name in expected]


def test_symlinks_are_followed_once_and_cycles_terminate(tmp_path):
    data = (
        create_files(tmp_path, "set/cat/a.png", "other/b.png", "other/c.png", "secret.png") / "set"
    )
    (data / "dog").symlink_to(tmp_path / "other")
    (data / "cat/again.png").symlink_to(data / "cat/a.png")
    (data / "cat/loop").symlink_to(data)
    (data / "cat/up").symlink_to(tmp_path)
    (data / "cat/self").symlink_to(data / "cat/self")
    (tmp_path / "other/back").symlink_to(data)
    assert list_rows(data, data) == [
        ("cat/a.png", "cat"),
        ("dog/b.png", "dog"),
        ("dog/c.png", "dog"),
    ]


def test_image_outside_class_directories_is_reported(tmp_path):
    create_files(tmp_path, "cat/a.png", "loose.png")
    assert list_rows(tmp_path, tmp_path, labeled=False) == [("cat/a.png", ""), ("loose.png", "")]
    with pytest.raises(InputError, match=r"loose\.png is in no class directory"):
        list_rows(tmp_path, tmp_path)


EQUIVALENT_LABEL_FILES = {
    "plain": "path,label\nNA/a b.png,NA\n007/é.png,007\n",
    "semicolons": "path;label\nNA/a b.png;NA\n007/é.png;007",
    "tabs": "path\tlabel\r\nNA/a b.png\tNA\r\n007/é.png\t007\r\n",
    "old Mac": "path,label\rNA/a b.png,NA\r007/é.png,007\r",
    "byte-order mark": "\ufeffpath,label\nNA/a b.png,NA\n007/é.png,007\n",
    "header": "Note, LABEL ,Path\nx,NA,NA/a b.png\n,007,007/é.png\n",
    "title": 'sep=;\n"My labels, v2";\n\npath;label\nNA/a b.png;NA\n007/é.png;007\n',
    "empty rows": "\npath,label,\n,,\nNA/a b.png,NA,\n \n007/é.png,007,,\n\n",
    "quotes": '"path", "label"\n"NA/a b.png", "NA" \n"007/é.png","007"\n',
    "Windows": "path,label\n.\\na\\A B.PNG,NA\n007\\é.png,007\n",
    "joined": "path,label\nNA/a b.png,NA\npath,label\n007/é.png,007\nNA/a b.png,na\n",
    "labelled later": "path,label\nNA/a b.png,\n007/é.png,007\nNA/a b.png,NA\n",
    "padded": "path,label\nNA/a b.png\0,NA\0\0\n007/é.png,007\n",
    "split list": "NA/a b.png 1\n\n007\\é.png\t0",
}


@pytest.mark.parametrize("text", EQUIVALENT_LABEL_FILES.values(), ids=EQUIVALENT_LABEL_FILES)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_label_file_dialects_parse_identically(tmp_path, text, form):
    accented = unicodedata.normalize(form, "007/é.png")
    create_files(tmp_path, "NA/a b.png", accented)
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert list_rows(tmp_path / "labels.txt", tmp_path) == [("NA/a b.png", "NA"), (accented, "007")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("l.csv", b"path,label\nx/a.png,cat\n\nx/a.png,dog", "'cat' on line 2 and 'dog' on line 4"),
        ("l.csv", b"path,label\nx/gone.png,cat", r"line 2: there is no file .*gone\.png.*--root"),
        ("l.csv", b"path,label\nx/a.png,cat, tabby", "line 2 has more cells"),
        ("l.csv", b'path,label\nx/a.png,"cat\ny/b.png,dog', "line 2.*double quotes"),
        ("l.csv", b"path,label\n,cat", "line 2 has no path"),
        ("l.csv", b"path,animal\nx/a.png,cat", "no column named 'label'"),
        ("l.csv", b"path,label,Label\nx/a.png,cat,dog", "more than one column"),
        ("l.csv", b"x/a.png,cat", "no header row"),
        ("l.csv", b"path,label\n", "holds no images"),
        ("l.csv", b"path,label\nx/a.png,caf\xe9", "CSV UTF-8"),
        ("l.txt", "path\tlabel\nx/a.png\tcat".encode("utf-16"), "CSV UTF-8"),
        ("l.csv", b"path,label,group\nx/a.png,cat,p\nx/a.png,cat,q", "group 'p' on line 2"),
        ("l.jsonl", b'{"file_name": "x/a.png", "label": ["a", "b"]}', "several labels"),
        ("l.jsonl", b'{"file_name": "x/a.png"}\n{', "line 2 is not valid JSON"),
        ("l.json", b'{"x/a.png": "cat"}', "one JSON object for each image"),
        ("l.xls", b"", "Save it as .xlsx or CSV"),
        ("l.xlsx", b"PK", "workbook"),
        ("l.txt", b"x/a.png 0\ny/b.png 0", "line 1 gives the directory 'x' the number 0"),
        ("l.txt", b"x/a.png 0\nx/c.png 1\ny/b.png 2", "line 2 gives 'x' the number 1"),
        ("l.txt", b"x/a.png cat", "line 1: expected"),
    ],
)
def test_invalid_label_file_error_names_cause(tmp_path, name, content, message):
    create_files(tmp_path, "x/a.png", "y/b.png", "x/c.png")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list_rows(tmp_path / name, tmp_path)


@pytest.mark.parametrize(
    "text", ["x/a.png 3", "x/a.png", "path,label\nx/a.png,cat", "path\nx/a.png"]
)
def test_unlabeled_set_has_no_labels(tmp_path, text):
    images = create_files(tmp_path / "images", "x/a.png")
    (tmp_path / "list.txt").write_text(text)
    assert list_rows(tmp_path / "list.txt", images, labeled=False, root=images) == [("x/a.png", "")]


def test_skipped_files_are_counted(tmp_path, caplog):
    create_files(tmp_path, "a.jpg", "a.NEF", "notes.txt", "film.mp4")
    assert list_rows(tmp_path, tmp_path, labeled=False) == [("a.jpg", "")]
    assert "passed over 2 files as not being images" in caplog.text
    assert "passed over 1 file of camera raw" in caplog.text


def test_permission_error_is_ignored_only_for_system_directories(tmp_path, monkeypatch):
    def scan_root_only(directory, scandir=os.scandir):
        if directory != str(tmp_path):
            raise PermissionError(13, "Permission denied")
        return scandir(directory)

    create_files(tmp_path, "a.png", "lost+found/b.png")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_root_only)
        assert list_rows(tmp_path, tmp_path, labeled=False) == [("a.png", "")]
        create_files(tmp_path, "private/b.png")
        with pytest.raises(InputError, match=r"Cannot list .*private: Permission denied"):
            list_rows(tmp_path, tmp_path, labeled=False)


@pytest.mark.parametrize("names", ["train valid test", "Training Testing", "seg_train seg_test"])
def test_split_directories_are_not_treated_as_classes(tmp_path, names):
    create_files(tmp_path, *(f"{name}/cat/a.png" for name in names.split()))
    with pytest.raises(InputError, match=f"look like the splits.*such as .*{names.split()[0]}"):
        list_rows(tmp_path, tmp_path)


def test_train_is_valid_class_name(tmp_path):
    create_files(tmp_path, "bus/a.png", "train/a.png")
    assert [label for _, label in list_rows(tmp_path, tmp_path)] == ["bus", "train"]


def to_json_lines(*objects):
    return "\n".join(map(json.dumps, objects))


def make_label_studio_task(name, label):
    annotation = {"result": [{"value": {"choices": [label]}}]}
    return {"data": {"image": f"/data/upload/1/0a1b2c3d-{name}"}, "annotations": [annotation]}


EXPORTS = {
    "train.csv": "id,label\n01,3\n02,8",
    "ids.csv": "image_id,target,site\n01,3,a\n02,8,b",
    "no-extension.csv": "path,label\ntrain/01,3\ntrain/02,8",
    "metadata.csv": "file_name,label\ntrain/01.jpg,3\ntrain/02.jpg,8",
    "metadata.jsonl": to_json_lines(
        {"file_name": "train/01.jpg", "label": 3}, {"label": 8.0, "file_name": "train/02.jpg"}
    ),
    "label-studio.csv": "annotation_id,choice,id,image\n"
    "1,3,1,/data/upload/1/ab12cd34-01.jpg\n2,8,2,/data/local-files/?d=02.jpg",
    "label-studio.json": json.dumps(
        [make_label_studio_task("01.jpg", "3"), make_label_studio_task("02.jpg", "8")]
    ),
    "flat.txt": "train/01.jpg 3\ntrain/02.jpg 8",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_third_party_tables_are_parsed(tmp_path, name):
    create_files(tmp_path, "train/01.jpg", "train/02.jpg", "test/03.jpg")
    (tmp_path / name).write_text(EXPORTS[name])
    assert list_rows(tmp_path / name, tmp_path) == [("train/01.jpg", "3"), ("train/02.jpg", "8")]


def test_workbook_with_title_numeric_cells_and_notes_sheet_is_parsed(tmp_path):
    create_files(tmp_path, "1.jpg", "2.jpg")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in [["Line 2, March"], [], ["Image ID", "Class"], [1, 3.0], [2, "007"]]:
        sheet.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    assert list_rows(tmp_path / "labels.xlsx", tmp_path) == [("1.jpg", "3"), ("2.jpg", "007")]


def test_ambiguous_bare_names_require_root(tmp_path):
    create_files(tmp_path, "train/01.jpg", "test/01.jpg")
    for name in ("train.csv", "labels.csv"):
        (tmp_path / name).write_text("id,label\n01,cat")
    assert list_rows(tmp_path / "train.csv", tmp_path) == [("train/01.jpg", "cat")]
    with pytest.raises(InputError, match=r"could mean the images in.*--root"):
        list_rows(tmp_path / "labels.csv", tmp_path)
    assert (
        list_rows(tmp_path / "labels.csv", tmp_path, root=tmp_path / "test")[0][0] == "test/01.jpg"
    )


def test_custom_columns_are_used_and_unknown_column_is_rejected(tmp_path):
    create_files(tmp_path, "a.png")
    (file := tmp_path / "l.csv").write_text("Foto,label,Befund\na.png,old,new")
    assert list_rows(file, tmp_path, columns=("foto", "Befund")) == [("a.png", "new")]
    with pytest.raises(InputError, match="--label-column: no table has a column named 'Befnd'"):
        list_rows(file, tmp_path, columns=("foto", "Befnd"))


def test_duplicate_row_preserves_group(tmp_path):
    create_files(tmp_path, "a.png")
    (tmp_path / "l.csv").write_text("path,label,group\na.png,,p1\na.png,cat,\na.png,,")
    (row,) = Lister().read_rows(tmp_path / "l.csv", labeled=True)
    assert (row.label, row.group) == ("cat", "p1")


@pytest.mark.parametrize("old_prefix", ["/home/ann/project/", "C:\\Users\\ann\\project\\"])
def test_root_resolves_absolute_paths_after_move(tmp_path, old_prefix):
    create_files(tmp_path, "field/x/a.png", "field/y/a.png")
    rows = f"{old_prefix}field/x/a.png,cat,random\n{old_prefix}field/y/a.png,dog,random"
    (file := tmp_path / "l.csv").write_text(f"path,label,picked\n{rows}")
    with pytest.raises(InputError, match="give their new directory as --root"):
        list_rows(file, tmp_path)
    for root in (tmp_path, tmp_path / "field"):
        expected = [("field/x/a.png", "cat"), ("field/y/a.png", "dog")]
        assert list_rows(file, tmp_path, root=root) == expected
