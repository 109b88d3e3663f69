"""fewshift's methods as a scikit-learn classifier for precomputed embeddings."""

import re
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fewshift.data.names import is_unlabeled_mark, make_key
from fewshift.model.results import Interval
from fewshift.options.inputs import Role
from fewshift.options.loading import load_settings
from fewshift.options.presets import SOLVER
from fewshift.utils.arrays import Floats, Integers, Mask, normalize_rows
from fewshift.utils.errors import InputError, format_list
from fewshift.utils.progress import Callback, register_callbacks, suppress_progress
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import create_learner

_FEATURE_NORM = 40  # typical of a backbone's features, for which the methods' defaults are set


class FeatureClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Frozen mode for rows of features. Only the direction of a row matters.

    Parameters
    ----------
    method
        The name of a method, or a subclass of `fewshift.methods.Method`.
    method_options, sla, alpha, temperature, steps, warmup, head_rate
        As for `fewshift.fit`. None selects the default.
    random_state
        The `seed` of `fewshift.fit`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    estimated_accuracy_ : dict or None
        `value`, `low` and `high`, if the default method had enough labelled target rows.
    """

    def __init__(
        self,
        method: Any = SOLVER,
        *,
        method_options: dict[str, Any] | None = None,
        sla: bool = True,
        alpha: float | None = None,
        temperature: float | None = None,
        steps: int | None = None,
        warmup: int | None = None,
        head_rate: float | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.method = method
        self.method_options = method_options
        self.sla = sla
        self.alpha = alpha
        self.temperature = temperature
        self.steps = steps
        self.warmup = warmup
        self.head_rate = head_rate
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        X_labeled: ArrayLike | None = None,
        y_labeled: ArrayLike | None = None,
        X_unlabeled: ArrayLike | None = None,
        callback: Callback | None = None,
    ) -> Self:
        """Adapt from the source rows to the target rows.

        A label of -1 marks a row as unlabelled target, as in `sklearn.semi_supervised`. It is a
        class only if `y` has another negative label, or no other label than 1. The strings
        "-1", "no_label" and "_unlabeled" mark such rows too.

        Parameters
        ----------
        X : array-like of shape (n_source, n_features)
        y : array-like of shape (n_source,)
        X_labeled : array-like of shape (n_labeled, n_features)
        y_labeled : array-like of shape (n_labeled,)
        X_unlabeled : array-like of shape (n_unlabeled, n_features)
            If there is no unlabelled row, the source is used as the unlabelled set.
        callback
            As for `fewshift.fit`.

        Returns
        -------
        self

        Raises
        ------
        InputError
            If `y` has one class, or `y_labeled` has a class that `y` lacks.
        """
        options = self.get_params(deep=False)
        options |= {"source": ".", "seed": options.pop("random_state"), "always_answer": True}
        learner = create_learner(load_settings(options).learner)
        source, targets = validate_data(self, X, y, dtype=np.float32)
        is_labeled = _find_labeled_rows(targets)
        check_classification_targets(targets[is_labeled])
        classes, source_labels = np.unique(targets[is_labeled], return_inverse=True)
        if len(classes) < 2:
            raise InputError("y has only one class, and a classifier needs two.")
        sets: dict[Role, tuple[Floats, Integers | None]] = {
            "source": (source[is_labeled], source_labels)
        }
        unlabeled = [source[~is_labeled]]
        if X_unlabeled is not None:
            unlabeled.append(validate_data(self, X_unlabeled, dtype=np.float32, reset=False))
        if (X_labeled is None) != (y_labeled is None):
            raise InputError("X_labeled and y_labeled go together.")
        if X_labeled is not None:
            rows, labels = validate_data(self, X_labeled, y_labeled, dtype=np.float32, reset=False)
            indices = _encode_labels(labels, classes)
            unlabeled.append(rows[indices < 0])
            if (indices >= 0).any():
                sets["labeled"] = rows[indices >= 0], indices[indices >= 0]
        sets["unlabeled"] = np.concatenate(unlabeled) if sum(map(len, unlabeled)) else source, None
        learner.require_inputs(sets, "there are none")
        sets = {role: (_rescale_rows(rows), labels) for role, (rows, labels) in sets.items()}
        with suppress_progress(), register_callbacks(callback):
            fitted = learner.fit(
                EncodedDataset.from_arrays(list(map(str, range(len(classes)))), sets)
            )
        estimate = fitted.results.estimate
        self.estimated_accuracy_ = estimate and Interval(**dict(estimate)).to_dict()
        self.head_, self.classes_ = fitted.head, classes
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the most probable class of each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        indices = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[indices])

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Predict the class probabilities of each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        check_is_fitted(self, "classes_")
        # In float64, a row's result does not depend on the other rows of its batch.
        rows = _rescale_rows(validate_data(self, X, dtype=np.float64, reset=False))
        return np.asarray(softmax(self.head_.compute_logits(rows), axis=1), np.float64)


def _find_labeled_rows(y: NDArray[Any]) -> Mask:
    """NumPy turns -1 into a string if the other labels are strings."""
    keys = {label: make_key(str(label)) for label in set(y.tolist())}
    others = {key for key in keys.values() if not is_unlabeled_mark(key)}
    if others == {"1"} or any(re.fullmatch(r"-[\d.]+", key) for key in others):
        others.add("-1")
    return np.array([keys[label] in others for label in y.tolist()], bool)


def _encode_labels(labels: NDArray[Any], classes: NDArray[Any]) -> Integers:
    """Return each label's index in `classes`, or -1 for an unlabelled row."""
    indices = {label: -1 for label in set(labels.tolist()) if is_unlabeled_mark(str(label))}
    indices |= {name: index for index, name in enumerate(classes.tolist())}
    if unknown := sorted(map(repr, set(labels.tolist()) - set(indices))):
        raise InputError(f"y_labeled has classes that y lacks: {format_list(unknown)}.")
    return np.array([indices[label] for label in labels.tolist()])


def _rescale_rows(rows: Any) -> Floats:
    return _FEATURE_NORM * normalize_rows(rows)
