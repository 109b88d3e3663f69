"""A dataset's patch tokens, and fitting the detector that its labels allow."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fewshift.data.dataset import Dataset
from fewshift.data.findings import Finding
from fewshift.data.images import InputImage
from fewshift.data.names import ANOMALY
from fewshift.features.encoder import Encoder
from fewshift.features.store import ImageStore
from fewshift.features.tiles import PatchEncoder, select_tiling
from fewshift.patches.anomaly import fit_anomaly_detector, get_false_alarm_rate
from fewshift.patches.detector import PatchDetector
from fewshift.patches.training import PatchTraining
from fewshift.patches.whitening import ReadTokens, select_candidates
from fewshift.solvers.problem import Labels
from fewshift.utils.arrays import Floats, Integers, Mask
from fewshift.utils.errors import format_count
from fewshift.utils.progress import suppress_progress
from fewshift.workflow.encoded_dataset import EncodedDataset

_SIZE_SAMPLE_COUNT = 15  # target images that are decoded to select the tiling
_MIN_DEFECT_LABEL_COUNT = 3
_FEW_DEFECT_LABELS = (
    f"Fewer than {_MIN_DEFECT_LABEL_COUNT} defects of the target are labelled, so the model marks "
    "every predicted defect and every uncertain image for review. Label those, and fit again"
)


class PatchResult(NamedTuple):
    detector: PatchDetector
    logits: Floats  # of every target row
    findings: list[Finding]


def create_patch_encoder(dataset: Dataset, encoder: Encoder) -> PatchEncoder:
    images = dataset.get_images("labeled", "unlabeled")
    sample = sorted(images, key=lambda image: image.digest)[:_SIZE_SAMPLE_COUNT]
    sizes = [image.decode_full_size().size[::-1] for image in sample]
    return PatchEncoder(encoder, select_tiling(sizes, encoder))


class PatchProblem:
    """Everything that no target label affects. Tokens are streamed from the cache."""

    def __init__(self, data: EncodedDataset, groups: Integers, normal_index: int) -> None:
        self.encoder = create_patch_encoder(data.dataset, cast(ImageStore, data.store).encoder)
        self._classes, self._groups, self._normal_index = data.dataset.classes, groups, normal_index
        rows = np.flatnonzero(data.problem.source_labels < len(self._classes))
        self._source = [data.dataset.sets["source"][row] for row in rows]
        self._source_labels = data.problem.source_labels[rows]
        self._source_images = [example.image for example in self._source]
        self._target_images = [example.image for example in data.target]
        deque(self.encoder.iterate_tokens(self._source_images + self._target_images, True), 0)

    def has_defect(self, labels: Labels) -> bool:
        """Whether either domain has a labelled example of a defect."""
        return self._count_defects(np.r_[self._source_labels, labels.values]) > 0

    def is_verified(self, labels: Labels) -> bool:
        """Whether enough of the target's defects are labelled to check the threshold."""
        return self._count_defects(labels.values) >= _MIN_DEFECT_LABEL_COUNT

    def solve(self, labels: Labels, is_outlier: Mask) -> PatchResult:
        with suppress_progress():
            if not self.has_defect(labels):
                return self._fit_anomaly_detector(labels)
            outliers = np.setdiff1d(np.flatnonzero(is_outlier), labels.rows)
            values = np.r_[labels.values, np.full(len(outliers), len(self._classes))]
            solution = self._training.solve(Labels(np.r_[labels.rows, outliers], values))
        warning = Finding("few_defect_labels", _FEW_DEFECT_LABELS)
        return PatchResult(*solution, [] if self.is_verified(labels) else [warning])

    def _count_defects(self, values: Integers) -> int:
        return int(np.isin(values, (self._normal_index, len(self._classes)), invert=True).sum())

    @cached_property
    def _training(self) -> PatchTraining:
        source, target = (
            select_candidates(self._create_reader(images), len(images)) if images else None
            for images in (self._source_images, self._target_images)
        )
        assert target
        class_count = len(self._classes)
        return PatchTraining(
            source, self._source_labels, target, self._groups, class_count, self._normal_index
        )

    def _fit_anomaly_detector(self, labels: Labels) -> PatchResult:
        """Prefer the target's normal images, since a threshold is specific to one camera."""
        rows, flag = labels.rows[labels.values == self._normal_index], "--labeled"
        source_groups = np.unique([e.group_id for e in self._source], return_inverse=True)[1]
        if len(np.unique(self._groups[rows])) < 2:
            rows, flag = np.arange(len(self._groups)), "--unlabeled, taken to be normal"
            if source_groups.any():
                rows, flag = rows[:0], "--source"
        images = [self._target_images[row] for row in rows] or self._source_images
        groups = self._groups[rows] if len(rows) else source_groups
        others = [k for k in range(len(self._classes)) if k != self._normal_index]
        anomaly_index = next((k for k in others if self._classes[k] == ANOMALY), others[0])
        detector, held_out = fit_anomaly_detector(
            self._create_reader(images),
            groups,
            len(self._classes),
            self._normal_index,
            anomaly_index,
        )
        logits = np.empty((len(self._groups), len(self._classes)), np.float32)
        logits[rows] = held_out[: len(rows)]
        if len(rest := np.setdiff1d(np.arange(len(logits)), rows)):
            chunks = self._create_reader(self._target_images)(rest)
            logits[rest] = np.vstack(list(map(detector.compute_logits, chunks)))
        count, rate = format_count(len(images), "image"), get_false_alarm_rate(len(images))
        message = (
            f"No defect is labelled, so this is an anomaly detector from {count} of {flag}. It "
            f"predicts {self._classes[anomaly_index]!r} for about {rate:.0%} of the normal images "
            f"from their camera, and for {np.mean(logits.argmax(axis=1) == anomaly_index):.0%} of "
            "the target. Its recall is unknown"
        )
        return PatchResult(detector, logits, [Finding("anomaly_detector", message)])

    def _create_reader(self, images: Sequence[InputImage]) -> ReadTokens:
        def read_tokens(rows: Integers) -> Iterator[NDArray[Any]]:
            return self.encoder.iterate_tokens([images[row] for row in rows], store=True)

        return read_tokens
