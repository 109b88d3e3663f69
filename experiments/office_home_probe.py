"""Print the linear probe's Office-Home accuracies as CSV, in the format of `benchmark table`.

Usage: python experiments/office_home_probe.py IMAGES LISTS [SOURCE:TARGET ...]
"""

import sys
from pathlib import Path

import numpy as np

from fewshift.benchmark.datasets import DATASETS
from fewshift.benchmark.splits import SplitBuilder
from fewshift.features.loading import open_encoder
from fewshift.features.store import FeatureStore
from fewshift.options.loading import load_settings
from fewshift.solvers.baselines import Baselines
from fewshift.workflow.encoded_dataset import EncodedDataset

OFFICE_HOME = DATASETS["office-home"]


def measure_accuracy(split, store):
    store.add_images(split.task.get_images("source", "labeled", "unlabeled"))
    data = EncodedDataset(split.task, store)
    baselines = Baselines(data.problem)
    predictions = baselines.predict(
        baselines.fit_probe(data.labels), data.get_features("unlabeled")
    )
    return 100 * np.mean(predictions == split.ground_truth)


def main(root, lists_directory, *task_names):
    builder = SplitBuilder(OFFICE_HOME, Path(root), Path(lists_directory))
    store = FeatureStore(open_encoder(load_settings({"source": "."}).encoder))
    tasks = [OFFICE_HOME.parse_task(name) for name in task_names] or OFFICE_HOME.tasks
    print("dataset,shots,row,task,mean,sd,complete,gain,gain_low,gain_high,pairs,against,notes")
    for shots in (1, 3):
        scores = {t: measure_accuracy(builder.build_split(t, shots, 0, None), store) for t in tasks}
        for task, accuracy in [*scores.items(), ("mean", np.mean(list(scores.values())))]:
            print(f"office-home,{shots},probe,{task},{accuracy:.3f},,True,,,,,,", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
