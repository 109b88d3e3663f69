"""What the `picked` and `note` columns of label files mean for a run."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fewshift.data.columns import find_column
from fewshift.data.digests import hash_image_file
from fewshift.data.names import LabelSpace
from fewshift.data.rows import INFORMATIVE, PREDICTED, REVIEWED, SHOWN_WITH_PREDICTION, Listing, Row
from fewshift.utils.errors import InputError, format_count
from fewshift.utils.parallel import map_in_threads
from fewshift.utils.progress import log

BIASED_SAMPLE = (
    "these images were picked for being informative, so a score on them is not the target's. "
    "`suggest --random` draws a fair sample."
)


def apply_reviews(listings: list[Listing]) -> list[Listing]:
    """A reviewed row replaces every other row of its image, at any path."""
    rows = [row for listing in listings for row in listing.rows]
    if not (reviews := [row for row in rows if row.picked == REVIEWED]):
        return listings
    unhashed = [row.path for row in rows if not row.digest]
    digests = dict(zip(unhashed, map_in_threads(hash_image_file, unhashed), strict=True))

    def get_key(row: Row) -> str:
        return row.digest or digests[row.path] or row.path

    reviewed = set(map(get_key, reviews))
    return [
        replace(
            each, rows=[r for r in each.rows if r.picked == REVIEWED or get_key(r) not in reviewed]
        )
        for each in listings
    ]


def find_skipped_paths(listings: Sequence[Listing]) -> frozenset[str]:
    """A sheet with no `note` column shows a skipped image as an empty row above a labelled one."""
    skipped: set[str] = set()
    for listing in listings:
        skipped |= {row.path for row in listing.rows if row.skipped}
        if find_column(listing.header, "note") is None:
            last = max((index for index, row in enumerate(listing.rows) if row.label), default=0)
            skipped |= {row.path for row in listing.rows[:last] if row.picked}
    return frozenset(skipped - {r.path for listing in listings for r in listing.rows if r.label})


def select_labeled_rows(
    listing: Listing, label_space: LabelSpace, allow_empty: bool = False
) -> list[Row]:
    """Return the rows that have a label, and warn of those that have no answer yet."""
    rows = label_space.clear_unlabeled_marks([r for r in listing.rows if r.picked != PREDICTED])
    if predicted_count := len(listing.rows) - len(rows):
        message = (
            f"{listing.origin}: ignored {format_count(predicted_count, 'prediction')} that nobody "
            "changed. To confirm one as a label, put yes in its `checked` cell."
        )
        if not (allow_empty or any(row.label for row in rows)):
            raise InputError(message)
        log.warning("%s", message)
    if not (labeled := [row for row in rows if row.label]) and not allow_empty:
        raise InputError(f"{listing.origin}: every label is empty.")
    if unanswered_count := sum(not (row.answered or row.withdraws_label) for row in rows):
        count = format_count(unanswered_count, "row")
        log.warning("%s: passed over %s with no label yet.", listing.origin, count)
    return labeled


def is_biased_sample(rows: Iterable[Row]) -> bool:
    return any(row.picked in (INFORMATIVE, *SHOWN_WITH_PREDICTION) for row in rows)
