"""The inputs of a solver."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fewshift.utils.arrays import Floats, Integers, Mask

MASKED_LOGIT = -1e4  # of a class that has no labelled image in either domain


class Labels(NamedTuple):
    """Labels for some of the target's rows. `(none)` has the index after the last class's."""

    rows: Integers
    values: Integers

    @classmethod
    def empty(cls) -> "Labels":
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64))

    def select(self, mask: Mask) -> "Labels":
        return Labels(self.rows[mask], self.values[mask])


@dataclass(frozen=True)
class Problem:
    """Everything except the target's labels, which change between fits."""

    class_count: int
    width: int  # of the backbone's output, which is the first columns of each feature row
    source: Floats
    source_labels: Integers
    source_domains: Integers  # for each source row, the index of its domain
    target: Floats
    groups: Integers  # for each target row; images of one part or patient share a number
    old_labels: Labels  # an earlier model's predictions
    extra_widths: tuple[int, ...] = ()  # of the extra backbones' outputs, the last columns
