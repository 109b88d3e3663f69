"""`record.json`: the inputs and results of a run, which later commands depend on.

`metrics.json` and `predictions.csv` are views of it for users, who may edit or delete them.
"""

import json
import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from fewshift.model.results import Result, RunResults
from fewshift.options.frames import InMemoryTable
from fewshift.options.inputs import Role

Status = Literal["used", "excluded", "unreadable", "skipped"]


class ImageRecord(NamedTuple):
    path: str
    role: Role
    status: Status = "used"
    digest: str = ""  # empty in a run of model format 4 or earlier
    label: str | None = None
    group: str = ""
    picked: str = ""
    domain: int = 0
    old_label: str | None = None  # from --old-predictions
    held_out: str | None = None  # the prediction of a model that was fitted without its label


class RunRecord(Result):
    images: list[ImageRecord]
    results: RunResults | None  # None for a run of model format 4 or earlier, which has instead
    imported_metrics: dict[str, Any] = {}  # the content of its metrics.json
    tables: list[InMemoryTable] = []  # the inputs that were data frames
    working_directory: str | None = None  # the base of relative paths in the settings
    thumbnails: bool = False
    heatmaps: bool = False
    # Whether the app added labels.csv itself, in which case only the target's rows count.
    app_added_labels: bool = False
    # Set when the run is saved.
    directory: str | None = None
    predictions_sha256: str | None = None
    weights_sha256: str | None = None
    features_sha256: str | None = None

    def list_paths(self, *roles: Role, status: Iterable[Status] = ("used",)) -> list[str]:
        matches = (i.path for i in self.images if i.role in roles and i.status in status)
        return list(dict.fromkeys(matches))

    @property
    def groups(self) -> dict[str, str]:
        """The group of each target image that has one, by path."""
        return {i.path: i.group for i in self.images if i.group and i.role != "source"}

    def to_metrics(self) -> dict[str, Any]:
        """Return the content of `metrics.json`."""
        if self.results is None:
            return self.imported_metrics
        metrics = self.results.to_dict() | {
            "labeled_paths": self.list_paths("labeled"),
            "scored_paths": self.list_paths("validation", "test"),
            "untold_paths": sorted(self.list_paths("labeled", "test", status=["skipped"])),
            "groups": self.groups,
            "working_directory": self.working_directory,
            "thumbnails": self.thumbnails,
        }
        if self.directory:
            metrics |= {"predictions_sha256": self.predictions_sha256, "saved_in": self.directory}
        return dict(json.loads(json.dumps(metrics)))  # tuples become lists, as in the file

    def relocate_path(self, path: str, directory: str) -> str:
        """Return the path of a file that may have moved with the run, now in `directory`."""
        if self.directory in (None, directory) or not (path and self.directory):
            return path
        if os.path.splitdrive(path)[0] != os.path.splitdrive(self.directory)[0]:
            return path
        moved = os.path.normpath(os.path.join(directory, os.path.relpath(path, self.directory)))
        return moved if os.path.exists(moved) else path

    def relocate_images(self, directory: str) -> "RunRecord":
        images = [i._replace(path=self.relocate_path(i.path, directory)) for i in self.images]
        return self.model_copy(update={"images": images})
