"""The default with `--tune`: it solves, tunes the backbone's last blocks, and solves again."""

from collections.abc import Sequence

import numpy as np

from fewshift.data.dataset import Dataset
from fewshift.evaluation.estimate import measure_agreement
from fewshift.evaluation.folds import FOLD_COUNT
from fewshift.features.store import ImageStore, LazyStore
from fewshift.options.encoder import EncoderOptions
from fewshift.options.inputs import ROLES
from fewshift.options.presets import TUNED_BLOCKS
from fewshift.solvers.distillation import distill
from fewshift.solvers.problem import Labels
from fewshift.solvers.self_training import SelfTraining, Solution
from fewshift.training.tuning import BATCH_SIZE, Tuned, Tuner
from fewshift.utils.progress import suppress_progress
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import CheckpointFile, Fitted
from fewshift.workflow.solver_learner import SolverLearner, SolverSetup

# In passes of the whole backbone, per tuned block: a training view, and an inference.
_TRAINING_COST, _INFERENCE_COST = 0.2, 0.12
_LAST_BLOCK_COST = 0.06  # of another's, since only its class token is computed


class TuningLearner(SolverLearner):
    def open_store(self, options: EncoderOptions, with_weights: bool = True) -> ImageStore:
        store = super().open_store(options, with_weights)
        self._create_tuner(
            store
        )  # it refuses a backbone that cannot be tuned, before any slow work
        return store

    def fit(
        self,
        data: EncodedDataset,
        checkpoint: CheckpointFile | None = None,
        *,
        assess: bool = True,
        ground_truth: Sequence[int] | None = None,
    ) -> Fitted:
        """A tuned backbone memorises its labels, so each fold tunes its own."""
        frozen, problem = self._get_solver(data), data.problem
        tuner = self._create_tuner(data.store)  # type: ignore[arg-type]
        images = tuner.add_images(
            [*data.dataset.get_images("source"), *(e.image for e in data.target)]
        )
        features = np.concatenate([problem.source, problem.target])

        def tune(teacher: SelfTraining, labels: Labels) -> tuple[Tuned, SelfTraining, Solution]:
            solution = teacher.solve(labels, self.method_options.rounds)
            tuned = tuner.tune(images, features, distill(teacher, solution, labels))
            source, target = np.split(tuned.features, [len(problem.source)])
            return tuned, teacher.replace_problem(source=source, target=target), solution

        def refit(labels: Labels, round_count: int) -> Solution:
            with suppress_progress():
                solver = tune(self._get_fold_solver(data), labels)[1]
            return solver.solve(labels, round_count)

        tuned, solver, teacher_solution = tune(frozen, data.labels)
        store = LazyStore(tuner.build_encoder(tuned.backbone))
        agreement = measure_agreement(teacher_solution, frozen.graph.neighbours)
        return self._fit_solver(data, SolverSetup(solver, store, refit, agreement), assess)

    def estimate_training_seconds(
        self, dataset: Dataset, store: ImageStore, seconds_per_image: float, monitored: bool = False
    ) -> float:
        images, tuning_count = (
            len(dataset.get_images(*ROLES)),
            1 + min(FOLD_COUNT, len(dataset.sets["labeled"])),
        )
        tuning_cost = _TRAINING_COST * BATCH_SIZE * self.options.steps + _INFERENCE_COST * images
        passes = images + len(dataset.get_images("unlabeled", "validation", "test"))
        blocks = self._block_count - 1 + _LAST_BLOCK_COST
        return seconds_per_image * (passes + tuning_count * tuning_cost * blocks)

    @property
    def _block_count(self) -> int:
        return self.options.last_blocks or TUNED_BLOCKS

    def _create_tuner(self, store: ImageStore) -> Tuner:
        return Tuner(store.encoder, self._block_count, self.options.steps, self.options.seed)
