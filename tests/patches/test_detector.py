"""The patch detector, on synthetic tokens in which a defect is one patch of 48."""

import numpy as np
import pytest

from fewshift import InputError
from fewshift.features.onnx_graph import GraphWriter, make_model
from fewshift.features.onnx_session import open_session
from fewshift.model.symbolic import SymbolicTensor
from fewshift.patches.anomaly import fit_anomaly_detector
from fewshift.patches.detector import pool_evidence
from fewshift.patches.threshold import Calibration, fit_threshold, shift_threshold
from fewshift.patches.training import PatchTraining
from fewshift.patches.whitening import fit_whitening, select_candidates
from fewshift.solvers.problem import Labels

PATCH_COUNT, WIDTH = 48, 32
STAIN_AXIS = 5


def make_frames(labels, seed, domain=1, max_shift=0, stain_rate=0):
    """Return tokens and defect positions. Class `c` > 0 moves one patch along axis `c`."""
    rng, rows = np.random.default_rng(seed), np.arange(len(labels))
    phases = np.random.default_rng(domain).uniform(0, 2 * np.pi, WIDTH)
    positions = np.arange(PATCH_COUNT) + rng.integers(0, max_shift + 1, (len(labels), 1))
    tokens = 3 * np.sin(positions[..., None] / 8 + phases) + 5 * domain
    tokens += rng.standard_normal(tokens.shape)
    defects, stains = rng.integers(PATCH_COUNT, size=(2, len(labels)))
    tokens[rows, defects, labels] += 12 * (labels > 0)
    tokens[rows, stains, STAIN_AXIS] += 14 * (rng.random(len(labels)) < stain_rate)
    return tokens.astype(np.float16), defects


