"""The guarantee of `--min-recall`."""

import numpy as np
import pytest

import fewshift
from fewshift.evaluation.recall import select_threshold
from fewshift.features.onnx_graph import GraphWriter, make_model
from fewshift.features.onnx_session import open_session
from fewshift.model.symbolic import SymbolicTensor
from tests.helpers import read_csv, to_flags, write_csv, write_set
from tests.solvers.synthetic import SyntheticDomains, decide, fit


@pytest.mark.parametrize(("count", "recall"), [(59, 0.95), (100, 0.9), (400, 0.9)])
def test_threshold_fails_in_at_most_5_percent_of_samples(count, recall):
    samples = np.random.default_rng(0).random((1000, count))
    # For uniform scores, the recall is 1 minus the threshold.
    failure_rate = np.mean([1 - select_threshold(list(s), recall) < recall for s in samples])
    assert 0.01 < failure_rate < 0.05 + 2 * (0.05 * 0.95 / len(samples)) ** 0.5


def test_recall_holds_on_fresh_features_and_in_onnx():
    domains = SyntheticDomains(drift=1.2, noise=4)
    data = domains.make_dataset(domains.sample_target(60), domains.sample_target(40))
    fitted = fit(data, assess=True, min_recall={"a": 0.9})
    features, labels = domains.sample_target(500)
    decisions = decide(fitted, features)
    is_predicted = decisions.get_labels() == 0
    assert (
        is_predicted[labels == 0].mean()
        < 0.9
        <= (is_predicted | decisions.review)[labels == 0].mean()
    )
    assert decisions.review.mean() < 0.5
    assert not (is_predicted & decisions.review).any()

    graph = GraphWriter("test.")
    tensor = SymbolicTensor(graph, "features")
    review = fitted.rule.decide(tensor, fitted.head.compute_logits(tensor), 4, False).review
    outputs = {graph.name_output(review.value, "review"): ["batch"]}
    proto = make_model(graph.build_graph({"features": ["batch", features.shape[1]]}, outputs))
    proto.graph.output[0].type.tensor_type.elem_type = proto.graph.initializer[0].BOOL
    actual = open_session(proto.SerializeToString()).run(None, {"features": features})[0]
    np.testing.assert_array_equal(actual, decisions.review)


def test_too_few_labels_mark_all_other_predictions_and_are_counted_by_group(task, tmp_path, cli):
    paths = sorted(task["labeled"].rglob("*.png"))
    rows = [(path, path.parent.name, path.parent.name) for path in paths]
    task["labeled"] = write_csv(tmp_path / "labels.csv", rows, ("path", "label", "group"))
    result = cli("fit", *to_flags(**task, min_recall="Red=0.95", out=(run := tmp_path / "run")))
    assert "needs 58 more labels of red in --labeled" in result.out
    assert "marks 67% of the unlabelled images" in result.out
    table = fewshift.load(run).predict_table(task["unlabeled"])
    assert table["review"] == [label != "red" for label in table["label"]]
    held_out = read_csv(run / "held_out.csv")
    assert sorted(row["path"] for row in held_out) == list(map(str, paths))
    assert all(float(row[f"probability_{row['held_out_prediction']}"]) > 1 / 3 for row in held_out)


def test_loop_method_calibrates_on_the_validation_set(loop_task, tmp_path):
    validation = write_set(tmp_path / "validation", 5, seed=4, tint=35)
    model = fewshift.fit(
        **loop_task | {"steps": 20}, validation=validation, min_recall={"red": 0.5}
    )
    guarantee = model.metrics["recall"]["red"]
    assert (guarantee["labels"], guarantee["labels_in"]) == (5, "--validation")
    assert 0 < guarantee["threshold"] < 1


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"rde": 0.9}, "not one of the classes"),
        ({"red": 1}, "less than 1"),
        ("red", "NAME=VALUE"),
        ({"(none)": 0.9}, "needs a class"),
    ],
)
def test_invalid_value_is_refused(task, value, message):
    with pytest.raises(fewshift.InputError, match=f"--min-recall.*{message}"):
        fewshift.fit(**task, min_recall=value)
