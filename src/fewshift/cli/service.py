"""The commands that maintain a deployed model."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import fewshift
from fewshift.cli.display import format_fit_summary, print_text
from fewshift.cli.options import Directory, JsonFlag, add_option_flags
from fewshift.cli.service_display import format_info
from fewshift.options.inputs import InputOptions
from fewshift.options.run import RunOptions
from fewshift.utils.errors import InputError

_UPDATE_OPTIONS = {
    *InputOptions.model_fields.keys() - {"parent"},
    *RunOptions.model_fields,
    *("always_answer", "min_precision", "min_recall", "method_options", "device", "precision"),
    # These need pixels. They are accepted so that the error can say so.
    *("tune", "method", "backbone", "image_size", "normal_class"),
}


@add_option_flags(_UPDATE_OPTIONS)
def run_update_command(directory: Directory, **options: Any) -> None:
    """Refit a run with new images and labels. Its own images are not needed."""
    from fewshift.workflow.fit import run_fit
    from fewshift.workflow.update import load_update_settings

    if (settings := load_update_settings(directory.expanduser(), options)).run.out is None:
        raise InputError("--out is required: the directory for the updated model.")
    print_text(format_fit_summary(run_fit(settings), settings.run.out))


def run_info_command(directory: Directory, output_json: JsonFlag = False) -> None:
    """Show a model's id, origin and inputs."""
    from fewshift.model.format import DESCRIPTION_FILE, read_document
    from fewshift.model.provenance import build_info, read_provenance

    document = read_document(directory := directory.expanduser())
    provenance = read_provenance(document, directory / DESCRIPTION_FILE)
    info = build_info(provenance, document.get("classes"), document.get("settings"))
    print_text(json.dumps(info, indent=2) if output_json else format_info(info))


def run_strip_command(
    directory: Directory,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory for the copy.")],
    always_answer: Annotated[
        bool,
        typer.Option("--always-answer", help="Also remove the features that detect outliers."),
    ] = False,
) -> None:
    """Copy a model without thumbnails, paths or stored features."""
    from fewshift.workflow.sheets import warn_of_unfitted_answers

    warn_of_unfitted_answers(model := fewshift.load(directory, "cpu"))
    stripped = fewshift.strip_model(model, out, always_answer)
    print_text(f"Wrote {stripped.id} to {out}.")
    if stripped.rule.known:
        print_text(
            f"It keeps the features of {len(stripped.rule.known.proper):,} images, to detect "
            "outliers. --always-answer removes them, and outliers then get a class."
        )
