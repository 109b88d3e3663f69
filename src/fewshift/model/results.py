"""The typed results of a run. Their field names are the documented keys of `metrics.json`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from fewshift.data.findings import Finding
from fewshift.options.inputs import Role

# A wider interval cannot distinguish a usable model from a poor one.
_MAX_USEFUL_WIDTH = 0.3


class Result(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        """Omit each optional field that has its default value."""
        return self.model_dump(exclude_defaults=True)


class Interval(Result):
    """An accuracy with its 90% interval."""

    value: float
    low: float
    high: float

    @property
    def is_too_wide(self) -> bool:
        return self.high - self.low > _MAX_USEFUL_WIDTH


class ClassScore(Result):
    images: int
    correct: int
    low: float
    high: float
    recall: float
    precision: float | None


Confusion = dict[str, dict[str, int]]  # by true class, then by predicted class; without zeros


class Estimate(Interval):
    balanced_accuracy: float
    per_class: dict[str, ClassScore]
    confusion: Confusion


class Mistake(Result):
    path: str
    label: str
    predicted: str


class Comparison(Result):
    """A paired comparison with another model's predictions."""

    file: str
    images: int
    accuracy: float
    other_accuracy: float
    fixed: int
    broken: int
    gain: float
    low: float
    high: float


class ParentComparison(Comparison):
    """An updated model against its parent, whose id is `file`."""

    estimated_by: Literal["test", "cross-validation"]
    verdict: Literal["switch", "keep", "undecided"]  # by whether the interval excludes 0


class Score(Result):
    """The accuracy on a labelled set."""

    accuracy: float
    low: float
    high: float
    images: int
    balanced_accuracy: float
    per_class: dict[str, ClassScore]
    confusion: Confusion
    mistakes: list[Mistake]
    comparison: Comparison | None = None
    untold: int = 0  # skipped images, for which the interval was widened

    def to_estimate(self) -> Estimate:
        return Estimate(value=self.accuracy, **dict(self))


class Evaluation(Score):
    unreadable: int
    without_label: int
    trained_on: dict[str, int]  # by `Use`
    shares_group: dict[str, int]
    biased_sample: bool = False


class LabelError(Result):
    """A suspected label error."""

    path: str
    label: str
    looks_like: str
    probability: float


class MissingLabels(Result):
    """Why the labels give no estimate. Exactly one field is set."""

    of_classes: list[str] = []
    second_of_classes: list[str] = []
    skipped: int = 0


class Review(Result):
    min_precision: float
    threshold: float
    more_labels_needed: int
    labels_in: str
    answered: float | None  # the proportion of the unlabelled images that needs no review


class RecallGuarantee(Result):
    """With too few labels, every image that is predicted as another class is reviewed."""

    min_recall: float
    threshold: float  # see `DecisionRule.recall_thresholds`
    labels: int  # independent held-out labels of the class
    more_labels_needed: int
    labels_in: str


class NewClassCandidate(Result):
    """A cluster of unlabelled images that no class explains well."""

    paths: list[str]  # the most central first
    predicted: str  # the model's most frequent answer for them
    score: float  # at most 1
    likely: bool


class Selection(Result):
    """The step or round whose weights were kept."""

    rule: str
    step: int | None = None
    round: int | None = None
    accuracy: float | None = None  # on the validation set
    scores: list[tuple[int, float]] = []


Curve = list[dict[str, int | float]]  # named values for each step or round


class TrainingResults(Result):
    """What a learner reports."""

    selection: Selection
    doubtful_labels: list[LabelError]
    rounds: Curve = []
    losses: Curve = []
    pretraining_steps: int = 0
    patch_statistics_share: float | None = None
    estimates: dict[str, Estimate] = {}  # of the `model` and its baselines
    labels_lacking: MissingLabels | None = None
    review: Review | None = None
    recall: dict[str, RecallGuarantee] = {}  # by class
    new_class_candidates: list[NewClassCandidate] = []

    @property
    def estimate(self) -> Estimate | None:
        return self.estimates.get("model")


class RunResults(TrainingResults):
    """With a test set, `estimates` are its scores."""

    model_id: str | None = None
    method: str
    sla: bool
    device: str
    precision: str
    test: Score | None
    images: dict[Role, int]
    predicted_counts: dict[str, int]
    predicted_none: int
    review_proportion: float | None = None  # of the unlabelled images
    findings: list[Finding]
    parent_comparison: ParentComparison | None = None

    @property
    def estimated_by(self) -> Literal["test", "cross-validation"]:
        return "test" if self.test else "cross-validation"

    def to_dict(self) -> dict[str, Any]:
        estimate = self.estimate
        derived: dict[str, Any] = {
            "estimated_accuracy": estimate and Interval(**dict(estimate)).to_dict(),
            "too_few_labels": estimate and estimate.is_too_wide,
            "findings": [vars(finding) for finding in self.findings],
        }
        derived |= {"estimated_by": self.estimated_by} if estimate else {}
        return super().to_dict() | derived
