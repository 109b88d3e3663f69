"""Tests of the built-in datasets' directory layouts, with synthetic images and split lists."""

import pytest

from fewshift.benchmark.datasets import DATASETS, DomainPair
from fewshift.benchmark.splits import SplitBuilder
from tests.helpers import write_set

OFFICE_HOME = DATASETS["office-home"]


@pytest.mark.parametrize("task", [DomainPair("Art", "Real"), DomainPair("Real", "Art")], ids=str)
@pytest.mark.parametrize("directory_name", ["Real World", "Real_World", "RealWorld"])
def test_office_home_split_is_independent_of_real_directory_name(tmp_path, task, directory_name):
    root = tmp_path / "images"
    write_set(root / "Art", 3, seed=1)
    write_set(root / "Real", 3, seed=2)
    for role, list_path in OFFICE_HOME.get_list_paths(tmp_path, task, 1).items():
        domain = task.source if role == "source" else task.target
        list_path.write_text(
            "".join(
                f"{image.relative_to(root).as_posix()} {label}\n"
                for label, class_directory in enumerate(sorted((root / domain).iterdir()))
                for image in class_directory.iterdir()
            )
        )

    def compute_split_fingerprint():
        OFFICE_HOME.validate_layout(root, tmp_path, [task], [1])
        split = SplitBuilder(OFFICE_HOME, root, tmp_path).build_split(task, 1, 0, None)
        return split.compute_fingerprint()

    expected = compute_split_fingerprint()
    (root / "Real").rename(root / directory_name)
    assert compute_split_fingerprint() == expected
