"""`fewshift predict`. Rows are written as they are computed, so memory use is constant."""

import io
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from fewshift.data import checks
from fewshift.data.findings import raise_if_fatal, report_findings
from fewshift.data.images import InputImage
from fewshift.model.class_directories import ClassDirectoryWriter
from fewshift.model.drift import DriftMonitor
from fewshift.model.format import to_json
from fewshift.model.model import Model
from fewshift.model.predictions import Prediction, require_replaceable
from fewshift.utils.csv_cells import ENCODING
from fewshift.utils.errors import InputError
from fewshift.utils.files import is_stream, open_atomically
from fewshift.utils.outputs import record_output
from fewshift.utils.progress import escape_control_characters

ImageWriter = Callable[[InputImage, str], None]  # of an image and its predicted label


class _TerminalWriter(io.StringIO):
    def write(self, text: str) -> int:
        return sys.stdout.write(escape_control_characters(text))


def write_predictions(
    model: Model,
    images: list[InputImage],
    origin: str,
    file: IO[str],
    top: int,
    always_answer: bool,
    writers: Sequence[ImageWriter],
) -> dict[str, Any]:
    """Write the CSV rows to `file`, and return the content of `--summary`."""
    monitor, counts = DriftMonitor(model.rule.drift), Counter[tuple[str | None, bool | None]]()

    def iterate_predictions() -> Iterator[Prediction]:
        predictions = model.predict_scanned(images, always_answer, top, monitor)
        for image, prediction in zip(images, predictions, strict=True):
            counts[prediction.label, prediction.review] += 1
            yield prediction
            if prediction.label is not None:
                for write_image in writers:
                    write_image(image, prediction.label)

    if top > len(model.classes):
        raise InputError(f"--top {top}: the model has only {len(model.classes)} classes.")
    raise_if_fatal(checks.check_readable(images, origin))
    model.get_columns(top).write_csv(file, iterate_predictions())
    report_findings(
        [*checks.check_readable(images, origin), *checks.check_contrast(images, origin)]
    )
    label_counts = Counter(label for label, _ in counts.elements())
    # As in the `review` column, an unreadable image counts as marked.
    review_count = sum(count for (_, review), count in counts.items() if review is not False)
    return {
        "model_id": model.id,
        "images": len(images),
        "unreadable": label_counts[None],
        "counts": {label: label_counts[label] for label in model.label_space.labels},
        "review_proportion": review_count / len(images) if model.rule.has_review else 0.0,
        "drift": drift._asdict() if (drift := monitor.measure_drift()) else None,
    }


def create_copy_writer(directory: ClassDirectoryWriter) -> ImageWriter:
    def copy_image(image: InputImage, label: str) -> None:
        directory.write_file(label, Path(image.name).name, partial(shutil.copy2, image.name))

    return copy_image


def create_heatmap_writer(directory: ClassDirectoryWriter, model: Model) -> ImageWriter:
    _ = model.heatmap_generator  # it raises before any output if the model has no faithful map

    def write_heatmap(image: InputImage, label: str) -> None:
        picture = model.draw_heatmap(image, label)
        directory.write_file(label, f"{Path(image.name).stem}.png", picture.save)

    return write_heatmap


def write_summary(path: Path, summary: dict[str, Any]) -> None:
    with open_atomically(path) as file:
        file.write(to_json(summary))
    if path.is_file():
        record_output(path)


@contextmanager
def open_predictions_file(out: Path | None, images: Path, overwrite: bool) -> Iterator[IO[str]]:
    """Yield `out`, or else stdout. Only a terminal gets escaped names, so a pipe loses nothing."""
    if out is None:
        yield _TerminalWriter() if sys.stdout.isatty() else sys.stdout
        return
    require_replaceable(out, images, overwrite)
    encoding = "utf-8" if is_stream(out) else ENCODING
    with open_atomically(out, "w", newline="", encoding=encoding) as file:
        yield file
        require_replaceable(out, images, overwrite)  # it may have been edited meanwhile
    if out.is_file():
        record_output(out)
