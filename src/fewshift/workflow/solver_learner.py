"""The default as a learner: it builds the model, decision rule and results from a solution."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fewshift.data.rows import SHOWN_WITH_PREDICTION
from fewshift.evaluation.acquisition import Pool
from fewshift.evaluation.assessment import assess_solution
from fewshift.evaluation.estimate import measure_agreement, predict_accuracy
from fewshift.features.store import FeatureSource
from fewshift.model.decision_rule import DecisionRule, Decisions, InlierReferences, remove_rejection
from fewshift.model.drift import DriftReference
from fewshift.model.head import Head
from fewshift.model.held_out import HeldOutPredictions
from fewshift.model.results import (
    Curve,
    Selection,
    TrainingResults,
)
from fewshift.options.fields import format_flag
from fewshift.options.learner import LearnerOptions
from fewshift.options.loading import load_method_options
from fewshift.options.presets import SOLVER, resolve_defaults
from fewshift.sla.equations import FEATURE_LENGTH
from fewshift.solvers.baselines import Baselines
from fewshift.solvers.distillation import distill
from fewshift.solvers.embedding import embed
from fewshift.solvers.problem import Labels
from fewshift.solvers.self_training import SelfTraining, SelfTrainingOptions, SlaOptions, Solution
from fewshift.utils.arrays import Floats, softmax, subsample
from fewshift.utils.errors import InputError
from fewshift.utils.progress import ProgressEvent, notify_callbacks, track_progress
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import CheckpointFile, Fitted, Learner
from fewshift.workflow.solver_results import add_assessment, find_new_class_candidates

_LOOP_OPTIONS = ("steps", "warmup", "interval", "batch_size", "head_rate", "backbone_rate")
# The source is limited to the largest of these counts. A class may have several modes, so a task
# with few classes needs more images of each.
_SOURCE_PER_CLASS, _SOURCE_TOTAL, _SOURCE_PER_TARGET_IMAGE = 20, 600, 2
_SIGN_TEST_Z = 1.96


class SolverSetup(NamedTuple):
    solver: SelfTraining
    store: FeatureSource  # of the solver's features
    refit: Callable[[Labels, int], Solution]  # from a fold's labels and a round count
    # Tuning inflates `measure_agreement`, so it passes the value from before tuning.
    agreement: float | None = None
    refine: Callable[[Solution], Solution] = lambda solution: solution  # the selected round's


class SolverLearner(Learner):
    title = SOLVER
    uses_unlabeled = True
    method_options: SelfTrainingOptions

    def __init__(self, options: LearnerOptions) -> None:
        super().__init__(options)
        self.method_options = load_method_options(options, SelfTrainingOptions)
        if options.mode == "finetune":
            raise InputError(
                f"--method {SOLVER} works in frozen mode. To train the backbone with it, use "
                "--tune; or choose another method and add --warm-start."
            )
        if options.corrector != "ppc" or options.classifier != "linear" or options.alpha_ramp:
            raise InputError(
                f"--corrector, --classifier and --alpha-ramp do not apply to {SOLVER}. "
                "Choose another --method."
            )

    def require_inputs(self, given: Collection[str], no_unlabeled_reason: str) -> None:
        if not {"labeled", "unlabeled", "old_predictions"} & set(given):
            raise InputError(
                f"{SOLVER} needs unlabelled target images, or labelled ones, and "
                f"{no_unlabeled_reason}. To train without any, use --method st --no-sla."
            )

    def get_source_limit(self, class_count: int, target_count: int) -> int:
        total = max(_SOURCE_TOTAL, _SOURCE_PER_TARGET_IMAGE * target_count)
        return max(_SOURCE_PER_CLASS, total // class_count)

    def get_option_warning(self) -> str | None:
        defaults = {k: field.default for k, field in LearnerOptions.model_fields.items()}
        defaults |= resolve_defaults({}) | (
            {"steps": self.options.steps} if self.options.tune else {}
        )
        ignored = [format_flag(k) for k in _LOOP_OPTIONS if getattr(self.options, k) != defaults[k]]
        if not ignored:
            return None
        return f"{SOLVER} does not run the paper's loop, and ignores {', '.join(ignored)}."

    def fit(
        self,
        data: EncodedDataset,
        checkpoint: CheckpointFile | None = None,
        *,
        assess: bool = True,
        ground_truth: Sequence[int] | None = None,
    ) -> Fitted:
        """It needs no checkpoint: features are cached as they are made, and the rest is quick."""
        solver = self._get_solver(data)

        def refit(labels: Labels, round_count: int) -> Solution:
            return self._get_fold_solver(data).solve(labels, round_count)

        return self._fit_solver(data, SolverSetup(solver, data.store, refit), assess)

    def preview(self, data: EncodedDataset) -> tuple[Decisions, Pool]:
        """Return the target's decisions after one round, for selecting images to label."""
        solver, class_count = self._get_solver(data), data.problem.class_count
        solution = self._solve_preview(solver, data)
        rule = DecisionRule(learnt_none=solution.logits.shape[1] > class_count)
        always_answer = self.options.always_answer
        decisions = rule.decide(data.problem.target, solution.logits, class_count, always_answer)
        if not always_answer:
            margin = -1 if decisions.none_margin is None else decisions.none_margin
            margin = np.where(solution.is_outlier, np.float32(1), margin)
            decisions = decisions._replace(none_margin=margin)
        return decisions, Pool(solver.graph)

    def _solve_preview(self, solver: SelfTraining, data: EncodedDataset) -> Solution:
        return solver.solve(data.labels, min(1, self.method_options.rounds))

    def _predict_accuracy(self, setup: SolverSetup, solution: Solution) -> float:
        """Return the accuracy that is expected before any label is scored."""
        solver = setup.solver
        agreement = setup.agreement or measure_agreement(solution, solver.graph.neighbours)
        return float(predict_accuracy(agreement, solver.problem.class_count))

    def _fit_solver(self, data: EncodedDataset, setup: SolverSetup, assess: bool) -> Fitted:
        options, labels, solver = self.options, data.labels, setup.solver
        solution, selection, curve = _run_rounds(solver, data, setup.store)
        solution = setup.refine(solution)
        backbone_count = 1 + len(solver.problem.extra_widths)
        has_patch_statistics = len(solver.blocks) > backbone_count
        patch_share = solver.constants.patch_share / backbone_count
        results = TrainingResults(
            selection=selection,
            doubtful_labels=[],
            rounds=curve,
            patch_statistics_share=has_patch_statistics * patch_share,
        )

        def get_baselines() -> Baselines:
            return data.memoize("baselines", lambda: Baselines(data.problem))

        linear, rule = solution.head, _build_rule(solver, solution, labels)
        held_out, logit_scale = None, 1.0
        if assess:
            is_independent = [
                data.target[r].picked not in SHOWN_WITH_PREDICTION for r in labels.rows
            ]
            assessment = assess_solution(
                solver,
                solution,
                labels,
                np.array(is_independent, bool),
                self._predict_accuracy(setup, solution),
                lambda training: setup.refit(training, selection.round or 0),
                get_baselines,
                data.dataset.label_space.labels,
            )
            linear = linear.scale(logit_scale := assessment.logit_scale)
            if scores := assessment.scores:
                held_out = HeldOutPredictions(
                    [data.target[row] for row in labels.rows],
                    softmax(logit_scale * scores.logits),
                    scores.predictions["model"],
                    solver.graph.groups[labels.rows],
                )
            results = add_assessment(results, assessment, data, options.min_precision)
            candidates = find_new_class_candidates(solver, solution, data)
            results = results.model_copy(update={"new_class_candidates": candidates})
            rule = replace(rule, review_below=results.review.threshold if results.review else None)
        head = Head.from_blocks(solver.blocks, linear)
        if options.always_answer:
            head, rule = remove_rejection(head, rule)
        source_count = len(data.problem.source)
        corrections = solution.corrections if options.alpha and source_count else None
        fitted = Fitted(
            head,
            rule,
            setup.store,
            results,
            lambda features: get_baselines().predict_all(labels, features),
            lambda: None if corrections is None else corrections[:source_count],
            held_out=held_out,
            logit_scale=logit_scale,
        )
        return self.add_recall_guarantees(fitted, data.dataset.label_space, "--labeled")

    def _get_solver(self, data: EncodedDataset) -> SelfTraining:
        key = self.method_options, _get_sla_options(self.options)
        return data.memoize(key, lambda: SelfTraining(data.problem, *key))

    def _get_fold_solver(self, data: EncodedDataset) -> SelfTraining:
        """An earlier model may have trained on the held-out labels, so folds omit its answers."""
        solver = self._get_solver(data)
        if not len(data.problem.old_labels.rows):
            return solver
        return data.memoize(solver, lambda: solver.replace_problem(old_labels=Labels.empty()))


