"""The identity of a run, which decides whether `--resume` may continue in a directory."""

from typing import Any

from fewshift.data.dataset import Dataset
from fewshift.features.store import ImageStore
from fewshift.model.format import read_document
from fewshift.model.run_directory import RunDirectory, read_checkpoint_metadata
from fewshift.options.fields import format_flag
from fewshift.options.presets import LEARNERS
from fewshift.options.run import RunOptions
from fewshift.options.settings import PATH_OPTIONS, Settings
from fewshift.utils.errors import InputError
from fewshift.utils.processes import get_process_group
from fewshift.utils.progress import log
from fewshift.workflow.learner import TRAINING_VERSION, Learner

_OPTION_NAMES = {"processes": "the number of processes"}
_CONTENT_NAMES = {"backbone": "weights", "method": "code"}


def build_identity(
    settings: Settings, dataset: Dataset, learner: Learner, store: ImageStore
) -> dict[str, Any]:
    """Return all that determines a run's result. Files count by content, not by path."""
    options = {k: v for k, v in settings.to_dict().items() if k not in PATH_OPTIONS}
    # The first backbone counts by its weights. The others' names include their image sizes.
    options["backbone"] = settings.encoder.backbone_names[1:] or None
    if options["method"] not in LEARNERS:
        options["method"] = learner.title
    # In frozen mode, the model does not depend on the number of processes.
    options["processes"] = get_process_group().count if options["mode"] == "finetune" else 1
    digests = [encoder.description.weights_digest[:16] for encoder in store.encoder.components]
    contents = {"backbone": " ".join(digests), **dataset.hash_sets()}
    contents["method"] = learner.hash_code() or ""
    return {"training_version": TRAINING_VERSION, "options": options, "contents": contents}


def is_already_finished(
    directory: RunDirectory, identity: dict[str, Any], options: RunOptions
) -> bool:
    """With --resume, whether `directory` holds this run's result. Another run is an error."""
    if not options.resume:
        return False
    if directory.checkpoint.exists():
        changes = _list_changes(
            read_checkpoint_metadata(directory.checkpoint, "identity"), identity
        )
    elif directory.is_finished:
        changes = _list_changes(read_document(directory.path).get("identity"), identity)
        if not changes and directory.read_record():  # a missing record is restored by a rerun
            log.warning("%s already holds the finished run.", directory.path)
            return True
        if options.overwrite:
            return False
    else:
        return False
    if changes:
        raise InputError(
            f"Cannot resume {directory.path}: {'; '.join(changes)}. "
            "Undo that, or start again with --overwrite in place of --resume."
        )
    return False


def _list_changes(stored: Any, current: dict[str, Any]) -> list[str]:
    if not isinstance(stored, dict) or stored.get("training_version") != TRAINING_VERSION:
        return ["fewshift's own training code has changed since that run"]
    if not all(isinstance(stored.get(part), dict) for part in ("options", "contents")):
        return ["its record of that run is damaged"]
    old, new = stored["options"], current["options"]
    changes = [
        f"{_OPTION_NAMES.get(name, format_flag(name))} was {old.get(name)} and is now {new[name]}"
        for name in new
        if old.get(name) != new[name]
    ]
    return changes + [
        f"the {_CONTENT_NAMES.get(name, 'images or labels')} of {format_flag(name)} changed"
        for name, digest in current["contents"].items()
        if stored["contents"].get(name) != digest
    ]
