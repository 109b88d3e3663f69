"""Evaluate a benchmark run during training against the ground truth of the unlabelled images.

The ground truth affects training only through `build_oracle_corrector`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewshift.data.dataset import Dataset, Example, Sets
from fewshift.methods.st import SourcePlusTarget
from fewshift.options.learner import ORACLES
from fewshift.training.assembly import build_trainer
from fewshift.training.centres import compute_class_centres
from fewshift.training.correctors import Corrector, IdealCentres, IdealModel
from fewshift.training.inference import InferenceOutputs, Snapshot
from fewshift.training.loop import Trainer
from fewshift.training.modes import Mode
from fewshift.training.plan import TrainingPlan

# For the t-SNE figure: the number of images per domain, and of principal components to store.
_PROJECTION_IMAGE_COUNT = 1500
_PCA_COMPONENT_COUNT = 32


class GroundTruthMonitor:
    def __init__(
        self, trainer: Trainer, plan: TrainingPlan, task: Dataset, ground_truth: Sequence[int]
    ) -> None:
        self._trainer, self._plan, self._ground_truth = trainer, plan, torch.tensor(ground_truth)
        validation = set(task.get_images("validation"))
        self._non_validation_mask = torch.tensor(
            [image not in validation for image in task.get_images("unlabeled")]
        )
        snapshot = trainer.snapshot
        sets = snapshot.data.source.images, snapshot.data.unlabeled
        self._initial_projection = _project_features(
            *(snapshot.run_inference(images, _PROJECTION_IMAGE_COUNT) for images in sets)
        )
        trainer.monitor = self._compute_accuracies

    def _compute_accuracies(self, snapshot: Snapshot) -> dict[str, float]:
        model_predictions = snapshot.unlabeled.predicted
        ppc_predictions = snapshot.predict_ppc(snapshot.unlabeled)
        predictions = ppc_predictions if self._plan.classifier == "ppc" else model_predictions
        correct = predictions == self._ground_truth
        correct_masks = {
            "test": correct,
            "without-validation": correct[self._non_validation_mask],
            "ppc": ppc_predictions == self._ground_truth,
        }
        return {
            name: float(mask.float().mean()) for name, mask in correct_masks.items() if len(mask)
        }

    def finish(self, record: dict[str, Any]) -> tuple[dict[str, float], dict[str, Tensor]]:
        """Return the benchmark protocol's scores, and the arrays for the paper's analyses."""
        trainer, ground_truth, snapshot = self._trainer, self._ground_truth, self._trainer.snapshot
        selection = record["selection"]
        curve = record["curve"]
        class_count = snapshot.data.class_count
        selected_row = next(row for row in curve if row["step"] == selection["step"])
        scores = {name: value for name, value in selected_row.items() if name != "step"}
        scores |= {"last": curve[-1]["test"], **_compute_centre_distances(snapshot, ground_truth)}
        if "accuracy" in selection:
            scores["validation"] = selection["accuracy"]

        source_labels, corrections = snapshot.data.source.labels.cpu(), None
        if trainer.sla and self._plan.alpha:
            source, corrections = snapshot.predict_corrections(trainer.sla.corrector)
        else:
            source = snapshot.run_inference(snapshot.data.source.images, _PROJECTION_IMAGE_COUNT)
        one_hot_predictions = F.one_hot(snapshot.unlabeled.predicted, class_count)
        arrays = {
            "map_before": self._initial_projection,
            "map_after": _project_features(source, snapshot.unlabeled),
            "map_source_labels": source_labels[:_PROJECTION_IMAGE_COUNT],
            "map_target_labels": ground_truth[:_PROJECTION_IMAGE_COUNT],
            "confusion": one_hot_predictions.new_zeros(class_count, class_count).index_add(
                0, ground_truth, one_hot_predictions
            ),
        }
        if corrections is not None:
            arrays["corrections"] = compute_class_centres(
                corrections, source_labels, class_count
            ).points
        return scores, arrays


def build_oracle_corrector(
    plan: TrainingPlan, task: Dataset, mode: Mode, ground_truth: Sequence[int]
) -> Corrector | None:
    if not (plan.sla and plan.corrector in ORACLES):
        return None
    if plan.corrector == "ideal-centres":
        return IdealCentres(plan.temperature, torch.tensor(ground_truth))
    sets: Sets = {role: [] for role in task.sets}
    sets["source"] = [
        *task.sets["labeled"],
        *map(Example, task.get_images("unlabeled"), ground_truth),
    ]
    supervised_plan = replace(
        plan, method=SourcePlusTarget, method_options=SourcePlusTarget.Options(), sla=False
    )
    trainer = build_trainer(supervised_plan, replace(task, sets=sets), mode)
    trainer.run()
    return IdealModel(trainer.method.network)


def _compute_centre_distances(snapshot: Snapshot, ground_truth: Tensor) -> dict[str, float]:
    """Return the mean distance of labelled and pseudo centres from ideal centres (Table 3)."""
    ideal, distances = snapshot.unlabeled_centres(ground_truth), {}
    centres_by_name = {
        "labeled-centres": snapshot.labeled_centres,
        "pseudo-centres": snapshot.pseudo_centres,
    }
    for name, centres in centres_by_name.items():
        class_distances = (centres.points - ideal.points).norm(dim=1)
        distances[name] = float(class_distances[centres.present & ideal.present].mean())
    return distances


def _project_features(source: InferenceOutputs, target: InferenceOutputs) -> Tensor:
    """Return a PCA projection of the source features followed by the target features.

    Sets are sorted by digest, so the first `_PROJECTION_IMAGE_COUNT` rows are an unbiased sample.
    """
    z = torch.cat([source.z[:_PROJECTION_IMAGE_COUNT], target.z[:_PROJECTION_IMAGE_COUNT]])
    z -= z.mean(dim=0)
    components = torch.pca_lowrank(z, min(_PCA_COMPONENT_COUNT, *z.shape), center=False)[2]
    return (z @ components).half()
