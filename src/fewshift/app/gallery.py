"""Filtering, sorting and paging all target images, and finding an image's nearest labels."""

import os
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from fewshift.app.session import LabelSession
from fewshift.data.names import casefold_name
from fewshift.utils.arrays import Integers, Mask
from fewshift.utils.parallel import split_chunks

PAGE_SIZE = 48
_NEIGHBOUR_COUNT = 6
_BATCH_SIZE = 4096


class GalleryQuery(BaseModel):
    subset: Literal["all", "answered", "unanswered", "suspected"] = "all"
    label: str | None = None  # empty for "cannot tell"
    prediction: str | None = None
    cluster: NonNegativeInt | None = None  # an index of `new_class_candidates`
    name: str = ""  # a substring of the path
    order: Literal["name", "latest", "least_confident", "most_confident"] = "name"
    page: NonNegativeInt = 0


class GalleryPage(NamedTuple):
    digests: list[str]
    page: int  # the query's, or the last one if that is out of range
    match_count: int


class Gallery:
    """Predictions for the held-out sample stay hidden, or the user could edit it to agree."""

    def __init__(self, session: LabelSession) -> None:
        self._session, self._digests = session, list(session.row_by_digest)
        paths = [session.images[digest].name for digest in self._digests]
        self._names = [casefold_name(path) for path in _strip_common_parents(paths)]
        self._by_name = np.array(sorted(range(len(paths)), key=self._names.__getitem__), np.int64)

    def find_page(self, query: GalleryQuery) -> GalleryPage:
        rows = self._sort_rows(self._by_name[self._match_rows(query)[self._by_name]], query)
        page = min(query.page, max(len(rows) - 1, 0) // PAGE_SIZE)
        digests = [self._digests[row] for row in rows[page * PAGE_SIZE :][:PAGE_SIZE]]
        return GalleryPage(digests, page, len(rows))

    def find_nearest_labeled(self, digest: str) -> list[str]:
        """Return the most similar target images that the model learns from, nearest first."""
        session, snapshot = self._session, self._session.snapshot
        predictions = session.status and session.status.predictions
        if not predictions or digest in snapshot.held_out:
            return []

        def embed(digests: list[str]) -> np.ndarray:
            features = snapshot.base.store.get_features([session.images[k] for k in digests])
            return predictions.head.embed(features)

        labeled = [k for k, label in session.labels.items() if label and k != digest]
        if not (labeled := [k for k in labeled if k not in snapshot.held_out]):
            return []
        point, batches = embed([digest])[0], split_chunks(labeled, _BATCH_SIZE)
        similarity = np.concatenate([embed(list(batch)) @ point for batch in batches])
        return [labeled[index] for index in np.argsort(-similarity)[:_NEIGHBOUR_COUNT]]

    def _match_rows(self, query: GalleryQuery) -> Mask:
        session, make_mask = self._session, self._session.make_mask
        matches = np.ones(len(self._digests), bool)
        if query.subset == "suspected":
            matches &= make_mask(session.find_label_errors())
        elif query.subset != "all":
            matches &= make_mask(session.labels) == (query.subset == "answered")
        if query.label is not None:
            matches &= make_mask([k for k, label in session.labels.items() if label == query.label])
        if query.prediction is not None:
            predictions = session.status and session.status.predictions
            if not predictions or query.prediction not in predictions.names:
                return np.zeros_like(matches)
            matches &= predictions.labels == predictions.names.index(query.prediction)
            matches &= ~make_mask(session.snapshot.held_out)
        if query.cluster is not None:
            matches &= make_mask(session.list_cluster_images(query.cluster))
        if substring := casefold_name(query.name):
            matches &= [substring in name for name in self._names]
        return matches

    def _sort_rows(self, rows: Integers, query: GalleryQuery) -> Integers:
        """Rows that have no sort key come last, in their given order."""
        session, keys = self._session, np.full(len(self._digests), np.inf)
        if query.order == "latest":
            answered = [session.row_by_digest[digest] for digest in session.snapshot.answers]
            keys[answered] = -np.arange(len(answered))
        elif query.order != "name" and (status := session.status) and status.predictions:
            sign = 1 if query.order == "least_confident" else -1
            is_visible = ~session.make_mask(session.snapshot.held_out)
            keys[is_visible] = sign * status.predictions.confidence[is_visible]
        return rows[np.argsort(keys[rows], kind="stable")]


def _strip_common_parents(paths: list[str]) -> list[str]:
    """A search must not match the directories above the target's."""
    start = 0
    with suppress(ValueError):  # the paths are on several drives
        start = len(os.path.dirname(os.path.commonpath([min(paths), max(paths)])))
    return [path[start:].replace(os.sep, "/") for path in paths]
