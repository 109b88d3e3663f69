import json
from datetime import datetime
from importlib.metadata import version

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import fewshift
from fewshift.model.migration import migrate_options
from tests.helpers import read_csv
from tests.model.test_formats import FORMATS


def test_outputs_have_the_id_that_info_shows(default_run, tmp_path, cli):
    info, model = (
        json.loads(cli("info", default_run.out, "--json").out),
        fewshift.load(default_run.out),
    )
    assert info == model.info
    assert (info["version"], info["parent"]) == (version("fewshift"), None)
    assert datetime.fromisoformat(info["created"]).tzinfo
    assert info["inputs"]["labeled"]["per_class"] == {"blue": 2, "green": 2, "red": 2}
    assert info["inputs"]["source"]["paths"] == [str(default_run.source)]
    fewshift.export(model, tmp_path / "model.onnx")
    metadata = {each.key: each.value for each in onnx.load(tmp_path / "model.onnx").metadata_props}
    ids = {row["model"] for row in read_csv(default_run.out / "predictions.csv")}
    assert ids | {metadata["model_id"], model.metrics["model_id"]} == {info["id"]}
    assert info["id"] in cli("info", default_run.out).out


def test_id_depends_only_on_the_model(task):
    first, same, other = (fewshift.fit(**task, alpha=alpha).id for alpha in (0.3, 0.3, 0.6))
    assert first == same != other


def test_earlier_format_keeps_its_id_when_saved_again(tmp_path, cli):
    (model := fewshift.load(FORMATS / "3-rule")).save(tmp_path / "again")
    for directory in (FORMATS / "3-rule", tmp_path / "again"):
        info = json.loads(cli("info", directory, "--json").out)
        assert (info["id"], info["created"]) == (model.id, None)


def test_stripped_copy_has_no_private_data_and_predicts_the_same(tiny_run, tmp_path, cli):
    assert "keeps the features" in cli("strip", tiny_run.out, "--out", tmp_path / "copy").out
    files = {path.name: path.read_bytes() for path in (tmp_path / "copy").iterdir()}
    original, copy = fewshift.load(tiny_run.out), fewshift.load(tmp_path / "copy")
    assert files.keys() == {"model.json", "model.safetensors"}
    assert tiny_run.out.parent.name.encode() not in b"".join(files.values())
    assert bytes.fromhex(original.record.images[0].digest) not in files["model.safetensors"]
    assert copy.predict_table(tiny_run.labeled) == original.predict_table(tiny_run.labeled)
    with pytest.raises(fewshift.InputError, match="not an empty directory"):
        fewshift.strip_model(original, tiny_run.out)

    minimal = fewshift.strip_model(original, tmp_path / "minimal", always_answer=True)
    assert minimal.info["parent"] == original.id != minimal.id
    assert "rule.known.proper" not in load_file(tmp_path / "minimal/model.safetensors")
    np.testing.assert_array_equal(*(m.predict_proba(tiny_run.labeled) for m in (minimal, original)))


@pytest.mark.parametrize(
    ("method", "resolved", "expected"),
    [
        ("spread", {"reach": 0.5, "align": True, "balance": 1.0}, {"rounds": 2}),
        ("spread", {"balance": 0.5}, {"align": False, "balance": 0.5, "rounds": 2}),
        ("mine.py:Mine", {"reach": 0.5}, {"align": False, "balance": 0.5, "rounds": 2}),
    ],
)
def test_migrate_options_drops_only_options_of_the_earlier_default(method, resolved, expected):
    options = {"seed": 3, "method_options": {"align": False, "balance": 0.5, "rounds": 2}}
    if expected == {"rounds": 2}:
        options["method_options"]["reach"] = 0.5
    actual = migrate_options(options, {"method": method, "method_options": resolved})
    assert actual == {"seed": 3, "method_options": expected}
