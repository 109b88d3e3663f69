"""From the input options to a dataset: listing, matching labels to classes, and hashing."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fewshift.data.answers import (
    BIASED_SAMPLE,
    apply_reviews,
    find_skipped_paths,
    is_biased_sample,
    select_labeled_rows,
)
from fewshift.data.columns import Columns
from fewshift.data.dataset import Dataset, Example, make_sets
from fewshift.data.earlier import EarlierInputs
from fewshift.data.findings import Finding
from fewshift.data.images import (
    InputImage,
    assign_levels,
    cache_spans,
    measure_image_levels,
    scan_images,
)
from fewshift.data.levels import LevelOverrides, Levels
from fewshift.data.listing import Lister
from fewshift.data.names import ANOMALY, LabelSpace, make_key
from fewshift.data.readers.predictions import is_prediction_table, shows_edits
from fewshift.data.rows import (
    HELD_OUT,
    NEW_CLASS,
    Listing,
    Row,
)
from fewshift.data.stored_options import get_columns, get_renamed_classes
from fewshift.options.inputs import ROLES, InputOptions, Role
from fewshift.utils.errors import InputError, format_count, suggest_spelling
from fewshift.utils.progress import log

Listings = dict[Role, list[Listing]]


class _Entry(NamedTuple):
    row: Row
    label: int | None
    domain: int


def make_lister(options: InputOptions) -> Lister:
    return Lister.from_options(options, [s for role in ROLES for s in options.get_sources(role)])


def read_dataset(
    options: InputOptions,
    answers: Listing | None = None,
    earlier: EarlierInputs | None = None,
    normal_class: str | None = None,
) -> Dataset:
    """List and hash every image. `answers` is one more listing of --labeled, from the app.

    Labels are matched before the images are scanned, so that a misspelling fails quickly.
    """
    earlier = earlier or EarlierInputs()
    stored_paths = {digest: image.name for digest, image in earlier.images.items()}
    lister = replace(make_lister(options), stored_paths=stored_paths)
    listings = {role: _list_role(options, role, lister) for role in ROLES}
    listings["labeled"] += [answers] if answers else []
    old = Listing("", [])
    if options.old_predictions:
        old = lister.read(options.old_predictions, labeled=True, scope=options.unlabeled)
    every = [*(listing for role in ROLES for listing in listings[role]), old]
    inherited = get_columns(earlier.parent_settings)
    requested = Columns(*(None if name in inherited else name for name in lister.columns))
    requested.require_present(listing.header for listing in every)
    findings = [finding for listing in every for finding in listing.findings]
    findings += _check_prediction_tables(listings, fatal=bool(options.parent))
    groups = _collect_groups(every)
    if not answers:  # the app may have changed every label that --rename names
        _require_renamed_labels(options, every, earlier)
    new_classes = {row.label for each in every for row in each.rows if row.note == NEW_CLASS}
    listings["labeled"] = apply_reviews(listings["labeled"])
    withdrawn = [row for each in listings["labeled"] for row in each.rows if row.withdraws_label]
    findings += _move_held_out_rows(listings, options, lister)

    label_space = _build_label_space(options, listings, old, earlier, new_classes, normal_class)
    entries = {role: _match_labels(role, listings[role], label_space, earlier) for role in ROLES}
    old_rows = label_space.clear_unlabeled_marks(old.rows)
    old_labels = dict(zip(old.paths, label_space.get_indices(old_rows, old.origin), strict=True))
    # These are target images even if --unlabeled lacks them.
    implied = dict.fromkeys(old_labels, "") | {row.path: row.digest for row in withdrawn}
    for path in sorted(implied.keys() - {entry.row.path for entry in entries["unlabeled"]}):
        entries["unlabeled"].append(_Entry(Row(path, digest=implied[path]), None, 0))

    sets = make_sets({})
    for role in ROLES:
        scanned = iter(
            scan_images([e.row.path for e in entries[role] if e.row.digest not in stored_paths])
        )
        for row, label, domain in entries[role]:
            stored = earlier.images.get(row.digest)
            image = replace(stored, source=row.path) if stored else next(scanned)
            sets[role].append(Example(image, label, groups.get(row.path, ""), row.picked, domain))
    dataset = Dataset(label_space, sets, findings)
    given_levels = LevelOverrides(options.black_level, options.white_level)
    parent_levels = earlier.datasets[0].levels if options.parent else {}
    dataset = replace(
        dataset,
        levels=_assign_levels(dataset, given_levels, parent_levels),
        old_labels={
            image.digest: label
            for image in dataset.get_images("unlabeled")
            if (label := old_labels.get(image.name)) is not None and label != label_space.none_index
        },
        skipped=find_skipped_paths(listings["labeled"]),
        skipped_in_test=find_skipped_paths(listings["test"]),
    )
    return earlier.merge_into(dataset, {row.digest for row in withdrawn})


def _check_prediction_tables(listings: Listings, fatal: bool) -> Iterator[Finding]:
    for listing in (each for role in ROLES if role != "unlabeled" for each in listings[role]):
        if is_prediction_table(listing.header) and not shows_edits(listing.header):
            message = (
                f"{listing.origin} is a table of predictions without a `predicted` column, so the "
                "model's own predictions would count as labels. Add a column `checked`, with yes "
                "in each row that you changed or verified"
            )
            yield Finding("predictions_as_labels", message, fatal=fatal)


def _require_renamed_labels(
    options: InputOptions, listings: list[Listing], earlier: EarlierInputs
) -> None:
    used = {row.label for listing in listings for row in listing.rows}
    used |= {*earlier.classes, *get_renamed_classes(earlier.parent_settings)}
    for name in options.rename:
        if make_key(name) not in map(make_key, used):
            hint = suggest_spelling(name, used)
            raise InputError(f"--rename: no image is labelled {name!r}.{hint}")


def _list_role(options: InputOptions, role: Role, lister: Lister) -> list[Listing]:
    scope = options.unlabeled if role == "labeled" else ()
    sources = options.get_sources(role)
    return [lister.read(source, labeled=role != "unlabeled", scope=scope) for source in sources]


def _move_held_out_rows(listings: Listings, options: InputOptions, lister: Lister) -> list[Finding]:
    """Move the app's random sample from --labeled to --test, if it was drawn from this target."""
    target, findings = lister.index_images(options.unlabeled), []
    for index, listing in enumerate(listings["labeled"]):
        held_out = [row for row in listing.rows if row.picked == HELD_OUT]
        foreign = {
            r.path
            for r in held_out
            if options.unlabeled
            and r.digest not in lister.stored_paths
            and not target.find_content(r.path)
        }
        if sample := [row for row in held_out if row.path not in foreign]:
            listings["test"].append(replace(listing, rows=sample))
        training = [row for row in listing.rows if row.picked != HELD_OUT]
        listings["labeled"][index] = replace(listing, rows=training)
        if foreign:
            message = (
                f"{listing.origin}: left out {format_count(len(foreign), 'held-out label')}, "
                "whose images are not in --unlabeled and so cannot measure this target"
            )
            findings.append(Finding("foreign_sample", message, sorted(foreign)))
    return findings


