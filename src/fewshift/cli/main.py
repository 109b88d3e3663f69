"""The `fewshift` command."""

import atexit
import errno
import gc
import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import fewshift
from fewshift.cli import benchmark, display, service
from fewshift.cli.display import format_fit_summary, print_text
from fewshift.cli.options import (
    Device,
    Directory,
    Images,
    JsonFlag,
    Precision,
    StrictCommand,
    add_option_flags,
)
from fewshift.options.inputs import ReadingOptions
from fewshift.options.loading import load_reading_options, load_settings
from fewshift.options.settings import FIELDS
from fewshift.utils.errors import FewshiftError, InputError, format_count
from fewshift.utils.files import DISK_FULL_ERRNOS, translate_write_errors
from fewshift.utils.processes import distributed, get_process_group
from fewshift.utils.progress import escape_control_characters, suppress_progress

app = typer.Typer(
    help="Adapt an image classifier to a new domain from a few labelled images.",
    epilog="IMAGES is a directory, a table with path and label columns, or a split list.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.add_typer(benchmark.app, name="benchmark")


@app.command("demo", cls=StrictCommand)
def run_demo_command(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the images and the model.")] = Path(
        "fewshift-demo"
    ),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace any model there.")
    ] = False,
) -> None:
    """Adapt from printed digits to handwritten ones. Needs no data."""
    from fewshift.cli.demo import run_demo

    run_demo(out, overwrite)


@app.command("fit", cls=StrictCommand)
@add_option_flags(FIELDS)
def run_fit_command(**options: Any) -> None:
    """Train a classifier for the target domain."""
    from fewshift.workflow.fit import run_fit

    if (settings := load_settings(options)).run.out is None:
        raise InputError("--out is required: the directory for the model.")
    print_text(format_fit_summary(run_fit(settings), settings.run.out))


app.command("update", cls=StrictCommand)(service.run_update_command)


@app.command("label", cls=StrictCommand)
def run_label_command(
    directory: Directory,
    port: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, max=65535, help="Default: any that is free.", show_default=False
        ),
    ] = 0,
    browser: Annotated[bool, typer.Option(help="Open it, besides printing its address.")] = True,
    device: Device = "auto",
) -> None:
    """Label images in the browser while the model learns."""
    from fewshift.app.launch import run_app

    def print_summary(model: "fewshift.Model") -> None:
        print_text(format_fit_summary(model, directory))

    run_app(directory := directory.expanduser(), port, browser, device, print_summary)


@app.command("predict", cls=StrictCommand)
@add_option_flags(ReadingOptions.model_fields.keys() - {"label_column", "group_column"})
def run_predict_command(
    directory: Directory,
    images: Images,
    out: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Default: stdout.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace any file.")] = False,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="Give the K likeliest.")] = 1,
    always_answer: Annotated[
        bool, typer.Option("--always-answer", help="Never say (none).")
    ] = False,
    copy_to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the images into a directory per class.")
    ] = None,
    heatmaps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw the evidence over each image there.")
    ] = None,
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Write counts and drift there.")
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    **reading_options: Any,
) -> None:
    """Label images with a saved model."""
    from fewshift.data.levels import LevelOverrides
    from fewshift.data.listing import Lister
    from fewshift.model.class_directories import ClassDirectoryWriter
    from fewshift.model.predictions import require_replaceable
    from fewshift.workflow import predict
    from fewshift.workflow.sheets import warn_of_unfitted_answers

    if not get_process_group().is_leader:
        out = copy_to = heatmaps = summary = None
    if summary:
        if out and out.resolve() == summary.resolve():
            raise InputError(f"--summary and --out are the same file, {out}.")
        require_replaceable(summary, Path(images), overwrite, "--summary")
    options = load_reading_options(reading_options)
    paths = [row.path for row in Lister.from_options(options).read_rows(images, labeled=False)]
    copies = copy_to and ClassDirectoryWriter(copy_to, Path(images), "--copy-to")
    overlays = heatmaps and ClassDirectoryWriter(heatmaps, Path(images), "--heatmaps")
    with predict.open_predictions_file(out, Path(images), overwrite) as file:
        model = fewshift.load(directory, device, precision)
        warn_of_unfitted_answers(model)
        writers = [predict.create_copy_writer(copies)] if copies else []
        writers += [predict.create_heatmap_writer(overlays, model)] if overlays else []
        scanned_images = model.scan_images(
            paths, LevelOverrides(options.black_level, options.white_level)
        )
        totals = predict.write_predictions(
            model, scanned_images, images, file, top, always_answer, writers
        )
    if summary:
        predict.write_summary(summary, totals)
    if out and out.is_file():
        print_text(f"Wrote {format_count(len(paths), 'prediction')} to {out}.")


