"""The default with `--normal-class`: a patch detector decides between the classes.

The whole-frame model still finds outliers, near-duplicates and drift.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from fewshift.data.dataset import Dataset
from fewshift.data.names import LabelSpace
from fewshift.features.description import require_dinov2
from fewshift.features.store import ImageStore
from fewshift.model.decision_rule import DecisionRule
from fewshift.model.head import combine_logits
from fewshift.options.encoder import EncoderOptions
from fewshift.options.inputs import ROLES
from fewshift.patches.scorer import PatchScorer, PatchStore
from fewshift.solvers.problem import Labels
from fewshift.solvers.self_training import SelfTraining, Solution
from fewshift.utils.arrays import Floats, softmax
from fewshift.utils.errors import InputError, format_list
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import CheckpointFile, Fitted
from fewshift.workflow.patch_problem import PatchProblem, PatchResult, create_patch_encoder
from fewshift.workflow.solver_learner import SolverLearner, SolverSetup

_HALF_WEIGHT_LABEL_COUNT = 20  # at which the whole-frame model's logits have the weight 0.5
_ERROR_RATIO = 2  # of the measured error rate to the one that the detector's confidence implies
_REVIEW_PROBABILITY = 0.1  # of a defect, above which an unverified detector asks for review
_TILE_COST = 0.75  # in passes of the whole backbone


class PatchLearner(SolverLearner):
    def require_inputs(self, given: Collection[str], no_unlabeled_reason: str) -> None:
        if not {"labeled", "unlabeled", "old_predictions"} & set(given):
            raise InputError(
                f"--normal-class needs target images, and {no_unlabeled_reason}. If the images "
                "of --source are from the target's camera, give them as --labeled."
            )

    def check_classes(self, label_space: LabelSpace) -> None:
        super().check_classes(label_space)
        self._get_normal_index(label_space)

    def open_store(self, options: EncoderOptions, with_weights: bool = True) -> ImageStore:
        store = super().open_store(options, with_weights)
        require_dinov2(store.encoder.description, "--normal-class")
        return store

    def get_source_limit(self, class_count: int, target_count: int) -> int:
        """The detector limits the source's weight, so a large target needs no larger source."""
        return super().get_source_limit(class_count, 0)

    def estimate_training_seconds(
        self, dataset: Dataset, store: ImageStore, seconds_per_image: float, monitored: bool = False
    ) -> float:
        tiling = create_patch_encoder(dataset, store.encoder).tiling
        tile_count = tiling.rows * tiling.columns * len(dataset.get_images(*ROLES))
        return seconds_per_image * _TILE_COST * tile_count

    def fit(
        self,
        data: EncodedDataset,
        checkpoint: CheckpointFile | None = None,
        *,
        assess: bool = True,
        ground_truth: Sequence[int] | None = None,
    ) -> Fitted:
        solver, patches = self._get_solver(data), self._get_patch_problem(data)
        labels, class_count = data.labels, data.problem.class_count
        is_supervised = patches.has_defect(labels)
        frame_weight = _get_frame_weight(patches, labels)
        result: PatchResult  # `refine` runs once, before any `refit`

        def refine(solution: Solution) -> Solution:
            nonlocal result
            result = patches.solve(labels, solution.is_outlier)
            return _add_logits(solution, result.logits, frame_weight)

        def refit(training: Labels, round_count: int) -> Solution:
            solution = self._get_fold_solver(data).solve(training, round_count)
            if not is_supervised:  # an anomaly detector's logits are held out already
                return _add_logits(solution, result.logits, frame_weight)
            if not patches.has_defect(training):  # the fold holds the only labelled defect
                return solution
            return self._add_detector(solution, data, training)

        fitted = self._fit_solver(
            data, SolverSetup(solver, data.store, refit, None, refine), assess
        )
        scorer = PatchScorer(patches.encoder, result.detector)
        rule = fitted.rule
        if is_supervised and not patches.is_verified(labels):
            rule = _add_review(rule, class_count, self._get_normal_index(data.dataset.label_space))
        scale = np.full(class_count, fitted.logit_scale, np.float32)
        return replace(
            fitted,
            head=fitted.head.add_patch_logits(data.problem.target.shape[1], scale, frame_weight),
            rule=rule,
            store=PatchStore(data.store, scorer),
            corrections=lambda: None,  # whole frames cannot show that a source label is wrong
            patches=scorer,
            findings=result.findings,
        )

    def _solve_preview(self, solver: SelfTraining, data: EncodedDataset) -> Solution:
        return self._add_detector(super()._solve_preview(solver, data), data, data.labels)

    def _predict_accuracy(self, setup: SolverSetup, solution: Solution) -> float:
        """Neighbouring frames need not share a small defect, so their agreement shows nothing."""
        logits = solution.logits[:, : setup.solver.problem.class_count]
        error_rate = 1 - float(softmax(logits).max(axis=1).mean())
        return 1 - min(_ERROR_RATIO * error_rate, (error_rate + 1 - 1 / logits.shape[1]) / 2)

    def _add_detector(self, solution: Solution, data: EncodedDataset, labels: Labels) -> Solution:
        patches = self._get_patch_problem(data)
        logits = patches.solve(labels, solution.is_outlier).logits
        return _add_logits(solution, logits, _get_frame_weight(patches, labels))

    def _get_patch_problem(self, data: EncodedDataset) -> PatchProblem:
        normal_index = self._get_normal_index(data.dataset.label_space)
        groups = self._get_solver(data).graph.groups
        key = PatchProblem, normal_index, self.method_options
        return data.memoize(key, lambda: PatchProblem(data, groups, normal_index))

    def _get_normal_index(self, label_space: LabelSpace) -> int:
        name = str(self.options.normal_class)
        if (index := label_space.find_index(name)) is None or index == label_space.none_index:
            classes = format_list(label_space.classes, 8)
            raise InputError(f"--normal-class should be one of {classes}; got {name!r}.")
        return index


def _get_frame_weight(patches: PatchProblem, labels: Labels) -> float:
    """Without labels, the whole-frame model is far less accurate than the detector."""
    count = len(labels.rows) if patches.has_defect(labels) else 0
    return count / (count + _HALF_WEIGHT_LABEL_COUNT)


def _add_review(rule: DecisionRule, class_count: int, normal_index: int) -> DecisionRule:
    """Mark every predicted defect: without labels, a rare defect and a rare stain score alike."""
    thresholds = np.full(class_count, _REVIEW_PROBABILITY, np.float32)
    thresholds[normal_index] = -1  # every probability exceeds it
    if rule.recall_thresholds is not None:
        thresholds = np.minimum(thresholds, rule.recall_thresholds)
    return replace(rule, recall_thresholds=thresholds)


def _add_logits(solution: Solution, patch_logits: Floats, frame_weight: float) -> Solution:
    counts = patch_logits.shape[1], solution.logits.shape[1]
    logits = combine_logits(solution.logits, patch_logits, np.float32(frame_weight), *counts)
    return solution._replace(logits=logits)