def _build_label_space(
    options: InputOptions,
    listings: Listings,
    old: Listing,
    earlier: EarlierInputs,
    new_classes: set[str],
    normal_class: str | None,
) -> LabelSpace:
    """The source and earlier runs define the classes. Without either, the target's labels do.

    A row that declares one of `new_classes` may have been replaced by a review since.
    """
    defining = listings["source"] or ([] if earlier.classes else [*listings["labeled"], old])
    origin = ", ".join(listing.origin for listing in defining if listing.origin) or "--rename"
    rows = [row for listing in defining for row in listing.rows if row.label]
    if not (rows or earlier.classes):
        raise InputError(f"{origin}: every label is empty.")
    every_row = [row for role in ROLES for listing in listings[role] for row in listing.rows]
    declared = [row.label for row in every_row if row.label and row.label in new_classes]
    declared += [*options.new_class, *earlier.classes]
    label_space = LabelSpace.from_rows(rows, origin, declared, options.rename, normal_class)
    if not normal_class:
        return label_space
    # Beside a source of only the normal class, the target's labels name the defects.
    labels = {row.label for listing in listings["labeled"] for row in listing.rows}
    declared += [*label_space.find_defect_names(labels), *labels & {ANOMALY}]
    label_space = LabelSpace.from_rows(rows, origin, declared, options.rename, normal_class)
    return label_space.merge_into_anomaly(row.label for row in every_row + old.rows)


def _collect_groups(listings: Iterable[Listing]) -> dict[str, str]:
    """Return the group by path. A row with no label gives its image a group too."""
    groups: dict[str, str] = {}
    for row in (row for listing in listings for row in listing.rows if row.group):
        if (first := groups.setdefault(row.path, row.group)) != row.group:
            raise InputError(
                f"{row.path} is in the group {first!r} in one file, and in {row.group!r} in "
                "another. Keep one of them."
            )
    return groups


def _match_labels(
    role: Role, listings: list[Listing], label_space: LabelSpace, earlier: EarlierInputs
) -> list[_Entry]:
    """Concatenate the listings of one role. A path may recur, but only with the same label."""
    entries: dict[str, _Entry] = {}
    for index, listing in enumerate(listings):
        rows = listing.rows
        if role != "unlabeled":
            rows = select_labeled_rows(listing, label_space, allow_empty=role == "labeled")
        if role == "test" and is_biased_sample(rows):
            log.warning("%s: %s", listing.origin, BIASED_SAMPLE)
        for row, label in zip(rows, label_space.get_indices(rows, listing.origin), strict=True):
            key = row.digest if row.digest in earlier.images else row.path  # paths get reused
            first = entries.setdefault(key, _Entry(row, label, index * (role == "source")))
            if first.label != label:
                raise InputError(
                    f"{listing.origin} labels {row.path} {row.label!r}, and an earlier --{role} "
                    f"has {first.row.label!r}. Keep one of them."
                )
    return list(entries.values())


def _assign_levels(dataset: Dataset, given: LevelOverrides, parent_levels: Levels) -> Levels:
    """Measure each domain separately, without the test set. Returns the target's levels."""
    source, test = dataset.get_images("source"), dataset.get_images("test")
    target = dataset.get_images("labeled", "unlabeled", "validation")
    cache_spans(source + target + test)
    pooled = measure_image_levels(source + target, given)
    for images in _split_domains(dataset.sets["source"]):
        assign_levels(images, pooled | measure_image_levels(images, given))
    measured = pooled | measure_image_levels(target, given)
    # New target images must be scaled like the stored ones, unless the user gives other levels.
    target_levels = (
        measured | parent_levels if given == LevelOverrides() else parent_levels | measured
    )
    assign_levels(target, target_levels)
    assign_levels(test, measure_image_levels(test, given) | target_levels)
    return target_levels


def _split_domains(examples: list[Example]) -> Iterator[list[InputImage]]:
    for domain in {example.domain for example in examples}:
        yield [example.image for example in examples if example.domain == domain]
