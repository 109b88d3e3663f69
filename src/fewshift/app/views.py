"""The JSON that the page receives."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from fewshift.app.advice import NOTHING_LEFT, choose_advice
from fewshift.app.gallery import PAGE_SIZE, Gallery, GalleryQuery
from fewshift.app.session import LabelSession
from fewshift.data.names import NONE
from fewshift.model.model import Model
from fewshift.model.results import Interval
from fewshift.ui import messages
from fewshift.ui.accuracy import AccuracySummary, format_percent, summarize_run
from fewshift.ui.commands import TARGET_SAMPLE_SIZE, format_rename_command, list_usage_steps
from fewshift.ui.rendering import ShortNames

Json = dict[str, Any]

_PREFETCH_COUNT, _RECENT_COUNT, _GRID_SIZE = 4, 10, 24  # images
_EXAMPLE_COUNT, _TOP_LABEL_COUNT = 3, 3


class Views:
    def __init__(self, session: LabelSession) -> None:
        self._session, data = session, session.snapshot.base
        self._digests = [example.image.digest for example in data.target]
        self._short_names = ShortNames(example.image.name for example in data.target)
        self._gallery = Gallery(session)
        self._source_examples = defaultdict(list)
        for image, label, *_ in data.dataset.sets["source"]:
            self._source_examples[session.snapshot.names[label or 0]].append(image.digest)
        self._version = 0

    def render_state(self) -> Json:
        session, self._version = self._session, self._version + 1
        # Read first, so that the selection and status of an idle model are its latest.
        is_learning = session.selection_worker.is_busy or session.evaluation_worker.is_busy
        selection, answers, rows = (
            session.selection,
            session.snapshot.answers,
            session.row_by_digest,
        )
        sample = self._list_unanswered(selection.sample, _PREFETCH_COUNT)
        recent = list(islice(reversed(answers), _RECENT_COUNT))
        return {
            "version": self._version,
            "learning": is_learning,
            "problem": session.selection_worker.error or session.evaluation_worker.error,
            "classes": self._render_classes(),
            "answers": len(answers),
            "untold": sum(not label for label in session.labels.values()),
            "unfitted": session.unfitted_count,
            "heldOut": len(session.snapshot.held_out),
            "sampleWanted": TARGET_SAMPLE_SIZE,
            "next": [
                self._render_card(k, guesses=selection.list_top_labels(rows[k], _TOP_LABEL_COUNT))
                for k in self._list_unanswered(selection.informative, _PREFETCH_COUNT)
            ],
            "sample": [self._render_card(digest) for digest in sample],
            "recent": [self._render_card(k, picked=answers[k].picked) for k in recent],
            "doubtful": [
                self._render_card(digest, claim=error.label, doubt=error.looks_like)
                for digest, error in islice(session.find_label_errors().items(), _GRID_SIZE)
            ],
            "clusters": [
                {"size": len(each.paths), "isLikely": each.likely}
                for each in (session.status.results.new_class_candidates if session.status else ())
            ],
            "progress": self._render_progress(can_sample=bool(sample)),
        }

    def render_grid(self, label: str) -> list[Json]:
        """Return a random sample of the images with this prediction, the most confident first."""
        selection = self._session.selection
        if label not in selection.names:
            return []
        matches = selection.predictions[selection.to_confirm] == selection.names.index(label)
        digests = self._list_unanswered(selection.to_confirm[matches], _GRID_SIZE)
        confidence, rows = selection.decisions.get_confidence(), self._session.row_by_digest
        digests.sort(key=lambda digest: -confidence[rows[digest]])
        return [self._render_card(digest, claim=label) for digest in digests]

    def render_gallery(self, query: GalleryQuery) -> Json:
        has_predictions = bool(self._session.status)
        digests, page, match_count = self._gallery.find_page(query)
        return {
            "cards": self._render_predicted_cards(digests),
            "page": page,
            "pageSize": PAGE_SIZE,
            "matchCount": match_count,
            "hasPredictions": has_predictions,
        }

    def render_details(self, digest: str) -> Json:
        digests = [digest, *self._gallery.find_nearest_labeled(digest)]
        card, *neighbours = self._render_predicted_cards(digests)
        return card | {"neighbours": neighbours}

    def _render_predicted_cards(self, digests: list[str]) -> list[Json]:
        session, cards = self._session, []
        errors = session.find_label_errors()
        for digest in digests:
            card = self._render_card(digest, isHeldOut=digest in session.snapshot.held_out)
            if prediction := session.get_prediction(digest):
                card |= {"prediction": prediction[0], "confidence": format_percent(prediction[1])}
            cards.append(card | ({"doubt": errors[digest].looks_like} if digest in errors else {}))
        return cards

    def _render_card(self, digest: str, **fields: object) -> Json:
        name = self._short_names[self._session.images[digest].name]
        return {"id": digest, "name": name, "label": self._session.get_label(digest)} | fields

    def _list_unanswered(self, rows: Iterable[int], count: int) -> list[str]:
        digests = (self._digests[row] for row in rows)
        return list(islice((k for k in digests if self._session.get_label(k) is None), count))

    def _render_classes(self) -> list[Json]:
        """New classes follow the old ones in order of creation, and `(none)` is the last."""
        session, selection, labeled = self._session, self._session.selection, defaultdict(list)
        for digest, label in session.labels.items():
            labeled[label].append(digest)
        counts = np.bincount(selection.predictions[selection.to_confirm])
        predicted_counts = Counter(dict(zip(selection.names, counts.tolist(), strict=False)))
        current = set(session.snapshot.names)
        old_classes = [name for name in session.old_classes if name in current]
        old = {*old_classes, NONE}
        new = [name for name in labeled if name and name not in old]
        return [
            {
                "name": name,
                "isNew": name not in old,
                "origin": session.fixed_classes.get(name),
                "count": len(labeled[name]),
                "guessed": predicted_counts[name],
                "examples": list(
                    islice(chain(labeled[name], self._source_examples[name]), _EXAMPLE_COUNT)
                ),
            }
            for name in (*old_classes, *new, NONE)
        ]

    def _render_progress(self, can_sample: bool) -> Json | None:
        session = self._session
        if not (status := session.status):
            return None
        dataset = session.snapshot.base.dataset
        sample_size = len(session.snapshot.held_out) + len(dataset.sets["test"])
        can_measure = can_sample and sample_size < TARGET_SAMPLE_SIZE
        advice = choose_advice(status, len(dataset.classes), can_measure, session.can_be_tuned)
        return {
            **_render_summary(status.summary),
            "curve": [_render_point(*point) for point in status.curve.items()],
            **(advice if session.selection.informative else NOTHING_LEFT)._asdict(),
        }


def render_saved_model(model: Model, directory: Path) -> Json:
    headline, lines, warnings = "The saved model", list[str](), list[str]()
    if model.record and (results := model.record.results):  # absent before model format 5
        summary = summarize_run(model.record)
        headline, warnings = summary.headline, list(summary.warnings)
        lines = [summary.detail, *messages.describe_decisions(results)]
        lines += messages.describe_deployment(model, summary)
    return {
        "headline": headline,
        "lines": lines,
        "warnings": warnings,
        "directory": str(directory),
        "steps": list_usage_steps(model, directory),
        "renameCommand": format_rename_command(model, directory),
    }


def _render_summary(summary: AccuracySummary) -> Json:
    """The page formats no accuracy itself, so that it cannot round differently."""
    figure, caption = "?", "Accuracy is not known yet"
    if interval := summary.interval:
        bounds = summary.format_range(interval.low, interval.high)
        caption = "Not a fair sample" if summary.is_biased else f"Anything from {bounds}"
        if summary.is_conclusive:
            figure, caption = summary.format_percent(interval.value), f"right, likely {bounds}"
    return {
        "figure": figure,
        "caption": caption,
        "basis": summary.basis,
        "warnings": summary.warnings,
    }


def _render_point(label_count: int, accuracy: Interval) -> Json:
    return {"labels": label_count, **Interval(**dict(accuracy)).to_dict()}
