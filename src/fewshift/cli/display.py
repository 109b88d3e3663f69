"""Formatting results for the terminal."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewshift.utils.errors import format_count, format_list
from fewshift.utils.progress import escape_control_characters

if TYPE_CHECKING:
    from fewshift import Model
    from fewshift.evaluation.scores import ModelEvaluation
    from fewshift.model.results import Confusion, RunResults
    from fewshift.ui.accuracy import AccuracySummary

_MAX_DETAILS = 10
_MAX_MATRIX_SIZE = 12


def print_text(text: str, end: str = "\n") -> None:
    print(escape_control_characters(text), end=end, flush=True)


class WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up on each call, because a live progress bar replaces it.
        print(f"Warning: {record.getMessage()}", file=sys.stderr)


def format_fit_summary(model: "Model", out: Path) -> str:
    from fewshift.ui import accuracy, commands, messages

    assert model.record
    results, summary = model.record.results, accuracy.summarize_run(model.record)
    assert results
    lines = [*messages.describe_training(results, model.settings), ""]
    lines += [f"{summary.headline}.", summary.detail, *summary.warnings]
    lines += _format_estimates(results, summary)
    if results.test and results.test.comparison:
        lines.append(messages.format_comparison(results.test.comparison, summary))
    lines += messages.describe_decisions(results)
    if paths := format_list([error.path for error in results.doubtful_labels], 3):
        lines.append(f"Labels of yours that look wrong, the likeliest first: {paths}.")
    lines += [
        f"{format_count(len(each.paths), 'image')} that the model mostly calls {each.predicted} "
        f"may be of a new class: {format_list(each.paths, 3)}. If so, label a few, and give "
        "--new-class."
        for each in results.new_class_candidates
        if each.likely
    ]
    lines += [*messages.describe_deployment(model, summary), f"The model's id is {model.id}."]
    lines += ["", f"Saved in {out}. Open {out / 'report.html'} to see what happened."]
    for advice, command in commands.list_next_steps(model, results, out):
        lines += [f"{advice}:", f"  {command}"]
    return "\n".join(lines)


def _format_estimates(results: "RunResults", summary: "AccuracySummary") -> list[str]:
    from fewshift.ui import messages

    if not ((estimate := results.estimate) and (results.test or summary.is_conclusive)):
        return []
    rows = [
        [
            f"  {messages.CLASSIFIERS[name]}",
            summary.format_percent(each.value),
            summary.format_range(each.low, each.high),
            summary.format_percent(each.balanced_accuracy),
            f"{sum(score.correct for score in each.per_class.values()):,}",
        ]
        for name, each in results.estimates.items()
    ]
    lines = [format_table(["", "accuracy", "90% interval", "balanced", "right"], rows)]
    if results.test:
        lines.insert(0, f"Accuracy on {format_count(results.test.images, 'test image')}:")
    by_recall = messages.rank_classes(estimate.per_class)
    if imperfect := [f"{name} {s.correct}/{s.images}" for name, s in by_recall if s.recall < 1]:
        lines.append(f"Classes with mistakes (right/labelled): {format_list(imperfect)}.")
    return lines


def format_evaluation(result: "ModelEvaluation") -> str:
    """The summary's warnings are omitted, because `run_evaluation` has logged them."""
    from fewshift.ui import accuracy, messages

    summary = accuracy.summarize_evaluation(result)
    rows = [
        [
            name,
            f"{score.images:,}",
            accuracy.format_percent(score.recall),
            " to ".join(map(accuracy.format_percent, (score.low, score.high))),
            "" if score.precision is None else accuracy.format_percent(score.precision),
        ]
        for name, score in result.per_class.items()
    ]
    blocks = [
        format_table(["class", "images", "recall", "90% interval", "precision"], rows),
        _format_confusion(result.confusion),
        f"{summary.headline}.\n{summary.detail}\n{messages.format_score(result, summary)}",
    ]
    if result.comparison:
        blocks.append(messages.format_comparison(result.comparison, summary))
    return "\n\n".join([*blocks, *messages.describe_unscored(result)])


def _format_confusion(confusion: "Confusion") -> str:
    from fewshift.ui import messages

    names = messages.select_matrix_classes(confusion, _MAX_MATRIX_SIZE + 1)
    if len(names) <= _MAX_MATRIX_SIZE:
        rows = [[k, *(f"{row.get(name, 0):,}" for name in names)] for k, row in confusion.items()]
        return format_table(["true class, called:", *names], rows)
    mistakes = messages.rank_mistakes(confusion)[:_MAX_DETAILS]
    rows = [[f"{true}, called {predicted}", f"{count:,}"] for true, predicted, count in mistakes]
    return format_table(["commonest mistakes", "images"], rows)


def format_check(result: dict[str, Any]) -> str:
    roles = [role for role, count in result["images"].items() if count]
    per_class = result["per_class"]
    rows = [
        [name, *(f"{per_class[role][name]:,}" if role in per_class else "" for role in roles)]
        for name in result["classes"]
    ]
    rows.append(["(all)", *(f"{result['images'][role]:,}" for role in roles)])
    lines = [format_table(["class", *roles], rows), ""]
    for finding in result["findings"]:
        details = finding["details"]
        lines.append(finding["message"] + (":" if details else "."))
        lines += [f"  {detail}" for detail in details[:_MAX_DETAILS]]
        if len(details) > _MAX_DETAILS:
            lines.append(f"  and {len(details) - _MAX_DETAILS:,} more, which --json lists")
    if not result["findings"]:
        lines.append("No problems found.")
    if (seconds := result["first_fit_seconds"]) is not None:
        duration = _format_duration(seconds)
        lines.append(f"The first fit will take about {duration} on {result['device']}.")
    return "\n".join(lines)


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Left-align the first column and right-align the others, without truncation or markup."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]

    def format_row(cells: list[str]) -> str:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        numbers = (pad + cell for pad, cell in zip(pads[1:], cells[1:], strict=True))
        return "  ".join([cells[0] + pads[0], *numbers]).rstrip()

    return "\n".join(map(format_row, [header, *rows]))


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return format_count(max(1, round(seconds)), "second")
    if seconds < 5400:
        return format_count(round(seconds / 60), "minute")
    return f"{seconds / 3600:.1f} hours"
