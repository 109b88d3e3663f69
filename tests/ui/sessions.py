"""Driving a label session without a server or a browser."""

import time
from pathlib import Path
from types import SimpleNamespace

import fewshift
from fewshift.app.reopening import ReopenedRun
from fewshift.app.session import Answer, LabelSession
from fewshift.app.views import Views
from fewshift.data.rows import HELD_OUT, INFORMATIVE
from fewshift.model.run_directory import RunDirectory
from tests.ui.pages import get_true_label


def reopen_run(directory="run"):
    run = ReopenedRun(RunDirectory(Path(directory)), model := fewshift.load(directory))
    session = LabelSession(run.load_state(), run.file, run.learner, run.renamed)
    session.set_saved_record(model.get_relocated_record())
    views = Views(session)

    def wait_for_state():
        # Polling `render_state` alone would take CPU time from the workers.
        workers = session.selection_worker, session.evaluation_worker
        while any(w.is_busy for w in workers) or (latest := views.render_state())["learning"]:
            time.sleep(0.01)
        assert not latest["problem"]
        return latest

    def answer_images(kind, count=1, label=get_true_label):
        """Answer up to `count` images from the queue `kind`, and return their names."""
        names, picked = [], {"next": INFORMATIVE, "sample": HELD_OUT}[kind]
        while len(names) < count and (cards := wait_for_state()[kind]):
            names.append(cards[0]["name"])
            session.save_answers([Answer(cards[0]["id"], label(names[-1]), picked)])
        return names

    return SimpleNamespace(
        session=session,
        views=views,
        wait_for_state=wait_for_state,
        answer_images=answer_images,
        finish=run.finish,
    )
