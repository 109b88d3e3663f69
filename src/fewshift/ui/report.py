"""`report.html`, and the page that `evaluate --report` writes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fewshift.data.dataset import Dataset
from fewshift.evaluation.scores import ModelEvaluation
from fewshift.model.model import Model
from fewshift.options.inputs import ROLES
from fewshift.options.settings import format_fit_command
from fewshift.ui import accuracy, charts, commands, messages, report_data
from fewshift.ui.rendering import (
    ShortNames,
    make_file_url,
    make_image_url,
    make_thumbnail_url,
    render_template,
    require_own_page,
)
from fewshift.ui.report_data import CaptionedImage
from fewshift.utils.arrays import Floats
from fewshift.utils.files import open_atomically
from fewshift.utils.parallel import map_in_threads

_THUMBNAIL_SIDE = 200
_MAX_INPUT_SIDE = 448
_MISTAKES_IN_REPORT, _MISTAKES_IN_EVALUATION = 24, 120


class Figure(NamedTuple):
    caption: str
    name: str
    link: str
    picture: str | None
    heatmap: str | None = None


class _Gallery:
    """Builds the figures of a page in `directory`, with names that are unique among `paths`."""

    def __init__(self, directory: Path, paths: Iterable[str], thumbnails: bool) -> None:
        self._directory, self._names, self._thumbnails = directory, ShortNames(paths), thumbnails

    def build_figures(self, images: Sequence[CaptionedImage]) -> list[Figure]:
        return map_in_threads(self._build_with_thumbnail, images)

    def build_mistakes(
        self, images: Sequence[CaptionedImage], model: Model, heatmaps: bool
    ) -> list[Figure]:
        """A patch detector's heat maps are cheap, so they are always included."""
        figures = self.build_figures(images)
        for index, (image, _) in enumerate(images if heatmaps or model.patches else ()):
            if figures[index].picture:
                url = make_image_url(model.draw_heatmap(image, max_side=_THUMBNAIL_SIDE))
                figures[index] = figures[index]._replace(heatmap=url)
        return figures

    def build_figure(self, captioned: CaptionedImage, picture: str | None) -> Figure:
        path = captioned.image.name
        link = make_file_url(path, self._directory)
        return Figure(captioned.caption, self._names[path], link, picture)

    def _build_with_thumbnail(self, captioned: CaptionedImage) -> Figure:
        picture = make_thumbnail_url(captioned.image, _THUMBNAIL_SIDE) if self._thumbnails else None
        return self.build_figure(captioned, picture)


def render_fit_report(
    dataset: Dataset, corrections: Floats | None, model: Model, directory: Path
) -> str:
    """`corrections` are the probabilities of SLA's corrector for the first source images."""
    assert model.record
    results = model.record.results
    assert results
    thumbnails, predictions = model.record.thumbnails, model.unlabeled_predictions or []
    gallery = _Gallery(directory, (image.name for image in dataset.get_images(*ROLES)), thumbnails)
    disputes = (
        None if corrections is None else report_data.find_source_disputes(dataset, corrections)
    )
    source_counts = Counter(dataset.get_labels("source"))
    test_images = {image.name: image for image in dataset.get_images("test")}
    mistakes = results.test.mistakes if results.test else []
    captions = report_data.sample_mistakes(mistakes, _MISTAKES_IN_REPORT)
    mistaken = [CaptionedImage(test_images[path], text) for path, text in captions.items()]
    sections = {
        "least_confident": report_data.select_least_confident(dataset, predictions),
        "outliers": report_data.select_outliers(dataset, predictions),
        "label_errors": report_data.select_label_errors(dataset, results.doubtful_labels),
        "skipped": report_data.select_skipped(dataset),
        "disputed": disputes.images if disputes else [],
    }
    return render_template(
        "report",
        results=results,
        summary=accuracy.summarize_run(model.record),
        model=model,
        settings=model.settings,
        messages=messages,
        next_steps=commands.list_next_steps(model, results, directory),
        source_proportions={
            name: source_counts[index] / (source_counts.total() or 1)
            for index, name in enumerate(dataset.classes)
        },
        figures={name: gallery.build_figures(images) for name, images in sections.items()},
        mistakes=gallery.build_mistakes(mistaken, model, model.record.heatmaps),
        clusters=[
            (candidate, gallery.build_figures(report_data.select_cluster(dataset, candidate)))
            for candidate in results.new_class_candidates
            if candidate.likely
        ],
        disputes=disputes,
        curves=charts.build_curves(results),
        inputs=_build_input_figures(model, dataset, gallery) if thumbnails else [],
        command=format_fit_command(model.settings),
    )


def write_evaluation_report(
    model: Model, result: ModelEvaluation, origin: str, out: Path, thumbnails: bool, heatmaps: bool
) -> None:
    require_own_page(out, "evaluation")
    gallery = _Gallery(out.parent, (mistake.path for mistake in result.mistakes), thumbnails)
    captions = report_data.sample_mistakes(result.mistakes, _MISTAKES_IN_EVALUATION)
    images = list(map(CaptionedImage, model.scan_images(list(captions)), captions.values()))
    page = render_template(
        "evaluation",
        result=result,
        origin=origin,
        summary=accuracy.summarize_evaluation(result),
        model_name=messages.format_model_name(model),
        mistakes=gallery.build_mistakes(images, model, heatmaps),
        messages=messages,
    )
    with open_atomically(out) as file:
        file.write(page.encode(errors="replace"))


def _build_input_figures(model: Model, dataset: Dataset, gallery: _Gallery) -> list[Figure]:
    """Show a few images of each domain after preprocessing."""
    preprocessing, figures = model.preprocessing, []
    domains = {
        "an original": dataset.get_images("source"),
        "one of yours": dataset.get_images("unlabeled", "labeled"),
    }
    for caption, images in domains.items():
        for image in images[:3]:
            for pixels in preprocessing.resize_and_crop(image) or ():
                (picture := Image.fromarray(pixels)).thumbnail((_MAX_INPUT_SIDE, _MAX_INPUT_SIDE))
                url = make_image_url(picture)
                figures.append(gallery.build_figure(CaptionedImage(image, caption), url))
    return figures