def fit_initial_classifier(data: EncodedDataset, options: LearnerOptions) -> dict[str, Floats]:
    """For `--warm-start`: distill the default's solution into the loop's classifier."""
    solver = SelfTraining(data.problem, SelfTrainingOptions(), _get_sla_options(options))
    solution = _run_rounds(solver, data, data.store, notify=False)[0]
    solution = solution._replace(is_outlier=np.zeros_like(solution.is_outlier))
    head = distill(solver, solution, data.labels).head
    return {"weight": head.weight.T / np.float32(FEATURE_LENGTH), "bias": head.bias}


def _get_sla_options(options: LearnerOptions) -> SlaOptions | None:
    return SlaOptions(options.alpha, options.temperature) if options.sla else None


def _run_rounds(
    solver: SelfTraining, data: EncodedDataset, store: FeatureSource, notify: bool = True
) -> tuple[Solution, Selection, Curve]:
    """Return the selected round's solution, how it was selected, and each round's metrics."""
    solutions: list[Solution] = []
    curve: Curve = []
    round_count = solver.options.rounds
    with track_progress("Adapting", round_count + 1) as advance:
        for index, solution in enumerate(solver.iterate_rounds(data.labels, round_count)):
            solutions.append(solution)
            probabilities = softmax(subsample(solution.logits))
            is_changed = probabilities.argmax(axis=1) != subsample(solution.supervised_predictions)
            metrics = {
                "confidence": float(probabilities.max(axis=1).mean()),
                "changed": float(is_changed.mean()),
            }
            curve.append({"round": index, **metrics})
            if notify:
                notify_callbacks(ProgressEvent(index, round_count, metrics))
            advance(1)
    if not (labels := data.dataset.get_labels("validation")):
        return solutions[-1], Selection(rule="last round", round=round_count), curve

    points = embed(solver.blocks, store.get_features(data.dataset.get_images("validation")))
    is_correct = np.array([s.head.compute_logits(points).argmax(1) == labels for s in solutions])
    accuracies = is_correct.mean(axis=1).tolist()
    index = int(np.argmax(accuracies))
    # The best of several rounds on a small set is mostly noise, so it must pass a sign test.
    gains = is_correct[index].astype(int) - is_correct[-1]
    if gains.sum() <= _SIGN_TEST_Z * np.count_nonzero(gains) ** 0.5:
        index = round_count
    scores = list(enumerate(accuracies))
    selection = Selection(
        rule="best on validation", round=index, accuracy=accuracies[index], scores=scores
    )
    return solutions[index], selection, curve


def _build_rule(solver: SelfTraining, solution: Solution, labels: Labels) -> DecisionRule:
    problem, known = solver.problem, None
    predictions = solution.predict(problem.class_count)
    predictions[labels.rows] = labels.values
    if selected := solver.detector.select_references(predictions, labels, solver.graph.groups):
        references, threshold = selected
        known = InlierReferences(references, references[:0], np.array(threshold, np.float32))
    sample = subsample(np.flatnonzero(predictions < problem.class_count), 20_000)
    drift = DriftReference.from_features(
        problem.target[sample, : problem.target.shape[1] - sum(problem.extra_widths)],
        predictions[sample],
        problem.width,
        problem.class_count,
    )
    return DecisionRule(known, len(solution.head.bias) > problem.class_count, None, drift)