def create_reader(tokens):
    return lambda rows: (tokens[chunk] for chunk in np.array_split(rows, 1 + len(rows) // 16))


def create_training(source_labels, labels, class_count=2, groups=None, **options):
    source, target = (
        select_candidates(create_reader(tokens), len(tokens)) if len(tokens) else None
        for tokens in (make_frames(source_labels, 0, 0)[0], make_frames(labels, 1, **options)[0])
    )
    groups = np.arange(len(labels)) if groups is None else groups
    return PatchTraining(source, source_labels, target, groups, class_count, 0)


def measure_recalls(detector, class_count=2, **options):
    labels = np.arange(300) % class_count
    predictions = detector.compute_logits(make_frames(labels, 2, **options)[0]).argmax(axis=1)
    return np.array([np.mean(predictions[labels == c] == c) for c in range(class_count)])


def label_first_rows(labels, count):
    return Labels(np.arange(count), labels[:count])


@pytest.mark.parametrize("max_shift", [0, 4])
@pytest.mark.parametrize("defect_count", [0, 1, 6, 50])
def test_source_alone_separates_classes_at_any_defect_rate(defect_count, max_shift):
    labels, options = (np.arange(100) < defect_count).astype(int), {"max_shift": max_shift}
    solution = create_training(np.arange(40) % 2, labels, **options).solve(Labels.empty())
    assert measure_recalls(solution.detector, **options).min() > 0.95
    assert np.mean(solution.logits.argmax(axis=1) == labels) > 0.95


def test_rare_defects_unlike_the_source_are_detected_without_labels():
    labels = 2 * (np.arange(100) < 1)
    detector = create_training(np.arange(40) % 2, labels).solve(Labels.empty()).detector
    labels = 2 * (np.arange(300) % 2)
    predictions = detector.compute_logits(make_frames(labels, 2)[0]).argmax(axis=1)
    assert np.mean(2 * predictions == labels) > 0.95


@pytest.mark.parametrize("defect_count", [0, 10, 60, 500])
def test_mixture_estimates_the_defect_count(defect_count):
    labels = np.r_[np.arange(40) % 2 == 1, np.arange(1000) < defect_count]
    scores, is_source = np.random.default_rng(0).normal(5 + 4 * labels), np.arange(1040) < 40
    calibration, probabilities = fit_threshold(scores, is_source, labels & is_source, 40)
    assert probabilities[40:].sum() == pytest.approx(defect_count, rel=0.1, abs=5)
    assert 6.5 < calibration.threshold < 7.7


def test_frequent_defects_do_not_change_the_whitening():
    precisions = []
    for label in (0, 1):
        reader = create_reader(make_frames(np.full(100, label), 1)[0])
        precisions.append(np.square(fit_whitening(reader, np.arange(100)).matrix[1]).sum())
    assert precisions[1] == pytest.approx(precisions[0], rel=0.1)


def test_pooling_does_not_overflow():
    assert pool_evidence(np.float32([[[1e8], [-1]]])).item() == pytest.approx(1e4)


def test_labels_alone_teach_defects_and_not_stains():
    labels = np.arange(100) % 2
    training = create_training(labels[:0], labels, stain_rate=0.3)
    detector = training.solve(label_first_rows(labels, 12)).detector
    assert measure_recalls(detector, stain_rate=0.3).min() > 0.95
    with pytest.raises(InputError, match="needs a labelled defect"):
        training.solve(Labels.empty())


def test_labels_add_a_defect_class_and_maps_peak_at_defects():
    labels = np.arange(90) % 3
    training = create_training(np.arange(40) % 2, labels, class_count=4)
    detector = training.solve(label_first_rows(labels, 9)).detector
    assert measure_recalls(detector, class_count=3).min() > 0.95
    tokens, positions = make_frames(np.array([1, 2]), 3)
    assert (detector.compute_logits(tokens)[:, 3] < -1000).all()
    for frame, label, position in zip(tokens, (1, 2), positions, strict=True):
        own, other, normal = (detector.compute_map(frame, c) for c in (label, 3 - label, 0))
        assert own.argmax() == normal.argmax() == position
        assert own.max() > 2 * other.max()


def test_none_labels_add_no_class_and_do_not_shift_the_threshold(monkeypatch):
    def check_no_labels(calibration, scores, is_defective):
        assert len(scores) == 0
        return calibration

    monkeypatch.setattr("fewshift.patches.training.shift_threshold", check_no_labels)
    labels = (np.arange(60) < 10).astype(int)
    training = create_training(np.arange(40) % 2, labels)
    detector = training.solve(Labels(np.arange(5), np.full(5, 2))).detector
    assert detector.bias.shape == (2,)
    assert measure_recalls(detector).min() > 0.95


def test_wrong_labels_of_one_group_do_not_confirm_each_other():
    labels, groups = np.zeros(60, int), np.arange(60)
    source = select_candidates(create_reader(make_frames(np.arange(8) % 2, 0, 0)[0]), 8)
    tokens = make_frames(labels, 1)[0]
    tokens[:6, 0, STAIN_AXIS] += 14
    target, wrong = select_candidates(create_reader(tokens), 60), Labels(groups[:6], labels[:6] + 1)
    evidence = []
    for each in (groups, groups.clip(min=5)):
        solution = PatchTraining(source, np.arange(8) % 2, target, each, 2, 0).solve(wrong)
        weight, bias = solution.detector.weight[0, 1], solution.detector.bias[1]
        evidence.append(((solution.logits[:6, 1].mean() - bias) / weight) ** 2)
    assert evidence[1] < evidence[0] / 2


def test_misclassified_labels_move_the_threshold_towards_their_scores():
    initial, scores = Calibration(1, 10), np.full(10, 0.9, np.float32)
    assert 0.7 < shift_threshold(initial, scores, scores > 0).threshold < 0.9
    assert 1.1 < shift_threshold(initial, scores + 0.2, scores < 0).threshold < 1.3
    assert shift_threshold(initial, scores[:0], scores[:0] > 0).threshold == pytest.approx(1)


@pytest.mark.parametrize("frame_count", [30, 200])
def test_anomaly_threshold_holds_on_new_normal_frames(frame_count):
    reader = create_reader(make_frames(np.zeros(frame_count, int), 1)[0])
    detector = fit_anomaly_detector(reader, np.arange(frame_count), 2, 0, 1).detector
    specificity, recall = measure_recalls(detector)
    assert specificity > 0.9
    assert recall > 0.98


def test_anomaly_detector_needs_two_groups():
    with pytest.raises(InputError, match="at least 2 groups; got 1"):
        fit_anomaly_detector(create_reader(None), np.zeros(9, int), 2, 0, 1)


def test_symbolic_logits_equal_numpy():
    labels = np.arange(30) % 3
    tokens = make_frames(labels, 1)[0].astype(np.float32)
    for solution in (
        create_training(labels, labels, class_count=3).solve(Labels.empty()),
        fit_anomaly_detector(create_reader(tokens[::3]), np.arange(10), 2, 0, 1),
    ):
        graph = GraphWriter()
        logits = solution.detector.compute_logits(SymbolicTensor(graph, "tokens"))
        shapes = {"tokens": list(tokens.shape)}, {logits.value: [30, None]}
        session = open_session(make_model(graph.build_graph(*shapes)).SerializeToString())
        (actual,) = session.run(None, {"tokens": tokens})
        np.testing.assert_allclose(actual, solution.detector.compute_logits(tokens), atol=1e-3)
