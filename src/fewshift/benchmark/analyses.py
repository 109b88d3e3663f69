"""The analyses of Yu & Lin (2023). Each `plot_*` function fills a figure and returns a caption."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor
from torch.nn import functional as F

from fewshift.benchmark.plotting import GREY, SOURCE_COLOUR, TARGET_COLOUR
from fewshift.benchmark.rows import Row, find_control
from fewshift.benchmark.store import Store


class MissingRunsError(Exception):
    """A run that an analysis requires is not stored. The message describes that run."""


@dataclass(frozen=True)
class TaskRuns:
    """The finished runs of one task."""

    store: Store
    rows: list[Row]
    selected_classes: list[int]

    @property
    def classes(self) -> list[str]:
        return self.rows[0].first_run.classes

    def find_rows(self, corrector: str | None, preferred_method: str) -> list[Row]:
        """Return the rows that use `corrector`, or the rows without SLA if it is None.

        All returned rows have one method: `preferred_method` if it was run, otherwise another.
        """
        rows = [row for row in self.rows if row.first_run.options.get("corrector") == corrector]
        if not rows:
            raise MissingRunsError(
                f"a run with {f'--corrector {corrector}' if corrector else 'no SLA'}"
            )
        rows.sort(
            key=lambda row: (
                row.first_run.method != preferred_method,
                -len(row.runs),
                _compute_alpha_deviation(row),
            )
        )
        return [row for row in rows if row.first_run.method == rows[0].first_run.method]

    def load_mean_array(self, row: Row, array_name: str) -> Tensor:
        """Return the stored array `array_name`, averaged over the runs of `row`."""
        return torch.stack(
            [self.store.load_arrays(run)[array_name].float() for run in row.runs]
        ).mean(dim=0)

    def compute_confusion(self) -> tuple[Row, Tensor, list[int]]:
        """Return the S+T row, its row-normalized confusion matrix, and the class indices to plot.

        The indices are `selected_classes`, or the two classes with the largest off-diagonal entry.
        """
        row = self.find_rows(None, "S+T")[0]
        proportions = F.normalize(self.load_mean_array(row, "confusion"), p=1)
        most_confused = proportions.clone().fill_diagonal_(0).amax(dim=1).argsort(descending=True)
        return row, proportions, self.selected_classes or most_confused[:2].tolist()


def _compute_alpha_deviation(row: Row) -> float:
    """Return how far the row's alpha options are from the paper's: alpha=0.3 and no ramp."""
    options = row.first_run.options
    return float(abs(options.get("alpha", 0.3) - 0.3) + bool(options.get("alpha_ramp")))


def plot_tsne(task_runs: TaskRuns, figure: Figure) -> str:
    """Plot t-SNE embeddings of the features before and after training (Fig. 2)."""
    row, proportions, (class_index, *_) = task_runs.compute_confusion()
    confused_index = int(
        proportions[class_index].clone().index_fill_(0, torch.tensor(class_index), -1).argmax()
    )
    arrays, class_names = task_runs.store.load_arrays(row.first_run), task_runs.classes
    labels = torch.cat([arrays["map_source_labels"], arrays["map_target_labels"]]).numpy()
    is_target = np.arange(len(labels)) >= len(arrays["map_source_labels"])
    groups = {
        f"source {class_names[confused_index]}": (
            ~is_target & (labels == confused_index),
            SOURCE_COLOUR,
        ),
        f"source {class_names[class_index]}": (~is_target & (labels == class_index), "#009e73"),
        f"target {class_names[class_index]}": (is_target & (labels == class_index), TARGET_COLOUR),
    }
    for axes, phase in zip(figure.subplots(1, 2), ("before", "after"), strict=True):
        points = arrays[f"map_{phase}"].float().numpy()
        embedding = TSNE(perplexity=min(30, (len(points) - 1) / 3), random_state=0, max_iter=500)
        x, y = embedding.fit_transform(points).T
        axes.scatter(x, y, s=2, color=GREY, alpha=0.4, linewidths=0)
        for name, (mask, colour) in groups.items():
            axes.scatter(x[mask], y[mask], s=7, color=colour, linewidths=0, label=name)
        axes.set_title(f"{row.first_run.method}, {phase} training")
        axes.set_axis_off()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return (
        f"t-SNE of z, with target {class_names[class_index]} "
        f"and the source's {class_names[confused_index]}"
    )


def plot_confusion_row(task_runs: TaskRuns, figure: Figure) -> str:
    """Plot the top three predictions for one target class (Table 1)."""
    row, proportions, (class_index, *_) = task_runs.compute_confusion()
    axes, class_name = figure.subplots(), task_runs.classes[class_index]
    top_predictions = _plot_top_three(
        axes, proportions[class_index], task_runs.classes, class_index
    )
    axes.set(
        title=f"What {row.first_run.method} calls the target's {class_name} images", xlabel="%"
    )
    return f"target {class_name} is called {top_predictions}"


def plot_self_prediction(task_runs: TaskRuns, figure: Figure) -> str:
    """Plot the KL divergence between source labels and self-predictions by step (Fig. 4)."""
    row, axes = task_runs.find_rows("self", "S+T")[0], figure.subplots()
    steps, values = _compute_mean_series(row, "losses", "sla_label_loss", smooth=True)
    axes.plot(steps, values, color=SOURCE_COLOUR)
    axes.set(xlabel="step", ylabel="KL(y ‖ p) on source batches", ylim=(0, None))
    axes.set_title(f"{row.first_run.method} with self-prediction")
    return f"KL(y ‖ p) goes from {values[0]:.2f} to {values[-1]:.3f}"


def plot_centre_distances(task_runs: TaskRuns, figure: Figure) -> str:
    """Plot the mean distance from the labelled and pseudo centres to the ideal ones (Table 3)."""
    row, axes = task_runs.find_rows(None, "S+T")[0], figure.subplots()
    labeled_distance, pseudo_distance = (
        fmean(row.get_scores(f"{kind}-centres").values()) for kind in ("labeled", "pseudo")
    )
    bars = axes.barh(
        ["pseudo centres", "labelled centres"], [pseudo_distance, labeled_distance], 0.5
    )
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_title(f"Mean distance to the ideal centre (an oracle), in {row.first_run.method}'s z")
    return (
        f"labelled centres lie {labeled_distance:.2f} from the ideal, "
        f"and pseudo centres {pseudo_distance:.2f}"
    )


def plot_ppc_against_model(task_runs: TaskRuns, figure: Figure) -> str:
    """Plot the accuracy of the model and of PPC by step, with and without SLA (Fig. 5)."""
    sla_row, axes, final_accuracies = task_runs.find_rows("ppc", "MME")[0], figure.subplots(), []
    method = sla_row.first_run.method
    baseline_row = find_control(sla_row, task_runs.rows) or task_runs.find_rows(None, method)[0]
    for row, name, colour in (
        (baseline_row, baseline_row.first_run.method, SOURCE_COLOUR),
        (sla_row, f"{method} + SLA", TARGET_COLOUR),
    ):
        for score, label, line_style in (("test", name, "-"), ("ppc", f"PPC on {name}", "--")):
            steps, values = _compute_mean_series(row, "curve", score)
            axes.plot(steps, 100 * np.array(values), line_style, color=colour, label=label)
            final_accuracies.append(f"{label} {100 * values[-1]:.1f}")
    axes.set(xlabel="step", ylabel="accuracy on the unlabelled images, %")
    axes.legend()
    return f"at the end, {', '.join(final_accuracies)}"


def plot_adapted_labels(task_runs: TaskRuns, figure: Figure) -> str:
    """Plot the ideal, PPC and adapted source labels (Fig. 6).

    An adapted label has a weight of at least 1 - alpha on the original class, so the PPC output
    is also plotted on its own.
    """
    row = task_runs.find_rows("ppc", "MME")[0]
    ideal_row = task_runs.find_rows("ideal-model", "S+T")[0]
    corrections = task_runs.load_mean_array(row, "corrections")
    ideal = task_runs.load_mean_array(ideal_row, "corrections")
    one_hot, alpha = torch.eye(len(ideal)), row.first_run.options["alpha"]
    adapted = one_hot.lerp(corrections, alpha)
    class_indices = task_runs.selected_classes or ideal.diagonal().argsort()[:2].tolist()
    panels = {"ideal [oracle]": ideal, "PPC": corrections, "adapted label": adapted}
    axes_grid = figure.subplots(len(class_indices), len(panels), squeeze=False, sharex=True)
    for index, axes_row in zip(class_indices, axes_grid, strict=True):
        for axes, (title, label_matrix) in zip(axes_row, panels.items(), strict=True):
            _plot_top_three(axes, label_matrix[index], task_runs.classes, index)
            axes.set_title(f"{task_runs.classes[index]}:\n{title}")
    # Any smoothing moves a one-hot label towards a soft one, so uniform smoothing is the control.
    smoothed = one_hot.lerp(torch.full_like(one_hot, 1 / len(one_hot)), alpha)
    label_matrices = {"as given": one_hot, "adapted": adapted, "smoothed uniformly": smoothed}
    distances = (
        f"{(labels - ideal).abs().sum(1).mean() / 2:.3f} {name}"
        for name, labels in label_matrices.items()
    )
    return f"total variation from the ideal labels: {', '.join(distances)}"


def plot_loss_by_warmup(task_runs: TaskRuns, figure: Figure) -> str:
    """Plot the label adaptation loss by step for each value of `warmup` (Fig. 7)."""
    reference_row, *other_rows = task_runs.find_rows("ppc", "MME")
    rows = [
        reference_row,
        *(row for row in other_rows if row.find_differing_options(reference_row) == ["warmup"]),
    ]
    axes, initial_losses = figure.subplots(), []
    for row in sorted(rows, key=lambda row: row.first_run.options["warmup"]):
        steps, values = _compute_mean_series(row, "losses", "sla_loss", smooth=True)
        axes.plot(steps, values, label=f"warm-up of {row.first_run.options['warmup']:,}")
        initial_losses.append(f"{values[0]:.2f} after {row.first_run.options['warmup']:,}")
    axes.set(xlabel="step", ylabel="label adaptation loss", ylim=(0, None))
    axes.set_title(f"{reference_row.first_run.method} + SLA")
    axes.legend()
    return f"the adaptation loss starts at {', '.join(initial_losses)} steps of warm-up"


def _compute_mean_series(
    row: Row, log_name: str, name: str, smooth: bool = False
) -> tuple[list[int], list[float]]:
    """Return the steps and the mean over seeds of metric `name` in the run field `log_name`.

    `smooth` applies an exponential moving average with a decay of 0.8.
    """
    values_by_step: dict[int, list[float]] = {}
    for entry in (entry for run in row.runs for entry in getattr(run, log_name) if name in entry):
        values_by_step.setdefault(int(entry["step"]), []).append(entry[name])
    values = [fmean(seed_values) for seed_values in values_by_step.values()]
    smoothed = accumulate(values, lambda average, value: 0.8 * average + 0.2 * value)
    return list(values_by_step), list(smoothed) if smooth else values


def _plot_top_three(
    axes: Axes, proportions: Tensor, class_names: list[str], true_index: int
) -> str:
    """Plot the three largest `proportions` as bars, and return them as text."""
    values, indices = (
        tensor.tolist() for tensor in (100 * proportions).topk(min(3, len(class_names)))
    )
    colours = [SOURCE_COLOUR if index == true_index else GREY for index in indices]
    bars = axes.barh([class_names[index] for index in indices], values, 0.6, color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.set(xlim=(0, 115), xticks=[0, 50, 100], ylim=(len(indices) - 0.5, -0.5))
    return ", ".join(
        f"{class_names[i]} {value:.1f}%" for i, value in zip(indices, values, strict=True)
    )


ANALYSES: dict[str, Callable[[TaskRuns, Figure], str]] = {
    "tsne": plot_tsne,
    "confusion-row": plot_confusion_row,
    "self-prediction": plot_self_prediction,
    "centre-distances": plot_centre_distances,
    "ppc-against-model": plot_ppc_against_model,
    "adapted-labels": plot_adapted_labels,
    "loss-by-warmup": plot_loss_by_warmup,
}
