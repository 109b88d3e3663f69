"""`suggest`: selecting the target images to label next, and writing their sheet."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewshift.data import checks
from fewshift.data.dataset import Example
from fewshift.data.findings import raise_if_fatal, report_findings
from fewshift.data.images import InputImage
from fewshift.data.levels import LevelOverrides
from fewshift.data.listing import Lister
from fewshift.data.rows import INFORMATIVE, RANDOM, Row
from fewshift.evaluation.acquisition import Pool
from fewshift.model.model import Model
from fewshift.options.inputs import ReadingOptions
from fewshift.options.loading import load_reading_options
from fewshift.ui.sheet import Sheet, require_blank_sheet
from fewshift.utils.arrays import Floats, Mask
from fewshift.utils.errors import InputError, format_count
from fewshift.utils.files import PathLike
from fewshift.utils.limits import MAX_SUGGESTIONS
from fewshift.utils.progress import log
from fewshift.workflow.sheets import read_answers, register_sheet


class _Candidates(NamedTuple):
    """Distinct images. Labelled ones are included so that their near-duplicates are known."""

    examples: list[Example]
    features: Floats
    labeled: Mask
    excluded: Mask


def suggest(
    model: Model,
    count: int,
    out: PathLike | None = None,
    *,
    random: bool = False,
    images: Any = None,
    seed: int = 0,
    **reading: Any,
) -> list[str]:
    """Select the target images that are most worth labelling.

    Parameters
    ----------
    model
        The model whose predictions guide the selection.
    count
        The number of images, from 1 to 2,000.
    out
        A CSV file to write, with a page beside it for filling it in.
    random
        Draw a random sample, for measuring accuracy.
    images
        A directory, table or data frame to select from. Default: the run's unlabelled images.
    seed
        Determines the random sample.
    **reading
        `root`, `path_column`, `group_column`, `black_level` and `white_level`, as for `fit`.

    Returns
    -------
    list of str
        The absolute paths of up to `count` images, none of which has an answer yet.

    Raises
    ------
    InputError
        If no image is left to select, or if writing `out` could lose labels.
    """
    if not 1 <= count <= MAX_SUGGESTIONS:
        raise InputError(f"--count should be from 1 to {MAX_SUGGESTIONS:,}; got {count}.")
    if seed < 0:
        raise InputError(f"--seed should be 0 or more; got {seed}.")
    file = Path(out).expanduser() if out else None
    if file:
        require_blank_sheet(file)
    candidates = _list_candidates(model, images, load_reading_options(reading))
    examples, features, labeled, excluded = candidates
    decisions = model.decide(features)
    pool = Pool.from_points(model.head.embed(features))
    if random:
        rows = pool.sample_uniformly(count, seed, labeled | excluded)
    else:
        rows = pool.select_informative(count, decisions, labeled, excluded)
    if not rows:
        raise InputError("Every one of these images, or a near-duplicate of it, has a label.")
    if len(rows) < count:
        log.warning("Only %d images are neither labelled nor near-duplicates.", len(rows))
    selected = [examples[row] for row in rows]
    if file:
        picked = RANDOM if random else INFORMATIVE
        Sheet(selected, decisions.probabilities[rows], model.classes, picked, file).write()
        register_sheet(model, file)
    return [example.image.name for example in selected]


def _list_candidates(model: Model, images: Any, reading: ReadingOptions) -> _Candidates:
    record, lister = model.get_relocated_record(), Lister.from_options(reading)
    if images is None:
        origin = "The unlabelled images of this run (if they moved, give --images)"
        listed = record.list_paths("unlabeled", status=["used", "excluded"])
        # An update also lists its ancestors' images, whose files may be deleted.
        rows = list(map(Row, [*filter(os.path.isfile, listed)] or listed))
    else:
        origin, rows = "--images", lister.read_rows(images, labeled=False)
    if not rows:
        raise InputError("This run lists no unlabelled images. Give them with --images.")
    given, scored = dict.fromkeys(row.path for row in rows), record.list_paths("validation", "test")
    paths = given | dict.fromkeys(filter(os.path.isfile, record.list_paths("labeled") + scored))
    scanned = model.scan_images(
        list(paths), LevelOverrides(reading.black_level, reading.white_level)
    )
    raise_if_fatal(checks.check_readable(scanned[: len(given)], origin))
    distinct = {image.key: image for image in reversed(scanned) if not image.error}
    ordered = [distinct[key] for key in sorted(distinct)]
    features = np.concatenate([batch for _, batch in model.encode_images(ordered)])
    report_findings(checks.check_readable(scanned[: len(given)], origin))
    features = features[[not image.error for image in ordered]]
    groups = record.groups | {row.path: row.group for row in rows if row.group}
    examples = [Example(i, None, groups.get(i.name, "")) for i in ordered if not i.error]

    answers = read_answers(model, Lister.from_options(reading, list(given))).values()
    answered = [row for rows in answers for row in rows]
    labeled_paths = {row.path for row in answered if row.label}
    excluded_paths = {row.path for row in answered if row.skipped}
    excluded_paths |= set(record.list_paths("labeled", "test", status=["skipped"]))
    fingerprints = model.fingerprints
    if not fingerprints["for_testing"].digests:  # format 2 has only the paths, which may have moved
        suffixes = {Path(path).parts[-2:] for path in scored}
        excluded_paths |= {path for path in given if suffixes and Path(path).parts[-2:] in suffixes}
    if images is None:
        excluded_paths |= _find_unknown_paths(model, scanned[: len(given)])

    def match_digests(paths: set[str], digests: set[str]) -> Mask:
        digests = digests | {image.digest for image in scanned if image.name in paths}
        return np.array([example.image.digest in digests for example in examples])

    labeled = match_digests(labeled_paths, fingerprints["with_labels"].digests)
    excluded = match_digests(excluded_paths, set())
    excluded |= [example.image.name not in given for example in examples]
    for held_out in (fingerprints["for_selection"], fingerprints["for_testing"]):
        excluded |= held_out.match_images(examples) | held_out.match_groups(examples)
    return _Candidates(examples, features, labeled, excluded)


def _find_unknown_paths(model: Model, images: list[InputImage]) -> set[str]:
    unknown = model.find_unknown_images(images)
    if len(unknown) == sum(not image.error for image in images):
        raise InputError(
            "The images that this run lists are not those it was fitted on. Give --images."
        )
    if unknown:
        count = format_count(len(unknown), "image")
        log.warning("Passed over %s that this run did not train on.", count)
    return {image.name for image in unknown}
