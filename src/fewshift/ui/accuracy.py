"""The accuracy in words. The terminal, the app and the pages all show an `AccuracySummary`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal

from fewshift.data.answers import BIASED_SAMPLE, is_biased_sample
from fewshift.data.rows import Row
from fewshift.evaluation.scores import ModelEvaluation
from fewshift.model.record import RunRecord
from fewshift.model.results import Interval, MissingLabels, Score, TrainingResults
from fewshift.utils.errors import format_count, format_list

_MAX_WIDTH_FOR_DECIMAL = 0.05  # in a wider interval, a tenth of a point is noise
_BIASED_WARNING = f"This is not a fair sample: {BIASED_SAMPLE}"
_OVERLAP_WARNINGS = {
    "with_labels": "were trained on with their labels, so the score is too high",
    "for_selection": "chose the checkpoint, so the score is a little high",
    "without_labels": "were trained on without their labels; new images may score differently",
}


def format_percent(proportion: float, digits: int = 0) -> str:
    """Round half up, but never to 0% or 100% from a proportion strictly between them."""
    unit, exact = Decimal(1).scaleb(-digits), Decimal(f"{100 * proportion:.6f}")
    rounded = exact.quantize(unit, ROUND_HALF_UP)
    return f"{min(max(rounded, unit), 100 - unit) if 0 < exact < 100 else abs(rounded)}%"


@dataclass(frozen=True)
class AccuracySummary:
    interval: Interval | None
    basis: str  # how `interval` was found, or why it is None; a lower-case phrase
    explanation: str = ""  # what to do if `interval` is None
    warnings: Sequence[str] = ()
    test_count: int = 0
    is_biased: bool = False

    @property
    def is_conclusive(self) -> bool:
        """Whether the point estimate may stand for the accuracy on new images."""
        return bool(self.interval and not self.interval.is_too_wide and not self.is_biased)

    @property
    def needs_random_sample(self) -> bool:
        return not (self.is_conclusive and self.test_count)

    def format_percent(self, proportion: float) -> str:
        """Format any accuracy that is shown beside this one, with the same precision."""
        interval = self.interval
        is_narrow = interval and interval.high - interval.low < _MAX_WIDTH_FOR_DECIMAL
        return format_percent(proportion, 1 if is_narrow else 0)

    def format_range(self, low: float, high: float) -> str:
        return f"{self.format_percent(low)} to {self.format_percent(high)}"

    @property
    def headline(self) -> str:
        if not self.interval:
            return "The model is trained, but not yet measured"
        if self.is_biased:
            return "These images cannot tell how good the model is"
        if self.interval.is_too_wide and self.test_count:
            return "These are too few test images to tell how good the model is"
        if self.interval.is_too_wide:  # at a low accuracy, no number of labels narrows it enough
            return "These labels cannot tell how good the model is"
        return f"Right on about {self.format_percent(self.interval.value)} of your images"

    @property
    def detail(self) -> str:
        """The sentences that follow `headline`."""
        if not self.interval:
            return f"Its accuracy is not known, because {self.basis}. {self.explanation}"
        bounds = self.format_range(self.interval.low, self.interval.high)
        bounds += f" (a 90% interval), {self.basis}"
        if self.is_biased:
            return f"On images picked like these, it is right on {bounds}."
        if self.interval.is_too_wide:
            sample = "A larger random sample" if self.test_count else "A random sample"
            return f"It could be right on anything from {bounds}. {sample} will settle it."
        return f"The true figure is likely to be from {bounds}."


def summarize_run(record: RunRecord) -> AccuracySummary:
    assert record.results
    test_rows = (Row(i.path, picked=i.picked) for i in record.images if i.role == "test")
    skipped_paths = record.list_paths("labeled", status=["skipped"])
    return summarize_results(record.results, record.results.test, test_rows, skipped_paths)


def summarize_results(
    results: TrainingResults,
    test: Score | None,
    test_rows: Iterable[Row],
    skipped_paths: Sequence[str],
) -> AccuracySummary:
    """As in `metrics.json`, the score on any test images replaces the cross-validated estimate."""
    if test:
        return _summarize_score(test, is_biased_sample(test_rows))
    if estimate := results.estimate:
        label_count = sum(score.images for score in estimate.per_class.values())
        return AccuracySummary(estimate, f"estimated from {format_count(label_count, 'label')}")
    if results.labels_lacking:
        return _explain_missing_labels(results.labels_lacking, skipped_paths)
    return AccuracySummary(
        None, "no labels measure it", "Label a random sample of your images, to test it on."
    )


def summarize_evaluation(result: ModelEvaluation) -> AccuracySummary:
    subjects = (("", result.trained_on), ("share a group with images that ", result.shares_group))
    warnings = [
        f"{count:,} of these {result.images:,} images {subject}{_OVERLAP_WARNINGS[use]}."
        for subject, counts in subjects
        for use, count in counts.items()
        if count
    ]
    if names := result.unknown_classes:
        count = sum(result.per_class[name].images for name in names if name in result.per_class)
        warnings.append(
            f"The model has no class {format_list(names)}, so it is wrong on "
            f"{format_count(count, 'image')} labelled so, whatever it answers."
        )
    return _summarize_score(result, result.biased_sample, warnings)


def _summarize_score(
    score: Score, is_biased: bool, other_warnings: Sequence[str] = ()
) -> AccuracySummary:
    warnings = [*[_BIASED_WARNING] * is_biased, *other_warnings]
    if score.untold:
        images = format_count(score.untold, "test image")
        warnings.append(
            f"The figure leaves out {images} that could not be told, and may be too high. "
            "The interval allows for that."
        )
    basis = f"measured on {format_count(score.images, 'test image')}"
    return AccuracySummary(score.to_estimate(), basis, "", warnings, score.images, is_biased)


def _explain_missing_labels(
    missing: MissingLabels, skipped_paths: Sequence[str]
) -> AccuracySummary:
    if missing.skipped:
        basis = f"you skipped {format_count(missing.skipped, 'image')}"
        explanation = (
            f"Label {format_list(skipped_paths, 3)} too, as (none) if no class fits. "
            "The app lists skipped images under Images, and a sheet's page offers its own again."
        )
    elif missing.second_of_classes:
        basis = "it rests on classes that have a single label"
        explanation = f"Label another image of {format_list(missing.second_of_classes)}."
    else:
        basis = "some classes have no label of yours"
        explanation = f"Label some images of {format_list(missing.of_classes)}."
    return AccuracySummary(None, basis, explanation)
