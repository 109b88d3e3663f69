"""Tests of the published protocol, with the real split lists and small synthetic images."""

import os
import shutil
import tarfile
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from fewshift import InputError, benchmark
from fewshift.benchmark import splits
from fewshift.benchmark.datasets import DATASETS, DomainPair
from fewshift.benchmark.splits import SplitBuilder
from fewshift.benchmark.store import Store
from fewshift.data.images import InputImage, scan_images
from tests.helpers import TINY

FAST_OPTIONS = TINY | {"image_size": 16, "mode": "frozen", "methods": "st", "variants": "plain"}
FAST_OPTIONS |= {"seeds": 0, "steps": 40, "validation_interval": 10, "quiet": True}


def generate_images(root, list_paths):
    """Create each image in `list_paths` as a hard link to one of five solid images per class."""
    (root / ".originals").mkdir(parents=True)
    lines = {line for file in list_paths for line in file.read_text().splitlines()}
    rows = [line.rsplit(" ", 1) for line in sorted(lines)]
    for directory in {os.path.dirname(path) for path, _ in rows}:
        (root / directory).mkdir(parents=True)

    @cache
    def write_original(label, variant):
        colour = np.random.default_rng(int(label)).integers(0, 250, 3) + variant
        Image.new("RGB", (8, 8), tuple(colour)).save(
            path := f"{root}/.originals/{label}-{variant}.png"
        )
        return path

    for index, (path, label) in enumerate(rows):
        os.link(write_original(label, index % 5), f"{root}/{path}")


@pytest.fixture(autouse=True)
def memoized_scan(monkeypatch):
    """Scan each inode once, since `generate_images` creates up to 43,000 hard links."""
    images_by_inode = {}

    def scan_image(path):
        if (inode := os.stat(path).st_ino) not in images_by_inode:
            (images_by_inode[inode],) = scan_images([path])
        return InputImage(path, images_by_inode[inode].digest)

    monkeypatch.setattr(splits, "scan_images", lambda paths: list(map(scan_image, paths)))


@pytest.fixture
def lists_directory(real_data, tmp_path):
    with tarfile.open(real_data / "splits/multi.tar.xz") as archive:
        archive.extractall(tmp_path / "lists", filter="data")
    (tmp_path / "lists/office_home").symlink_to(real_data / "splits/office_home")
    return tmp_path / "lists"


@pytest.mark.parametrize(
    ("name", "task", "shots", "class_count", "expected_sizes"),
    [
        ("office-home", DomainPair("Clipart", "Art"), 1, 65, [4365, 65, 2362, 195]),
        ("domainnet", DomainPair("clipart", "sketch"), 3, 126, [18703, 378, 23826, 378]),
    ],
)
def test_published_splits_are_used_unmodified(
    lists_directory, tmp_path, name, task, shots, class_count, expected_sizes
):
    root, out = tmp_path / "images", tmp_path / "results"
    generate_images(root, DATASETS[name].get_list_paths(lists_directory, task, shots).values())
    if name == "office-home":
        split = SplitBuilder(DATASETS[name], root, lists_directory).build_split(
            task, shots, 0, None
        )
        assert [len(examples) for examples in split.task.sets.values()][:4] == expected_sizes
        assert not split.task.get_labels("unlabeled")

    benchmark.run(
        name,
        out,
        root=root,
        lists=lists_directory,
        tasks=":".join(task),
        shots=shots,
        **FAST_OPTIONS,
    )
    (run,) = Store(out).load_runs()[0]
    assert (len(run.classes), int(Store(out).load_arrays(run)["confusion"].sum())) == (
        class_count,
        expected_sizes[2],
    )
    best_score = max(run.selection["scores"], key=lambda score: score[::-1])
    assert run.scores["test"] == next(
        row["test"] for row in run.curve if row["step"] == best_score[0]
    )
    assert {"last", "without-validation", "validation"} < set(run.scores)
    assert run.departures["mode"] == "frozen"
    assert ": the paper" not in benchmark.table(out)


