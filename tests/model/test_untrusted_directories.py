"""An untrusted model directory either loads or raises `InputError`, and executes no code."""

import copy
import hashlib
import json
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image
from safetensors.numpy import load_file, save, save_file

import fewshift
from fewshift import InputError
from tests.helpers import list_images, write_csv, write_patterns, write_set, write_task

FORMATS = Path(__file__).with_name("formats")
IMAGES = [Image.new("RGB", (40, 30), colour) for colour in ("red", "navy")]
FUZZ_VALUES = [None, True, -1, 0, 1, 3, 10**9, 10**30, 0.5, float("nan"), "", "..", "__class__"]
FUZZ_VALUES += [[], [[]], [10**9] * 2, {}, {"value": "absent"}, {"torch": "load"}, {"float": "x"}]
TENSOR_MUTATIONS = [
    lambda array: array.reshape(-1)[:0],
    lambda array: array.reshape(-1)[1:],
    lambda array: array[None],
    lambda array: array.T,
    lambda array: array.astype(np.int64),
    lambda array: array.astype(np.float64),
    lambda array: array.astype(bool),
    lambda array: np.full(array.shape, np.nan, np.float32),
    lambda array: np.array(1, np.float32),
]


class StoredModel:
    """A mutable copy of a model directory, which `write` saves with a valid checksum."""

    def __init__(self, directory):
        self.document = json.loads((directory / "model.json").read_text())
        self.tensors = load_file(directory / "model.safetensors")
        metrics = directory / "metrics.json"
        self.metrics = json.loads(metrics.read_text()) if metrics.exists() else {}

    def write(self, directory):
        weights = save({name: np.array(array, order="C") for name, array in self.tensors.items()})
        document = self.document | {"weights_sha256": hashlib.sha256(weights).hexdigest()}
        directory.mkdir(exist_ok=True)
        (directory / "model.safetensors").write_bytes(weights)
        (directory / "model.json").write_text(json.dumps(document))
        (directory / "metrics.json").write_text(json.dumps(self.metrics))
        return directory


def mutate_random_value(tree, rng):
    key_path = []
    while not key_path or (isinstance(tree, dict | list) and tree and rng.random() < 0.85):
        parent, key = tree, rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        key_path, tree = [*key_path, key], parent[key]
    if rng.random() < 0.15:
        del parent[key]
        return f"{key_path} removed"
    parent[key] = copy.deepcopy(rng.choice(FUZZ_VALUES))
    return f"{key_path} = {parent[key]}"


def mutate_model(stored, rng):
    """Apply one random mutation, and return its description."""
    part = rng.choice(["document", "encoder", "tensors", "metrics"])
    if part == "metrics" and stored.metrics:
        return mutate_random_value(stored.metrics, rng)
    if part == "encoder":
        return mutate_random_value(
            stored.document.get("encoder") or stored.document["backbone"], rng
        )
    if part == "document":
        return mutate_random_value(stored.document, rng)
    kind = rng.choice(sorted({name.split(".")[0] for name in stored.tensors}))
    name = rng.choice([name for name in sorted(stored.tensors) if name.startswith(kind)])
    array, choice = stored.tensors.pop(name), rng.randrange(len(TENSOR_MUTATIONS) + 1)
    if choice < len(TENSOR_MUTATIONS):
        stored.tensors[name] = TENSOR_MUTATIONS[choice](array)
    return f"{name} by change {choice}"


@pytest.fixture(scope="module")
def small_dinov2(tmp_path_factory):
    """A complete run on a 5-block, 64-wide DINOv2, which loads quickly."""
    directory, name = tmp_path_factory.mktemp("dinov2"), "vit_small_patch14_dinov2"
    create_small_model = partial(timm.create_model, depth=5, embed_dim=64, num_heads=1)
    state = create_small_model(name, img_size=28).state_dict()
    save_file({k: v.numpy() for k, v in state.items()}, weights := directory / "own.safetensors")
    options = {"backbone": weights, "architecture": name, "image_size": 28, "device": "cpu"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEWSHIFT_CACHE", str(directory / "cache"))
        patch.setattr(timm, "create_model", create_small_model)
        fewshift.fit(
            **write_task(directory, write_patterns),
            **options,
            min_precision=0.5,
            out=directory / "run",
        )
    return directory / "run"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["1-timm", "2-centres", "2-committee", "3-rule", "a whole run"])
