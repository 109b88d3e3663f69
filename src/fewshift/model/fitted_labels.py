"""Comparing the answers in a label file with those that a model was fitted on."""

from collections.abc import Iterable

from fewshift.data.names import LabelSpace, make_key
from fewshift.data.rows import Row
from fewshift.model.record import RunRecord


class FittedLabels:
    """Images are matched by digest, or by path if the row or the record has no digest."""

    def __init__(self, record: RunRecord, label_space: LabelSpace | None = None) -> None:
        """`label_space` has the run's --rename, for rows that are spelt as in their file."""
        self._label_space = label_space
        images = [image for image in record.images if image.status != "skipped"]
        self._digests = {image.digest for image in images} - {""}
        self._digest_by_path = {image.path: image.digest for image in images}
        # A record of model format 4 or earlier has roles and paths, but no labels.
        target = [image for image in images if image.role in ("labeled", "test")]
        labeled = [image for image in images if image.label is not None] + target
        self._labels = {image.digest or image.path: image.label for image in labeled}
        skipped = (image.path for image in record.images if image.status == "skipped")
        self._skipped_keys = {self._digest_by_path.get(path) or path for path in skipped}
        self.target_digests = {image.digest for image in target} - {""}

    def has_image(self, row: Row) -> bool:
        return self._get_key(row) in self._digests or self._digest_by_path.get(row.path) == ""

    def list_unfitted(self, rows: Iterable[Row]) -> list[Row]:
        """Return one row for each image whose answer the model lacks."""
        rows = self._label_space.clear_unlabeled_marks([*rows]) if self._label_space else rows
        unfitted = (row for row in rows if row.answered and not self._contains(row))
        return list({self._get_key(row): row for row in unfitted}.values())

    def _get_key(self, row: Row) -> str:
        recorded = self._digest_by_path.get(row.path)
        return row.path if recorded == "" else row.digest or recorded or row.path

    def _contains(self, row: Row) -> bool:
        key = self._get_key(row)
        if row.skipped:
            return key in self._skipped_keys or row.path in self._skipped_keys
        if key not in self._labels:
            return False
        label = self._label_space.rename_label(row.label) if self._label_space else row.label
        return not (fitted := self._labels[key]) or make_key(fitted) == make_key(label)
