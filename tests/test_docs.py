"""Run the documentation's examples on a tiny backbone, and check that its links resolve."""

import re
import shlex
from pathlib import Path

import pytest

from fewshift.options import presets
from tests.helpers import EXAMPLES, TINY, list_images, read_csv, write_csv, write_set

pytestmark = pytest.mark.usefixtures("shared_cache", "memoized_export")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def write_labels_from_directories(file, paths):
    write_csv(file, [(path, Path(path).parent.name) for path in paths])


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{n}.md" for n in ("guide", "usage", "service", "benchmark", "own-method")),
    ],
)
def test_examples_run(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    fast_defaults = presets.MODE_DEFAULTS["frozen"] | TINY | {"steps": 20}
    monkeypatch.setitem(presets.MODE_DEFAULTS, "frozen", fast_defaults)
    for seed, name in enumerate(
        ["studio", "field", "new-photos", "domains/studio", "domains/field"]
    ):
        write_set(tmp_path / name, 12, seed)
    Path("examples").symlink_to(EXAMPLES)
    write_labels_from_directories(Path("old-model.csv"), field := list_images(Path("field")))
    text, command_count = (ROOT / page).read_text("utf-8").replace("\\\n", ""), 0
    if "\nfewshift suggest" not in text:
        write_labels_from_directories(Path("labels.csv"), field[::6])

    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if language == "python":
            exec(code, {})
        elif language == "toml":
            Path("run.toml").write_text(code)
            code = "fewshift fit --config run.toml --overwrite"
        for line in re.findall(r"^fewshift (?!label )(.*)", code, re.M):
            result = cli(*(arguments := shlex.split(line, comments=True)))
            assert result.status == 0, result.err
            command_count += 1
            if arguments[0] == "suggest":
                write_labels_from_directories(
                    sheet := Path(arguments[-1]), [row["path"] for row in read_csv(sheet)]
                )
    assert command_count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8").lower(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]
