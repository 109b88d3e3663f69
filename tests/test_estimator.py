import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fewshift
from fewshift import FeatureClassifier, InputError

CLASS_NAMES = np.array(["ham", "spam", "junk"])


def make_domain(count, seed, shift=0):
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    centres = 3 * np.eye(12)[:3] + shift * np.eye(12)[0]
    return centres[labels] + rng.normal(0, 0.5, (count, 12)), CLASS_NAMES[labels]


@pytest.mark.parametrize("options", [{}, {"method": "mcl", "steps": 150}], ids=str)
def test_cloned_estimator_beats_source_only_under_shift(options):
    source, (target, ground_truth) = make_domain(150, 0), make_domain(300, 1, shift=4)
    target_data = {
        "X_labeled": target[:3],
        "y_labeled": ground_truth[:3],
        "X_unlabeled": target[3:],
    }
    adapted = clone(FeatureClassifier(**options)).fit(*source, **target_data)
    assert FeatureClassifier(**options).fit(*source).score(target, ground_truth) < 0.7
    assert adapted.score(target, ground_truth) > 0.9
    assert (adapted.estimated_accuracy_ is None) == ("method" in options)
    restored = pickle.loads(pickle.dumps(adapted))
    np.testing.assert_array_equal(restored.predict_proba(target), adapted.predict_proba(target))


def test_scikit_learn_estimator_checks_pass():
    results = check_estimator(FeatureClassifier(method_options={"rounds": 1}), on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_invalid_array_error_names_argument():
    X, y = make_domain(9, 0)
    with pytest.raises(InputError, match="classes that y lacks: 'eggs'"):
        FeatureClassifier().fit(X, y, X_labeled=X[:1], y_labeled=["eggs"])
    with pytest.raises(InputError, match="go together"):
        FeatureClassifier().fit(X, y, X_labeled=X)
    with pytest.raises(ValueError, match="expecting 12 features"):
        FeatureClassifier().fit(X, y, X_unlabeled=X[:, :5])


def test_callback_and_tensorboard_receive_same_progress(loop_task, tmp_path):
    updates = []
    model = fewshift.fit(**loop_task, callback=updates.append, tensorboard=tmp_path / "log")
    assert [{"step": update.step, **update.values} for update in updates] == model.metrics["losses"]
    logged = EventAccumulator(str(tmp_path / "log")).Reload().Scalars("entropy")
    assert [event.value for event in logged] == pytest.approx(
        [r.values["entropy"] for r in updates]
    )
    fewshift.fit(**loop_task | {"method": "spread", "steps": None}, callback=updates.append)
    assert [(update.step, update.steps) for update in updates[60:]] == [(n, 6) for n in range(7)]


def test_import_has_no_output_or_global_side_effects():
    program = """
import logging, os, random, signal, warnings
import matplotlib, numpy, PIL.Image, scipy.stats, sklearn.manifold, sklearn.base, timm, torch

def state():
    return repr([
        os.environ, warnings.filters, logging.root.handlers, logging.root.level, random.getstate(),
        logging.getLogger("fewshift").handlers, signal.getsignal(signal.SIGINT),
        numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark,
        PIL.Image.MAX_IMAGE_PIXELS, dict.copy(matplotlib.rcParams),
    ])

before = state()
from fewshift import *
import fewshift.benchmark
assert state() == before
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_minus_one_marks_unlabeled_rows_unless_binary_class():
    rng, y = np.random.default_rng(0), np.arange(90) % 3
    source, target = 3 * np.eye(8)[y] + rng.normal(size=(2, 90, 8))
    separate = FeatureClassifier().fit(source, y, X_unlabeled=target)
    stacked = FeatureClassifier().fit(np.r_[source, target], np.r_[y, np.full(90, -1)])
    marked = FeatureClassifier().fit(source, y, X_labeled=target, y_labeled=np.full(90, -1))
    for classifier in (stacked, marked):
        np.testing.assert_allclose(classifier.predict_proba(target), separate.predict_proba(target))
    assert list(FeatureClassifier().fit(source, np.where(y, 1, -1)).classes_) == [-1, 1]
