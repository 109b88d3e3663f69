"""A paired comparison of a model with another model's predictions."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fewshift.data.dataset import Example
from fewshift.data.images import InputImage
from fewshift.data.levels import LevelOverrides
from fewshift.data.listing import Lister
from fewshift.data.names import LabelSpace
from fewshift.data.rows import Row
from fewshift.evaluation.scores import Z_SCORE, count_effective_samples
from fewshift.model.model import Model
from fewshift.model.results import Comparison
from fewshift.model.run_directory import RunDirectory
from fewshift.options.fields import ImageSource
from fewshift.utils.arrays import Integers
from fewshift.utils.errors import InputError, format_count, format_list
from fewshift.utils.progress import log


class PairedOutcome(NamedTuple):
    is_correct: bool
    is_other_correct: bool
    group_id: str


class OtherModel:
    """Another model's predictions. They are obtained and checked before any other slow work."""

    def __init__(
        self,
        source: ImageSource | Model,
        lister: Lister,
        label_space: LabelSpace,
        scored: Sequence[InputImage],
        device: str = "auto",
        levels: LevelOverrides | None = None,
    ) -> None:
        """`source` is a model, its run directory, or a table of paths and predicted labels."""
        if isinstance(source, str | os.PathLike):
            directory = Path(source).expanduser()
            if RunDirectory(directory).is_finished:
                source = Model.load(directory, device, "auto")
        if isinstance(source, Model):
            origin = str(source.run_directory or "the other model")
            matches = _predict_labels(source, origin, scored, levels)
        else:
            # In a table of predictions, `label` may hold a person's corrections.
            columns = lister.columns._replace(label=lister.columns.label or "predicted")
            listing = replace(lister, columns=columns).read(source, labeled=True)
            origin, matches = listing.origin, _match_rows(listing.rows, scored)
        self._origin = origin
        names = {path: name for path, name in matches.items() if name is not None}
        if not names:
            raise InputError(f"--compare {origin} lists none of the images that are scored.")
        if missing_count := len(matches) - len(names):
            missing = format_count(missing_count, "image")
            log.warning("%s lacks %s; the rest are compared.", origin, missing)
        self._labels = {path: label_space.find_index(name) for path, name in names.items()}
        given = set(names.values()) - {""}
        if unknown := sorted(name for name in given if label_space.find_index(name) is None):
            message = f"--compare {origin} has labels that are not classes: {format_list(unknown)}."
            if len(unknown) == len(given):
                raise InputError(message)
            log.warning("%s They count as wrong.", message)

    def compare(self, examples: Sequence[Example], predicted: Integers) -> Comparison | None:
        outcomes = [
            PairedOutcome(prediction == e.label, self._labels[e.image.name] == e.label, e.group_id)
            for e, prediction in zip(examples, predicted.tolist(), strict=True)
            if e.image.name in self._labels
        ]
        return compare_outcomes(outcomes, self._origin)


def compare_outcomes(outcomes: Sequence[PairedOutcome], origin: str) -> Comparison | None:
    """The interval is Agresti and Min's (2005), for a difference of paired proportions."""
    if not outcomes:
        return None
    counts = Counter((each.is_correct, each.is_other_correct) for each in outcomes)
    count, size = len(outcomes), count_effective_samples([each.group_id for each in outcomes])
    fixed, broken, both = counts[True, False], counts[False, True], counts[True, True]
    gains, losses = ((n * size / count + 0.5) / (size + 2) for n in (fixed, broken))
    radius = Z_SCORE * math.sqrt((gains + losses - (gains - losses) ** 2) / (size + 2))
    return Comparison(
        file=origin,
        images=count,
        accuracy=(both + fixed) / count,
        other_accuracy=(both + broken) / count,
        fixed=fixed,
        broken=broken,
        gain=(fixed - broken) / count,
        low=max(-1, gains - losses - radius),
        high=min(1, gains - losses + radius),
    )


def _match_rows(rows: Sequence[Row], scored: Sequence[InputImage]) -> dict[str, str | None]:
    labels = {row.digest or os.path.realpath(row.path): row.label for row in rows}
    return {i.name: labels.get(i.digest, labels.get(os.path.realpath(i.name))) for i in scored}


def _predict_labels(
    model: Model, origin: str, scored: Sequence[InputImage], levels: LevelOverrides | None
) -> dict[str, str | None]:
    """The images are scanned again, because each model has its own black and white levels."""
    images = model.scan_images([image.name for image in scored if not image.error], levels)
    labels = {each.path: each.label for each in model.predict_scanned(images)}
    examples = [Example(image, None) for image in images if not image.error]
    if overlap_count := int(model.fingerprints["with_labels"].match_images(examples).sum()):
        log.warning(
            "--compare %s was trained on the labels of %d of these images, so it scores too high.",
            *(origin, overlap_count),
        )
    return labels
