"""Copying a model without the private data of its run."""

from pathlib import Path, PurePath
from typing import Any

from fewshift.model.decision_rule import remove_rejection
from fewshift.model.fingerprints import USES, Fingerprints
from fewshift.model.model import Model
from fewshift.model.run_directory import RunDirectory
from fewshift.model.saving import save_model
from fewshift.options.encoder import is_weights_file
from fewshift.options.settings import FIELDS, PATH_OPTIONS
from fewshift.utils.errors import InputError


def write_stripped_model(model: Model, out: Path, always_answer: bool) -> Model:
    """Write only the model's two files, without paths and fingerprints, and return that model."""
    # Other files there, such as labels.csv, would be shared along with the model.
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} exists and is not an empty directory. Choose another name.")
    head, rule = model.head, model.rule
    if is_changed := always_answer and bool(rule.known or rule.learnt_none):
        head, rule = remove_rejection(head, rule)
    stripped = Model(
        model.classes,
        model.encoder,
        head,
        rule,
        model.levels,
        {use: Fingerprints.from_examples([]) for use in USES},
        {name: _strip_option(name, value) for name, value in model.settings.items()},
        {},
        model.provenance,
        patches=model.patches,
    )
    if is_changed:  # its decisions differ, so it needs an id of its own
        changes = {"id": stripped.compute_id(), "parent": model.id}
        stripped.provenance = model.provenance.model_copy(update=changes)
    with RunDirectory.lock(out) as directory:
        save_model(stripped, directory, overwrite=False)
    return stripped


def _strip_option(name: str, value: Any) -> Any:
    if name in PATH_OPTIONS:
        return FIELDS[name].default
    if isinstance(value, list):
        return [_strip_option(name, item) for item in value]
    is_file = name == "method" or (name == "backbone" and is_weights_file(value))
    return PurePath(str(value).replace("\\", "/")).name if is_file else value
