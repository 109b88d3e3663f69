"""The Python interface, which the command line wraps.

Each function imports its dependencies lazily, so that `load` and `predict` start quickly.
"""

from pathlib import Path
from typing import Any

from fewshift.model.model import Model
from fewshift.utils.errors import translate_memory_errors
from fewshift.utils.files import PathLike
from fewshift.utils.progress import Callback, suppress_progress


def fit(source: Any = None, *, callback: Callback | None = None, **options: Any) -> Model:
    """Train a classifier for the target domain.

    Parameters
    ----------
    source
        Labelled source images: a directory, a table, a data frame, the directory of an
        earlier run, or a list of these.
    callback
        Called during training with an object that has `step`, `steps` and `values`.
    **options
        The options of `fewshift fit`, with underscores for hyphens. `labeled`, `unlabeled`,
        `validation` and `test` take what `source` does. `backbone` may also be a
        `torch.nn.Module` or a list of backbones, and `method` a class. With `out`, the run is
        saved there.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If an option or a file cannot be used.
    FewshiftError
        If training diverges, or memory or disk space runs out.
    """
    from fewshift.options.loading import load_settings
    from fewshift.workflow.fit import run_fit

    return run_fit(load_settings({"source": source, **options}), callback)


def update_model(
    run: Model | PathLike, *, callback: Callback | None = None, **options: Any
) -> Model:
    """Refit on everything that a run was fitted on, and on new images and labels.

    The run's own image files need not exist, and the run is not changed.

    Parameters
    ----------
    run
        A run directory or a model, of the default method without `tune`.
    callback
        As for `fit`.
    **options
        As for `fit`. Images are added to the run's, and any other option defaults to the run's.

    Returns
    -------
    Model
        Its `metrics["parent_comparison"]` says whether it is better than `run`.

    Raises
    ------
    InputError
        If an option or a file cannot be used, or the update would need the old images' pixels.
    FewshiftError
        If memory or disk space runs out.
    """
    from fewshift.workflow.fit import run_fit
    from fewshift.workflow.update import load_update_settings, open_run_directory

    with open_run_directory(run) as directory:
        return run_fit(load_update_settings(directory, options), callback)


def load(directory: PathLike, device: str = "auto", precision: str = "auto") -> Model:
    """Open a saved model. This needs no network, and runs no code from the directory.

    Parameters
    ----------
    directory
        The `out` of `fit`, or the argument of `Model.save`.
    device
        "auto", "cpu", "cuda", "cuda:N" or "mps".
    precision
        "float32", "bfloat16", "int8", or "auto" for the model's own if the device supports it.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If the model is missing, damaged or of a newer format.
    """
    return Model.load(Path(directory).expanduser(), device, precision)


def evaluate(
    model: Model,
    images: Any,
    root: PathLike | None = None,
    white_level: float | None = None,
    *,
    compare: Any = None,
    report: PathLike | None = None,
    thumbnails: bool = True,
    heatmaps: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Score a model on labelled images.

    Parameters
    ----------
    model
        The model to score.
    images
        A directory of class directories, a table or a data frame.
    root
        The base of the table's relative paths.
    white_level
        The value of white in images of more than 8 bits.
    compare
        Another model or run directory, or a table or data frame with a model's predictions.
    report
        An HTML file to write the scores to.
    thumbnails
        Show the misclassified images in `report`.
    heatmaps
        Add their heat maps. A model with a `normal_class` always has them.
    **reading
        `path_column`, `label_column`, `group_column` and `black_level`, as for `fit`.

    Returns
    -------
    dict
        What `fewshift evaluate --json` prints.

    Raises
    ------
    InputError
        If a label looks like a misspelt class, no label names a class, or too many images
        cannot be read.
    """
    from fewshift.workflow.evaluate import run_evaluation

    reading |= {"root": root, "white_level": white_level}
    return run_evaluation(model, images, reading, compare, report, thumbnails, heatmaps).to_dict()


def export(model: Model, out: PathLike, overwrite: bool = False, precision: str = "auto") -> float:
    """Write a model as one ONNX file, after checking it against `predict`.

    Parameters
    ----------
    model
        The model to export.
    out
        The file to write.
    overwrite
        Replace an existing file.
    precision
        "float32", "int8", or "auto" for the model's own. bfloat16 is exported as float32.

    Returns
    -------
    float
        The largest difference of a probability from that of `predict` at the same precision.

    Raises
    ------
    InputError
        If `out` exists, or the backbone does not support `precision`.
    FewshiftError
        If the difference exceeds 0.001. Nothing is written.
    """
    from fewshift.model.export import export_model

    return export_model(model, Path(out).expanduser(), overwrite, precision.lower())


def strip_model(model: Model, out: PathLike, always_answer: bool = False) -> Model:
    """Write a copy of a model for sharing, without thumbnails, paths, digests or stored features.

    Parameters
    ----------
    model
        The model to copy. Its own directory is not changed.
    out
        A new or empty directory.
    always_answer
        Also remove the reference features of the outlier detector. The copy then gives outliers
        a class, and has a new id.

    Returns
    -------
    Model
        The copy, which can predict and be exported, but cannot be updated.

    Raises
    ------
    InputError
        If `out` is not empty, or cannot be written.
    """
    from fewshift.model.stripping import write_stripped_model

    return write_stripped_model(model, Path(out).expanduser(), always_answer)


def check(source: Any = None, **options: Any) -> dict[str, Any]:
    """Inspect the inputs of a `fit`, and estimate its duration.

    Parameters
    ----------
    source
        As for `fit`.
    **options
        As for `fit`.

    Returns
    -------
    dict
        What `fewshift check --json` prints. `ok` is False if the images would stop `fit`.

    Raises
    ------
    InputError
        If an option is invalid, or a list of images cannot be read.
    """
    from fewshift.options.loading import load_settings
    from fewshift.workflow.check import run_check

    settings = load_settings({"source": source, **options})
    with suppress_progress(settings.run.quiet), translate_memory_errors():
        return run_check(settings)
