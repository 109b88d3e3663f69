import sqlite3
from contextlib import closing

import numpy as np
import pytest
import timm
from safetensors.numpy import save_file

import fewshift
from fewshift.data import decoding
from fewshift.utils import cache
from tests.forking import CLI_PROGRAM, fork_program
from tests.helpers import have_same_weights, list_images, to_flags, write_set


def test_changing_labels_method_or_seed_reuses_cached_features(task, backbone_passes):
    fewshift.fit(**task)
    backbone_passes.clear()
    (task["labeled"] / "red/0.png").rename(task["labeled"] / "blue/renamed.png")
    fewshift.fit(**task)
    fewshift.fit(**task | {"method": "cdac", "steps": 2}, seed=1)
    assert backbone_passes == []


@pytest.mark.parametrize(
    "change", [{"image_size": 56}, {"mean": "0,0,0"}, {"precision": "bfloat16"}]
)
def test_changing_preprocessing_or_precision_misses_cache(task, backbone_passes, change):
    fewshift.fit(**task)
    first = len(backbone_passes)
    fewshift.fit(**task | change)
    assert len(backbone_passes) == 2 * first


def test_modified_image_invalidates_cache_entry(task):
    model, image = fewshift.fit(**task), task["unlabeled"] / "red/0.png"
    assert model.predict([image]) == ["red"]
    write_set(task["unlabeled"], 1, seed=7, tint=35, names={"red": "blue"})
    assert model.predict([image]) == ["blue"]


def corrupt_values(file):
    if file.suffix == ".sqlite":
        with closing(sqlite3.connect(file)) as database, database:
            database.execute("UPDATE entries SET value = zeroblob(length(value))")
    else:
        file.write_bytes(file.read_bytes()[:-9] + bytes(range(9)))


CORRUPTIONS = {
    "values": corrupt_values,
    "truncated": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "overwritten": lambda file: file.write_bytes(b"something else" * 99),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "options", [{}, {"mode": "finetune", "steps": 1, "batch_size": 2}], ids=str
)
def test_images_are_decoded_again_only_after_cache_corruption(
    task, monkeypatch, options, corruption
):
    decoded, decode = [], decoding.decode_image
    monkeypatch.setattr(decoding, "decode_image", lambda *a: (decoded.append(1), decode(*a))[1])
    first = fewshift.fit(**task, **options)
    fewshift.fit(**task, **options)
    assert len(decoded) == 66
    for file in cache.get_entry_directory().iterdir():
        CORRUPTIONS[corruption](file)
    for _ in range(2):
        assert have_same_weights(first, fewshift.fit(**task, **options))
        assert len(decoded) == 2 * 66


def test_modified_weight_file_invalidates_cache(task, tmp_path):
    task |= {"backbone": tmp_path / "own.safetensors", "architecture": "test_resnet"}
    features = []
    for _ in range(2):
        state = timm.create_model("test_resnet").state_dict()
        save_file({name: value.numpy() for name, value in state.items()}, task["backbone"])
        model = fewshift.fit(**task)
        features.append(model.encoder.get_features(model.scan_images(task["labeled"]), store=False))
    assert not np.allclose(*features, atol=1e-2)


@pytest.mark.parametrize("width", [384, 1920, 2048])
def test_cache_disk_overhead_is_bounded_and_reported(width):
    table, entry = cache.CacheTable("features"), bytes(4 * width + 38)
    for start in range(0, 1024, 128):
        table.put({f"{key:032}": entry for key in range(start, start + 128)})
    entry_count, size = cache.measure_usage()
    assert entry_count == 1024
    assert size >= sum(file.stat().st_size for file in cache.get_entry_directory().iterdir())
    assert 1 < size / (1024 * len(entry)) < 1.4


def test_two_processes_share_one_cache(task, tmp_path):
    runs, log = [tmp_path / "a", tmp_path / "b"], tmp_path / "log"
    processes = [
        fork_program(CLI_PROGRAM, ["fit", *to_flags(**task, out=out)], log, OMP_NUM_THREADS="1")
        for out in runs
    ]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0], log.read_text()
    assert have_same_weights(*map(fewshift.load, runs))
    assert cache.measure_usage()[0] == 66


def test_predict_does_not_write_to_cache(tiny_run):
    fewshift.load(tiny_run.out).predict(list_images(tiny_run.source))
    assert cache.measure_usage() == (0, 0)


def test_cache_command_reports_and_clears_only_cache_entries(task, cli, private_cache):
    fewshift.fit(**task)
    (private_cache / "mine.txt").write_text("mine")
    assert "66 entries" in cli("cache").out
    assert cli("cache", "--clear").status == 0
    assert "0 entries" in cli("cache").out
    assert (private_cache / "mine.txt").exists()


def test_unwritable_cache_error_names_environment_variable(task, private_cache):
    private_cache.write_text("a file, where a directory should be")
    with pytest.raises(fewshift.InputError, match="FEWSHIFT_CACHE"):
        fewshift.fit(**task)


def test_source_per_class_limits_inference_and_features_are_reused(task, backbone_passes):
    capped = fewshift.fit(**task, source_per_class=2)
    assert capped.metrics["images"]["source"] == 6
    assert sum(backbone_passes) == 48  # 6 + 6 + 30, padded to batches of 8
    assert (
        capped.fingerprints["with_labels"].digests
        < fewshift.fit(**task).fingerprints["with_labels"].digests
    )
    assert sum(backbone_passes) <= 48 + 24 + 16
