import numpy as np
import pytest

from fewshift import FeatureClassifier


@pytest.mark.parametrize("mark", [-1, "no_label", "_unlabeled"])
def test_mark_beside_string_labels_is_not_a_class(mark):
    rows, y = np.random.default_rng(0).normal(size=(30, 4)), np.array(["a", "b", mark] * 10)
    assert list(FeatureClassifier().fit(rows, y, X_labeled=rows, y_labeled=y).classes_) == [
        "a",
        "b",
    ]