def test_mutated_model_gives_valid_results_or_input_error(name, small_dinov2, tmp_path):
    original = small_dinov2 if name == "a whole run" else FORMATS / name
    labeled, unlabeled = (write_patterns(tmp_path / str(seed), 1, seed, 35) for seed in (2, 4))
    rejected_count, trial_count = 0, 30 if "timm" in name else 90
    for seed in range(trial_count):
        stored = StoredModel(original)
        change = mutate_model(stored, random.Random(f"{name} {seed}"))
        try:
            model = fewshift.load(stored.write(tmp_path / "run"), "cpu")
            probabilities = model.predict_proba(IMAGES)
            assert probabilities.shape == (2, len(model.classes))
            np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-4)
            assert 0 <= fewshift.evaluate(model, labeled)["accuracy"] <= 1
            assert len(fewshift.suggest(model, 1, images=unlabeled)) == 1
        except InputError:
            rejected_count += 1
        except Exception as error:
            pytest.fail(f"With {change}: {error!r}")
    assert 0.1 < rejected_count / trial_count < 0.9


def write_model_with_first_node(tmp_path, **changes):
    stored = StoredModel(FORMATS / "3-rule")
    stored.document["encoder"]["architecture"]["graph"]["nodes"][0] |= changes
    return stored.write(tmp_path / "run")


@pytest.mark.parametrize(
    "operator",
    [
        *("aten.from_file.default", "attrgetter", "os.system", "aten.add_.Tensor"),
        *("aten._upsample_bicubic2d_aa.__class__", "aten._upsample_bilinear2d_aa.default.py_impl"),
        *("aten._upsample_bicubic2d_aa.out", "aten._upsample_bicubic2d_aa_backward.default"),
        *("aten.__class__.mro", "aten.relu.overloads"),
    ],
)
def test_graph_accepts_only_allowlisted_operators(tmp_path, operator):
    with pytest.raises(InputError, match="not a core operator"):
        fewshift.load(write_model_with_first_node(tmp_path, op=operator))


@pytest.mark.parametrize(
    ("operator", "arguments", "message"),
    [
        ("aten.full.default", [[10**6, 10**6], 0], "limit on memory"),
        ("aten.full.default", [[1], {"torch": "load"}], "not an argument"),
        ("aten.gelu.default", ["/some/file"], "not an argument"),
        ("mul", [[0], 10**12], "was given a list"),
        ("getitem", ["text", 0], "was given a str"),
    ],
)
def test_graph_operator_arguments_are_validated(tmp_path, operator, arguments, message):
    with pytest.raises(InputError, match=message):
        fewshift.load(write_model_with_first_node(tmp_path, op=operator, args=arguments, kwargs={}))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("architecture", {"copies": 10**6}, "limit is 16 copies"),
        ("architecture", {"timm": "local-dir:."}, "neither a timm name"),
        ("architecture", {"timm": "vit_gigantic_patch14_224"}, "weights are not those of"),
        ("architecture", {"image_size": [10**5] * 2}, "another size than the view's"),
        ("view", {"size": [10**5] * 2}, "sides of 1 to 2048"),
    ],
)
def test_limits_apply_to_declared_architecture_and_preprocessing(
    tiny_run, tmp_path, part, change, message
):
    stored = StoredModel(tiny_run.out)
    stored.document["encoder"][part] |= change
    directory = stored.write(tmp_path / "run")
    with pytest.raises(InputError, match=rf"model\.json.*{message}"):
        fewshift.load(directory).predict(IMAGES)
    with pytest.raises(InputError, match=rf"model\.json.*{message}"):
        fewshift.export(fewshift.load(directory), tmp_path / "model.onnx")


def test_edited_run_cannot_add_external_images_to_suggestions(tiny_run, tmp_path):
    directory = shutil.copytree(tiny_run.out, tmp_path / "run")
    private = list_images(write_set(tmp_path / "private", 2, seed=9))
    run_images = list_images(tiny_run.unlabeled)
    write_csv(directory / "predictions.csv", [(path, "red") for path in private + run_images])
    stored = StoredModel(directory)
    stored.metrics["labeled_paths"] = stored.metrics["scored_paths"] = list(map(str, private))
    suggested = fewshift.suggest(fewshift.load(stored.write(directory)), 36)
    assert {Path(path).parents[1] for path in suggested} == {tiny_run.unlabeled}


@pytest.mark.parametrize("identity", [{}, {"options": 1}, {"contents": None}])
def test_run_with_corrupt_identity_is_not_resumed(tiny_run, tmp_path, identity):
    stored = StoredModel(tiny_run.out)
    stored.document["identity"] = identity and stored.document["identity"] | identity
    with pytest.raises(InputError, match="Cannot resume"):
        fewshift.fit(**vars(tiny_run) | {"out": stored.write(tmp_path / "run")}, resume=True)
