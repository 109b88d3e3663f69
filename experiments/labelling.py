"""Measure the app's refit duration, and the latency of saving a label and of the gallery.

    python experiments/labelling.py [IMAGES ...]

The features are synthetic, with 30 classes. Labels are posted over HTTP while the background
workers run. The browser prefetches the next image, so a user waits only for that response.
"""

import http.client
import json
import sys
import tempfile
import threading
import time
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from urllib.parse import quote

import numpy as np

from fewshift.app import launch
from fewshift.app.reopening import InitialState
from fewshift.app.server import create_app
from fewshift.app.session import LabelSession
from fewshift.data.listing import Lister
from fewshift.model.label_file import LabelFile
from fewshift.options.loading import load_settings
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import create_learner

CLASS_COUNT, WIDTH, BLOCK_COUNT, SOURCE_IMAGE_COUNT, LABEL_COUNT = 30, 384, 5, 3000, 9
LABEL_INTERVAL = 0.3  # seconds between the labels of a fast user
GALLERY_ROUTES = [
    "gallery?page=50",
    "gallery?order=least_confident",
    "gallery?subset=unanswered&prediction=class+03&order=most_confident",
    "gallery?name=77&order=latest",
]


def generate_dataset(image_count):
    rng = np.random.default_rng(0)
    source_centres = 0.3 * rng.standard_normal((CLASS_COUNT, BLOCK_COUNT * WIDTH), np.float32)
    target_centres = source_centres + 0.2 * rng.standard_normal(source_centres.shape, np.float32)

    def sample_features(means, count):
        labels = rng.integers(CLASS_COUNT, size=count)
        return means[labels] + rng.standard_normal((count, means.shape[1]), np.float32), labels

    target, ground_truth = sample_features(target_centres, image_count)
    sets = {
        "source": sample_features(source_centres, SOURCE_IMAGE_COUNT),
        "unlabeled": (target, None),
    }
    return EncodedDataset.from_arrays(
        [f"class {k:02}" for k in range(CLASS_COUNT)], sets, WIDTH
    ), ground_truth


def measure_latencies(image_count, run_directory):
    encoded_dataset, ground_truth = generate_dataset(image_count)
    learner = create_learner(load_settings({"source": "unused"}).learner)
    fixed_classes = dict.fromkeys(encoded_dataset.dataset.classes, "--source")
    start_time = time.perf_counter()
    session = LabelSession(
        InitialState(encoded_dataset, {}, frozenset(), fixed_classes),
        LabelFile(run_directory, Lister()),
        learner,
        {},
    )
    startup_seconds, listener = time.perf_counter() - start_time, launch.open_listener(0)
    app = create_app(session, model=None, finish=None, token="token")
    threading.Thread(target=launch.serve_app, args=[app, listener], daemon=True).start()

    def send_request(method, route, body=None):
        with closing(http.client.HTTPConnection(*listener.getsockname())) as connection:
            connection.request(method, f"/token/{route}", body and json.dumps(body))
            return json.load(connection.getresponse())

    def post_label(state):
        digest = state["next"][0]["id"]
        class_name = encoded_dataset.dataset.classes[ground_truth[session.row_by_digest[digest]]]
        answer = {"id": digest, "label": class_name, "picked": "informative"}
        start_time = time.perf_counter()
        state = send_request("POST", "answers", {"answers": [answer]})["state"]
        return state, time.perf_counter() - start_time

    def measure_request(route):
        start_time = time.perf_counter()
        send_request("GET", route)
        return 1000 * (time.perf_counter() - start_time)

    def wait_until_idle(worker):
        start_time = time.perf_counter()
        while worker.is_busy:
            time.sleep(0.005)
        return time.perf_counter() - start_time

    def measure_refit():
        return post_label(send_request("GET", "state"))[1] + wait_until_idle(
            session.selection_worker
        )

    idle_refit_seconds, estimate_seconds, response_milliseconds = [], [], []
    wait_until_idle(session.evaluation_worker)
    for _ in range(LABEL_COUNT // 3):
        idle_refit_seconds.append(measure_refit())
        estimate_seconds.append(wait_until_idle(session.evaluation_worker))
    concurrent_refit_seconds = [measure_refit() for _ in range(LABEL_COUNT)]
    state, busy_gallery_milliseconds = send_request("GET", "state"), []
    for route in islice(cycle(GALLERY_ROUTES), LABEL_COUNT):  # these overlap with both workers
        state, seconds = post_label(state)
        response_milliseconds.append(1000 * seconds)
        busy_gallery_milliseconds.append(measure_request(route))
        time.sleep(LABEL_INTERVAL)
    wait_until_idle(session.selection_worker)
    wait_until_idle(session.evaluation_worker)
    gallery_milliseconds = list(map(measure_request, GALLERY_ROUTES))
    details_milliseconds = [measure_request(f"details/{quote(c['id'])}") for c in state["recent"]]
    print(f"{image_count:,} images open in {startup_seconds:.1f} s.")
    for name, durations in {
        "refit, s": idle_refit_seconds,
        "refit while an estimate is under way, s": concurrent_refit_seconds,
        "estimate, s": estimate_seconds,
        "next image, ms": response_milliseconds,
        "gallery page, ms": gallery_milliseconds,
        "gallery page during a refit, ms": busy_gallery_milliseconds,
        "image details, ms": details_milliseconds,
    }.items():
        print(f"  {name}: median {median(durations):.2f}, worst {max(durations):.2f}")


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or [5000, 100_000]):
        with tempfile.TemporaryDirectory() as temporary_path:
            measure_latencies(count, Path(temporary_path))
