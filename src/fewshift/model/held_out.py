"""The scores of labelled target images that the model was not trained on: `held_out.csv`."""

import io
from collections.abc import Sequence
from typing import NamedTuple

from fewshift.data.dataset import Example
from fewshift.data.digests import format_digest_cell
from fewshift.data.rows import SHOWN_WITH_PREDICTION
from fewshift.utils.arrays import Floats, Integers
from fewshift.utils.csv_cells import ENCODING, encode_path, write_row


class HeldOutPredictions(NamedTuple):
    """Each array has a row for each of `examples`."""

    examples: Sequence[Example]
    probabilities: Floats  # of the classes
    predictions: Integers  # indices of `LabelSpace.labels`
    groups: Integers  # equal for images that are not independent samples

    def select_independent(self) -> "HeldOutPredictions":
        """Drop the labels that were selected by whether a prediction was correct."""
        rows = [i for i, e in enumerate(self.examples) if e.picked not in SHOWN_WITH_PREDICTION]
        return HeldOutPredictions(
            [self.examples[row] for row in rows],
            self.probabilities[rows],
            self.predictions[rows],
            self.groups[rows],
        )

    def to_csv(self, labels: Sequence[str]) -> bytes:
        """`labels` are the class names, followed by `(none)`."""
        header = ["path", "label", "held_out_prediction", "group_id", "picked", "digest"]
        write_row(text := io.StringIO(), header + [f"probability_{name}" for name in labels[:-1]])
        for example, probabilities, prediction, group in zip(*self, strict=True):
            cells = [encode_path(example.image.name), labels[example.label or 0]]
            cells += [labels[prediction], str(group), example.picked]
            cells += [format_digest_cell(example.image.digest), *map(str, probabilities)]
            write_row(text, cells)
        return text.getvalue().encode(ENCODING)
