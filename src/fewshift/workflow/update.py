"""`fewshift update`: a `fit` that inherits the inputs and options of its parent."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fewshift.data.names import LabelSpace
from fewshift.data.stored_options import get_renamed_classes
from fewshift.model.model import Model
from fewshift.model.run_directory import RunDirectory
from fewshift.options.fields import format_flag, to_list
from fewshift.options.inputs import ReadingOptions
from fewshift.options.learner import LearnerOptions
from fewshift.options.loading import load_settings, parse_pairs
from fewshift.options.settings import Settings
from fewshift.utils.files import PathLike
from fewshift.workflow.earlier_runs import EarlierRun

# `root` is a path, and the inherited method must never be a file of code.
_INHERITED_OPTIONS = {
    *LearnerOptions.model_fields.keys() - {"method"},
    *ReadingOptions.model_fields.keys() - {"root"},
    *("source_per_class", "max_stored"),
}


def load_update_settings(directory: Path, options: Mapping[str, Any]) -> Settings:
    """Validate `options`. Those that are not given default to the run's in `directory`."""
    run = EarlierRun.read(directory)
    stored = run.description.identity.get("options")
    stored = stored if isinstance(stored, dict) else {}
    inherited = {name: stored[name] for name in _INHERITED_OPTIONS & stored.keys()}
    inherited["thumbnails"] = run.record.thumbnails
    given = {name: value for name, value in options.items() if value is not None}
    for name in ("method_options", "min_recall"):
        if name in given:
            flag = format_flag(name)
            given[name] = parse_pairs(inherited.get(name), flag) | parse_pairs(given[name], flag)
    # Later label files may still use an earlier name, unless that name is now a class.
    classes = LabelSpace([*run.description.classes, *map(str, to_list(given.get("new_class")))])
    renamed = parse_pairs(given.get("rename"), "--rename")
    given["rename"] = {
        old: renamed.get(new, new)
        for old, new in get_renamed_classes(stored).items()
        if classes.find_index(old) is None
    } | renamed
    return load_settings(given | {"parent": directory}, inherited)


@contextmanager
def open_run_directory(run: Model | PathLike) -> Iterator[Path]:
    """Yield the directory of `run`. A model that is not saved anywhere gets a temporary one."""
    if not isinstance(run, Model):
        yield Path(run).expanduser()
    elif (directory := run.run_directory) and _holds_model(directory, run):
        yield directory
    else:
        with TemporaryDirectory() as temporary:
            (duplicate := copy.copy(run)).render_report = None
            duplicate.save(temporary)
            yield Path(temporary)


def _holds_model(directory: Path, model: Model) -> bool:
    record = RunDirectory(directory).read_record()
    return bool(record and model.record and record.weights_sha256 == model.record.weights_sha256)
