"""Predictions, and the columns of `predictions.csv`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from fewshift.data.digests import format_digest_cell
from fewshift.utils.csv_cells import encode_path, write_row
from fewshift.utils.errors import InputError
from fewshift.utils.files import is_stream
from fewshift.utils.outputs import is_unchanged_output


class _Fields(NamedTuple):
    path: str
    label: str | None
    confidence: float | None
    problem: str | None = None


class Prediction(_Fields):
    """An image that could not be read has a `problem`, and no label or confidence."""

    review: bool | None = None  # whether a person should check it; None without thresholds
    runners_up: Sequence[tuple[str, float]] = ()  # the next most probable classes, if requested
    digest: str = ""  # of the image file, which ties a corrected label to its content


class PredictionColumns(NamedTuple):
    """`predicted` repeats `label`, so that an edit of `label` can be detected."""

    model_id: str
    with_review: bool
    top: int = 1  # above 1, the runners-up are label_2, confidence_2 and so on

    @property
    def names(self) -> list[str]:
        ranks = range(2, self.top + 1)
        runners_up = [f"{name}_{rank}" for rank in ranks for name in ("label", "confidence")]
        audit = ["digest", "model", "predicted", "checked"]
        return [*Prediction._fields, *["review"] * self.with_review, *runners_up, *audit]

    def list_values(self, prediction: Prediction) -> list[Any]:
        review = [prediction.review is not False] * self.with_review
        pairs = [*prediction.runners_up, *[(None, None)] * self.top][: self.top - 1]
        runners_up = [value for pair in pairs for value in pair]
        digest = format_digest_cell(prediction.digest) or None
        return [*prediction, *review, *runners_up, digest, self.model_id, prediction.label, None]

    def to_table(self, predictions: Iterable[Prediction]) -> dict[str, list[Any]]:
        rows = list(map(self.list_values, predictions))
        return {name: [row[index] for row in rows] for index, name in enumerate(self.names)}

    def write_csv(self, file: IO[str], predictions: Iterable[Prediction]) -> None:
        write_row(file, self.names)
        for prediction in predictions:
            cells = map(_format_value, self.list_values(prediction))
            path, label, confidence, problem, *others = cells
            write_row(file, [encode_path(path), label, confidence, encode_path(problem), *others])


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.6f}" if isinstance(value, float) else value or ""


def require_replaceable(path: Path, images: Path, overwrite: bool, flag: str = "--out") -> None:
    """Refuse to replace a file that may hold the user's corrections."""
    if path.is_dir():
        raise InputError(f"{flag} {path} is a directory.")
    if overwrite or not path.exists() or is_stream(path) or not path.stat().st_size:
        return
    if images.exists() and path.samefile(images):
        raise InputError(f"{flag} {path} is also the input. Choose another name.")
    if not is_unchanged_output(path):
        raise InputError(
            f"{flag} {path} exists, and is not as `predict` left it, so it may hold your "
            "corrections. Choose another name, or use --overwrite."
        )
