"""Twelve monthly updates on real images, each of which is deleted after its month."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import fewshift
from tests.helpers import read_csv, to_flags, write_csv

CLASS_COUNT, NEW_CLASS_MONTH = 3, 6
OPTIONS = {"image_size": 56, "device": "cpu", "max_stored": 36, "thumbnails": False}


def get_accuracy(model, directory):
    return fewshift.evaluate(model, directory)["accuracy"]


def test_year_in_service(real_data, default_run, private_cache, tmp_path, monkeypatch, cli):
    shutil.copytree(default_run.out.with_name("cache"), private_cache)  # has the prepared backbone
    monkeypatch.chdir(tmp_path)
    names = ["back_pack", "bike", "keyboard", "mug"]
    known, new_class, rng = names[:CLASS_COUNT], names[-1], np.random.default_rng(0)
    pools = {
        (domain, name): iter(
            rng.permutation(sorted((real_data / f"office31/{domain}/images/{name}").iterdir()))
        )
        for domain in ("webcam", "amazon")
        for name in names
    }

    def copy_images(directory, classes, count, domain="amazon"):
        for name in classes:
            Path(directory, name).mkdir(parents=True)
            for index in range(count):  # each month reuses these file names
                shutil.copy(next(pools[domain, name]), Path(directory, name, f"{index}.jpg"))
        return directory

    def run_command(*arguments):
        result = cli(*arguments)
        assert result.status == 0, result.err
        return result.out

    inputs = {
        "source": copy_images("source", known, 6, "webcam"),
        "labeled": copy_images("labeled", known, 5),
        "unlabeled": copy_images("inbox", known, 10),
    }
    fresh = copy_images("fresh", known, 11)
    run_command("fit", *to_flags(**inputs, **OPTIONS, min_recall="bike=0.5", out="run-0"))
    model = fewshift.load("run-0")
    first_accuracy, ids, sizes = get_accuracy(model, fresh), [model.id], []
    for directory in inputs.values():
        shutil.rmtree(directory)

    for month in range(1, 13):
        inbox = copy_images("inbox", names if month >= NEW_CLASS_MONTH else known, 1)
        options = {"unlabeled": inbox}
        if month == NEW_CLASS_MONTH:
            options |= {"labeled": copy_images("labeled", [new_class], 3), "new_class": new_class}
        if month == 1:  # a person checks the predictions
            run_command(
                "predict", "run-0", inbox, "--out", "checked.csv", "--summary", "month.json"
            )
            assert json.loads(Path("month.json").read_text())["model_id"] == model.id
            rows = read_csv(Path("checked.csv"))
            rows[0] |= {"label": Path(rows[0]["path"]).parent.name, "checked": "yes"}
            options["labeled"] = write_csv(Path("checked.csv"), [r.values() for r in rows], rows[0])
        if month in (1, NEW_CLASS_MONTH):
            run_command("update", f"run-{month - 1}", *to_flags(**options, out=f"run-{month}"))
            model = fewshift.load(f"run-{month}")
        else:
            model = fewshift.update_model(model, **options, out=f"run-{month}")
        assert model.info["parent"] == ids[-1]
        ids.append(model.id)
        sizes.append(Path(f"run-{month}/features.safetensors").stat().st_size)
        for directory in (inbox, f"run-{month - 1}"):
            shutil.rmtree(directory)

    info = json.loads(run_command("info", "run-12", "--json"))
    assert (info["classes"], len(set(ids))) == (names, 13)
    assert info["inputs"]["labeled"]["images"] == 5 * CLASS_COUNT + 3 + 1
    assert len(set(sizes[NEW_CLASS_MONTH:])) == 1
    assert get_accuracy(model, fresh) >= first_accuracy - 0.05 > 0.7
    assert model.predict(copy_images("later", [new_class], 5)).count(new_class) >= 4
    bikes = model.predict_table(f"{fresh}/bike")
    pairs = zip(bikes["label"], bikes["review"], strict=True)
    assert np.mean([label == "bike" or review for label, review in pairs]) >= 0.5

    assert not model.check_drift(fresh).drifted
    for path in sorted(Path(fresh).rglob("*.jpg")):
        model.predict(Image.open(path).filter(ImageFilter.GaussianBlur(25)))
    assert model.check_drift().drifted
