"""The learner interface, shared by `fit`, the estimator and the benchmarks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from fewshift.data.dataset import Dataset
from fewshift.data.findings import Finding
from fewshift.data.names import LabelSpace
from fewshift.evaluation.recall import (
    resolve_recall_classes,
    select_recall_thresholds,
    to_threshold_vector,
)
from fewshift.features.loading import build_encoder, open_encoder
from fewshift.features.store import FeatureSource, FeatureStore, ImageStore
from fewshift.model.decision_rule import DecisionRule
from fewshift.model.head import Head
from fewshift.model.held_out import HeldOutPredictions
from fewshift.model.results import TrainingResults
from fewshift.options.encoder import EncoderOptions
from fewshift.options.learner import LearnerOptions, MethodOptions
from fewshift.options.presets import SOLVER
from fewshift.utils.arrays import Floats, Integers
from fewshift.workflow.encoded_dataset import EncodedDataset

if TYPE_CHECKING:
    from fewshift.patches.scorer import PatchScorer

# Increment when the same images and options train a different model. That invalidates the
# checkpoints and benchmark results of other versions.
TRAINING_VERSION = 4

# Imported lazily, so that the default does not import PyTorch.
_SOLVER = "fewshift.workflow.solver_learner:SolverLearner"
_TUNING = "fewshift.workflow.tuning_learner:TuningLearner"
_PATCHES = "fewshift.workflow.patch_learner:PatchLearner"
_LOOP = "fewshift.workflow.loop_learner:LoopLearner"


class CheckpointFile(NamedTuple):
    path: Path
    identity: dict[str, Any]  # stored in the checkpoint; a run with another identity cannot resume
    resume: bool


class Monitoring(NamedTuple):
    """Metrics that a benchmark computed against the ground truth during training."""

    scores: dict[str, float]
    curve: list[dict[str, float]]
    arrays: dict[str, Any]


@dataclass(frozen=True)
class Fitted:
    head: Head
    rule: DecisionRule
    store: FeatureSource  # of the features that the head takes
    results: TrainingResults
    # Maps frozen features to each baseline's predicted class indices.
    baselines: Callable[[Floats], dict[str, Integers]] = lambda features: {}
    # Returns SLA's class probabilities for the first source images. Lazy: only the report calls it.
    corrections: Callable[[], Floats | None] = lambda: None
    monitoring: Monitoring | None = None
    held_out: HeldOutPredictions | None = None
    logit_scale: float = 1  # that calibration applied to the head
    patches: "PatchScorer | None" = None
    findings: Sequence[Finding] = ()  # about the inputs, which only training could make


class Learner(ABC):
    """The constructor validates `options`, and neither loads nor trains anything."""

    title: str
    method_options: MethodOptions
    uses_unlabeled: bool

    def __init__(self, options: LearnerOptions) -> None:
        self.options = options

    @abstractmethod
    def require_inputs(self, given: Collection[str], no_unlabeled_reason: str) -> None:
        """Raise `InputError` if a required input is not among the non-empty inputs `given`."""

    @abstractmethod
    def fit(
        self,
        data: EncodedDataset,
        checkpoint: CheckpointFile | None = None,
        *,
        assess: bool = True,
        ground_truth: Sequence[int] | None = None,
    ) -> Fitted:
        """Train on `data`. If `assess`, also estimate the accuracy and calibrate the confidence.

        Only a benchmark has the unlabelled images' `ground_truth`. It is used for monitoring,
        and reaches training only through an oracle corrector.
        """

    def add_recall_guarantees(
        self, fitted: Fitted, label_space: LabelSpace, labels_in: str
    ) -> Fitted:
        """Calibrate `--min-recall` on `fitted.held_out`, whose labels are from `labels_in`."""
        recall = select_recall_thresholds(
            fitted.held_out, self.options.min_recall, label_space, labels_in
        )
        thresholds = to_threshold_vector(recall, label_space.classes)
        return replace(
            fitted,
            rule=replace(fitted.rule, recall_thresholds=thresholds),
            results=fitted.results.model_copy(update={"recall": recall}),
        )

    def open_store(self, options: EncoderOptions, with_weights: bool = True) -> ImageStore:
        """Return the image store. Unless `with_weights`, its backbone is random, for timing."""
        return FeatureStore(
            open_encoder(options) if with_weights else build_encoder(options, False)
        )

    def get_source_limit(self, class_count: int, target_count: int) -> int | None:
        """Return the maximum number of source images per class, or None for no limit."""
        return None

    def check_classes(self, label_space: LabelSpace) -> None:
        """Raise `InputError` if an option names a class that `label_space` lacks."""
        resolve_recall_classes(self.options.min_recall, label_space)

    def get_option_warning(self) -> str | None:
        """Return a warning that names the options without effect, if there are any."""
        return None

    def resolve_options(self, data: EncodedDataset | None = None) -> dict[str, Any]:
        """Return the resolved default options. Some depend on `data`."""
        return {"method_options": self.method_options.model_dump(mode="json")}

    def hash_code(self) -> str | None:
        """Return a hash of the training code, or None if its source is unavailable."""
        return str(TRAINING_VERSION)

    def estimate_training_seconds(
        self, dataset: Dataset, store: ImageStore, seconds_per_image: float, monitored: bool = False
    ) -> float:
        """Return the approximate training time, excluding feature extraction."""
        return 0


def create_learner(options: LearnerOptions) -> Learner:
    name = _TUNING if options.tune else _SOLVER if options.method == SOLVER else _LOOP
    learner: Learner = resolve_name(_PATCHES if options.normal_class else name)(options)
    return learner