def test_table_includes_paper_results_only_for_matching_settings(
    lists_directory, tmp_path, monkeypatch
):
    root, task = tmp_path / "images", DomainPair("Art", "Clipart")
    generate_images(root, DATASETS["office-home"].get_list_paths(lists_directory, task, 3).values())
    monkeypatch.setattr("fewshift.training.modes.FinetuneMode.add_images", lambda *_: None)
    monkeypatch.setattr("fewshift.benchmark.running.run_trial", lambda *_: ({}, {}))
    monkeypatch.setattr(
        "fewshift.networks.pretrained._download",
        lambda *_: torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()),
    )
    options = {
        "root": root,
        "lists": lists_directory,
        "tasks": "art:clipart",
        "shots": 3,
        "seeds": 0,
    }
    benchmark.run(
        "office-home", tmp_path / "out", **options, vary={"warmup": [500, 1000]}, methods="mme"
    )
    benchmark.run("office-home", tmp_path / "out", **options, methods="st", corrector="ideal-model")
    benchmark.run("office-home", tmp_path / "out", **options, methods="ent", batch_size=8)
    lines = benchmark.table(tmp_path / "out").splitlines()
    paper_values = dict(line.split(" | ")[:2] for line in lines if "the paper" in line)
    assert paper_values == {
        "| S+T: the paper, Table 2": "58.1",
        "| S+T: the paper, Table 5": "54.0",
        "| S+T + SLA (corrector=ideal-model) [oracle]: the paper, Table 2": "87.4",
        "| MME: the paper, Table 5": "63.6",
        "| MME + SLA (warmup=500): the paper, Table 5": "65.9",
        "| MME + SLA (warmup=1000): the paper, Table 8": "65.0",
    }

    quoted_method_options = options | {"methods": "ent,ape,decota,mcl", "variants": "plain"}
    for recipe, expected in [
        ("sla", {"MCL": "64.1"}),
        ("original", {"ENT": "61.3", "APE": "63.9", "DECOTA": "64.0", "MCL": "67.5"}),
    ]:
        benchmark.run("office-home", tmp_path / recipe, **quoted_method_options, recipe=recipe)
        heading, *lines = benchmark.table(tmp_path / recipe).splitlines()
        assert "65 classes, on resnet34.tv_in1k" in heading
        rows = [line[2:].split(" | ") for line in lines if "the paper" in line]
        assert {row[0].split(":")[0]: row[1] for row in rows} == expected

    copied_lists = shutil.copytree(
        lists_directory / "office_home", tmp_path / "own", copy_function=shutil.copyfile
    )
    validation = copied_lists / "validation_target_images_Clipart_3.txt"
    rows = validation.read_text().splitlines()
    for out, list_rows, is_published in [
        ("resaved", rows[::-1], True),
        ("edited", rows[1:], False),
    ]:
        validation.write_text("\r\n".join(list_rows), encoding="utf-8-sig", newline="")
        copied_list_options = options | {
            "lists": copied_lists,
            "methods": "st",
            "variants": "plain",
        }
        benchmark.run("office-home", tmp_path / out, **copied_list_options)
        assert (": the paper" in benchmark.table(tmp_path / out)) == is_published


def test_invalid_layout_error_names_missing_files_and_download_source(lists_directory, tmp_path):
    root, out = tmp_path / "images", tmp_path / "results"
    for domain in ("Art", "Clipart", "Product"):
        (root / domain).mkdir(parents=True)
    with pytest.raises(InputError, match=r"has no directory Real\. .*named 'Real World'"):
        benchmark.run("office-home", out, root=root, lists=lists_directory)
    (root / "Real World").mkdir()
    with pytest.raises(InputError, match=r"needs --lists.*SSDA_MME"):
        benchmark.run("office-home", out, root=root)
    with pytest.raises(InputError, match=r"has no labeled_target_images_Art_5\.txt"):
        benchmark.run("office-home", out, root=root, lists=lists_directory, shots=5)
    with pytest.raises(InputError, match=r"line 1: there is no file .*Art/Alarm_Clock"):
        benchmark.run("office-home", out, root=root, lists=lists_directory)