@app.command("evaluate", cls=StrictCommand)
@add_option_flags(ReadingOptions.model_fields)
def run_evaluate_command(
    directory: Directory,
    images: Images,
    output_json: JsonFlag = False,
    compare: Annotated[
        Path | None,
        typer.Option(metavar="RUN|FILE.csv", help="Another run, or a model's labels for them."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write the scores as a page too.")
    ] = None,
    thumbnails: Annotated[bool, typer.Option(help="Show its mistakes in that page.")] = True,
    heatmaps: Annotated[bool, typer.Option("--heatmaps", help="Add their heat maps.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
    **reading_options: Any,
) -> None:
    """Score a saved model on labelled images."""
    from fewshift.workflow.evaluate import run_evaluation

    model = fewshift.load(directory, device, precision)
    report = report if get_process_group().is_leader else None
    result = run_evaluation(model, images, reading_options, compare, report, thumbnails, heatmaps)
    print_text(
        json.dumps(result.to_dict(), indent=2) if output_json else display.format_evaluation(result)
    )


@app.command("suggest", cls=StrictCommand)
@add_option_flags(ReadingOptions.model_fields.keys() - {"label_column"})
def run_suggest_command(
    directory: Directory,
    count: Annotated[int, typer.Option(metavar="N", help="How many images to pick.")],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="A page is written beside it.")],
    random: Annotated[bool, typer.Option("--random", help="A fair sample, to test on.")] = False,
    images: Annotated[
        str | None, typer.Option("--images", metavar="IMAGES", help="Default: fit's --unlabeled.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides the random sample.")] = 0,
    device: Device = "auto",
    **reading_options: Any,
) -> None:
    """Pick images worth labelling, for a page that needs no Python."""
    from fewshift.data.listing import Lister
    from fewshift.ui.commands import describe_sheet_usage
    from fewshift.workflow.sheets import list_unfitted_files

    model = fewshift.load(directory, device)
    sheet_path = out if get_process_group().is_leader else None
    paths = fewshift.suggest(
        model, count, sheet_path, random=random, images=images, seed=seed, **reading_options
    )
    print_text(f"Picked {format_count(len(paths), 'image')}.")
    print_text(f"Label them in {out.with_suffix('.html')} and save as {out}, or fill in that file.")
    unfitted_files = list_unfitted_files(
        model, Lister.from_options(load_reading_options(reading_options))
    )
    print_text(describe_sheet_usage(model, directory, out, random, unfitted_files))


@app.command("export", cls=StrictCommand)
def run_export_command(
    directory: Directory,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace any file.")] = False,
    precision: Annotated[
        str, typer.Option(metavar="P", help="float32, int8, or auto for the model's own.")
    ] = "auto",
) -> None:
    """Write a saved model as one checked ONNX file."""
    from fewshift.model.export import resolve_export_precision
    from fewshift.workflow.sheets import warn_of_unfitted_answers

    warn_of_unfitted_answers(model := fewshift.load(directory, "cpu"))
    max_error = fewshift.export(model, out, overwrite, precision)
    precision = resolve_export_precision(model, precision.lower())
    saved_precisions = {encoder.description.precision for encoder in model.encoder.components}
    flag = "" if saved_precisions == {precision} else f" --precision {precision}"
    print_text(
        f"Wrote {out} in {precision}. Its probabilities were within {max_error:.0e} of those of "
        f"`predict{flag}`."
    )


@app.command("check", cls=StrictCommand)
@add_option_flags(
    FIELDS.keys()
    - {"out", "resume", "overwrite", "compare", "thumbnails", "heatmaps", "tensorboard"}
)
def run_check_command(output_json: JsonFlag = False, **options: Any) -> None:
    """Look for problems in the images, and time a fit."""
    result = fewshift.check(**options)
    print_text(json.dumps(result, indent=2) if output_json else display.format_check(result))
    if not result["ok"]:
        raise InputError("fit would stop on these images.")


app.command("info", cls=StrictCommand)(service.run_info_command)
app.command("strip", cls=StrictCommand)(service.run_strip_command)


@app.command("cache", cls=StrictCommand)
def run_cache_command(
    clear: Annotated[bool, typer.Option("--clear", help="Empty it.")] = False,
) -> None:
    """Show where the cache is and how large, or clear it."""
    from fewshift.utils import cache

    entry_count, byte_count = cache.measure_usage()
    usage_text = f"{format_count(entry_count, 'entry', 'entries')}, {byte_count / 1e6:,.1f} MB"
    if clear:
        cache.clear_cache()
    print_text(f"{'Cleared ' if clear else ''}{cache.get_entry_directory()}: {usage_text}.")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"fewshift {version('fewshift')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@contextmanager
def _join_process_group() -> Iterator[None]:
    """Enter distributed mode, and suppress stdout, progress and warnings on ranks other than 0."""
    with distributed(), ExitStack() as stack:
        if not get_process_group().is_leader:
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
            stack.enter_context(suppress_progress())
            logging.getLogger("fewshift").setLevel(logging.ERROR)
        yield


def _run_app() -> None:
    """Run the CLI. Other writes translate their errors, so a disk-full error here is stdout's."""
    try:
        try:
            app(prog_name="fewshift")
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, *DISK_FULL_ERRNOS):
            raise
        # Redirect stdout, or the interpreter's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            sys.exit(1)
        with translate_write_errors("the standard output", "redirect it to another path"):
            raise


def main() -> None:
    atexit.register(gc.freeze)  # skips the last garbage collection, a twentieth of a short command
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Class and file names may contain any Unicode character, regardless of the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    logging.getLogger("fewshift").addHandler(display.WarningHandler())
    try:
        with _join_process_group() if "TORCHELASTIC_RUN_ID" in os.environ else nullcontext():
            _run_app()
    except FewshiftError as error:
        print(escape_control_characters(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
