"""The sentences that the terminal, the app and the report share."""

from typing import Any

from fewshift.model.model import Model
from fewshift.model.results import (
    ClassScore,
    Comparison,
    Confusion,
    Evaluation,
    RecallGuarantee,
    RunResults,
    Score,
)
from fewshift.options.fields import to_list
from fewshift.ui.accuracy import AccuracySummary, format_percent
from fewshift.utils.errors import format_count, format_list

CLASSIFIERS = {
    "model": "this model",
    "probe": "a plain classifier on all labels",
    "source_only": "before adapting",
    "commonest_class": "always the commonest class",
}
_VERDICTS = {
    "switch": "Switch to this model: it is more accurate than its parent.",
    "keep": "Keep the parent: this model is less accurate.",
    "undecided": "These labels do not show that either model is more accurate.",
}
_LABEL_FINDINGS = ("unused_labels", "missing_images", "foreign_labels", "foreign_sample")


def format_model_name(model: Model) -> str:
    if model.run_directory:
        return f"the model in {model.run_directory} (id {model.id})"
    return f"the model with id {model.id}"


def describe_training(results: RunResults, settings: dict[str, Any]) -> list[str]:
    counts, classes = results.images, list(results.predicted_counts)
    method = f"{results.method} {'with' if results.sla else 'without'} SLA"
    mode = "and --tune" if settings.get("tune") else f"in {settings['mode']} mode"
    backbones = " and ".join(map(str, to_list(settings["backbone"])))
    return [
        f"Trained {method} {mode}, on {backbones} ({results.device}).",
        f"{format_count(len(classes), 'class', 'classes')}: {format_list(classes, 40)}.",
        f"Images: {counts['source']:,} source, "
        f"{counts['labeled']:,} labelled target and {counts['unlabeled']:,} unlabelled target.",
        _describe_selection(results, settings),
    ]


def _describe_selection(results: RunResults, settings: dict[str, Any]) -> str:
    selection = results.selection
    unit, number = (
        ("round", selection.round or 0) if selection.step is None else ("step", selection.step)
    )
    kept = f"Kept {unit} {number:,}"
    if selection.accuracy is None:
        return f"{kept}, the last, as there is no --validation."
    if results.sla and number <= (settings["warmup"] if unit == "step" else 0):
        kept += ", before SLA began"
    images = format_count(results.images["validation"], "image")
    return (
        f"{kept}: the best on validation, with {selection.accuracy:.1%} of {images}. "
        "As a best, that figure runs high."
    )


def describe_decisions(results: RunResults) -> list[str]:
    """Say which labels the run left out, and what the model rejects or marks for review."""
    lines = [f"{each.message}." for each in results.findings if each.kind in _LABEL_FINDINGS]
    if results.predicted_none:
        images = format_count(results.predicted_none, "unlabelled image")
        lines.append(f"{images} fit no class, and got the label (none).")
        if absent := [name for name, count in results.predicted_counts.items() if not count]:
            lines.append(
                f"No image got the label {format_list(absent, 3)}. If such images are among those "
                "of no class, label one of them."
            )
    if review := results.review:
        target = f"a precision of {100 * review.min_precision:g}%"
        if review.more_labels_needed:
            labels = format_count(review.more_labels_needed, "more label")
            lines.append(
                f"The labels cannot show {target}, so every prediction is marked for review. "
                f"That takes about {labels} in {review.labels_in}, if the model can reach it "
                "at all."
            )
        elif review.answered is not None:
            answered = format_percent(review.answered)
            lines.append(f"For {target}, it answers {answered} of the images without review.")
    return lines


def describe_deployment(model: Model, summary: AccuracySummary) -> list[str]:
    """Say which recall the model guarantees, and whether it is better than its parent."""
    results = model.record and model.record.results
    assert results
    lines = [_format_guarantee(name, guarantee) for name, guarantee in results.recall.items()]
    if results.recall and results.review_proportion is not None:
        proportion = format_percent(results.review_proportion)
        lines.append(f"It marks {proportion} of the unlabelled images for review.")
    if comparison := results.parent_comparison:
        by_parent = comparison.model_copy(update={"file": f"with its parent, {comparison.file}"})
        lines.append(f"{format_comparison(by_parent, summary)} {_VERDICTS[comparison.verdict]}")
    elif model.provenance.parent:
        lines.append("No held-out label can compare it with its parent. Give some as --test.")
    return lines


def _format_guarantee(name: str, guarantee: RecallGuarantee) -> str:
    recall = f"{100 * guarantee.min_recall:g}%"
    if guarantee.more_labels_needed:
        labels = format_count(guarantee.more_labels_needed, "more label")
        return (
            f"A recall of {recall} for {name} needs {labels} of {name} in {guarantee.labels_in}. "
            "Until then, every image that gets another label is marked for review."
        )
    return (
        f"At least {recall} of the images of {name} get that label or are marked for review, "
        f"by {format_count(guarantee.labels, 'held-out label')}."
    )


def describe_unscored(result: Evaluation) -> list[str]:
    reasons = {
        "whose file cannot be read": result.unreadable,
        "with no label": result.without_label - result.untold,  # the summary reports those
    }
    parts = [f"{format_count(count, 'row')} {reason}" for reason, count in reasons.items() if count]
    return [f"Left out of the score: {' and '.join(parts)}."] if parts else []


def format_score(score: Score, summary: AccuracySummary) -> str:
    correct_count = sum(each.correct for each in score.per_class.values())
    return (
        f"It is right on {correct_count:,} of {format_count(score.images, 'image')}: "
        f"{summary.format_percent(score.accuracy)}, or "
        f"{summary.format_percent(score.balanced_accuracy)} with every class weighted equally."
    )


def format_comparison(result: Comparison, summary: AccuracySummary | None = None) -> str:
    """The accuracies have the precision of `summary`, if they are shown beside one."""
    format_accuracy = summary.format_percent if summary else format_percent
    return (
        f"On the {format_count(result.images, 'image')} compared ({result.file}), this model "
        f"scores {format_accuracy(result.accuracy)} and that one "
        f"{format_accuracy(result.other_accuracy)}: "
        f"{100 * result.gain:+.1f} points (90% interval {100 * result.low:+.1f} to "
        f"{100 * result.high:+.1f}). It corrects {format_count(result.fixed, 'mistake')} and "
        f"makes {format_count(result.broken, 'new one')}."
    )


def rank_classes(per_class: dict[str, ClassScore]) -> list[tuple[str, ClassScore]]:
    """Sort by ascending recall, and then by descending image count."""
    return sorted(per_class.items(), key=lambda item: (item[1].recall, -item[1].images))


def rank_mistakes(confusion: Confusion) -> list[tuple[str, str, int]]:
    """Return (true class, predicted class, count), by descending count."""
    cells = [(true, other, n) for true, row in confusion.items() for other, n in row.items()]
    return sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])


def select_matrix_classes(confusion: Confusion, max_count: int) -> list[str]:
    """Return all classes if they fit, and otherwise those of the most frequent mistakes."""
    confused = [name for *pair, _ in rank_mistakes(confusion) for name in map(str, pair)]
    return sorted(list(dict.fromkeys([*confused, *confusion]))[:max_count], key=str.casefold)
