"""Regression test: compare a few steps of each method with recorded losses and weight updates.

At recording time, S+T, MME and CDAC matched their authors' code up to rounding error. After an
intentional change to training, increment `TRAINING_VERSION` and regenerate the values with
`python -m tests.methods.test_recorded_steps`.
"""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from fewshift.methods import Setup
from fewshift.methods.loading import load_method_class
from fewshift.networks.hardware import Hardware
from fewshift.networks.image_sets import FeatureSet
from fewshift.networks.network import Head, Network
from fewshift.networks.streams import LabeledSet
from fewshift.options.presets import METHODS, PRESETS
from fewshift.training.adaptation import SourceLabelAdaptation
from fewshift.training.correctors import PseudoCentres
from fewshift.training.inference import TrainingData
from fewshift.training.loop import Trainer
from fewshift.training.selection import LastStep

RECORDED_STEPS_PATH = Path(__file__).with_name("recorded_steps.json")
STEP_COUNT = 6
# A threshold of 0.4 accepts some pseudo labels, so that every loss term has a gradient.
METHOD_OPTIONS = {name: {"threshold": 0.4} for name in ("cdac", "decota", "mcl")}
METHOD_OPTIONS["cdac"] |= PRESETS["office-home"].method_options("cdac")
METHOD_OPTIONS["ape"] = {"perturbation_weight": 10}
METHOD_OPTIONS["mcl"] |= {"transport_after": 250}


def train_method(name, with_sla):
    def create_network():
        return Network(nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8)), Head(8, 3, width=8))

    torch.manual_seed(0)
    cpu, method_class = Hardware.select("cpu", "float32"), load_method_class(name)
    source, labeled, unlabeled = (FeatureSet(torch.randn(n, 5), 0.3) for n in (20, 6, 17))
    labels = torch.arange(20) % 3
    data = TrainingData(3, LabeledSet(source, labels), LabeledSet(labeled, labels[:6]), unlabeled)
    setup = Setup(create_network, 0.0001, 0.001, STEP_COUNT, cpu.device)
    method = method_class(setup, method_class.Options(**METHOD_OPTIONS.get(name, {})))
    sla = SourceLabelAdaptation(PseudoCentres(0.6), 0.3, warmup=2, interval=2) if with_sla else None
    initial_parameters = {key: value.clone() for key, value in method.network.named_parameters()}
    trainer = Trainer(method, data, sla, LastStep(STEP_COUNT, STEP_COUNT), cpu, 0, (8, 6, 8))
    losses = trainer.run()["losses"]
    terms = {f"{row['step']} {term}": row[term] for row in losses for term in row if term != "step"}
    weight_deltas = {
        f"{key} {index}": 1000 * delta
        for key, value in method.network.named_parameters()
        for index, delta in enumerate((value - initial_parameters[key]).flatten()[:3].tolist())
    }
    return terms | weight_deltas


@pytest.mark.parametrize("with_sla", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_losses_and_weight_updates_match_recorded_values(name, with_sla):
    expected = json.loads(RECORDED_STEPS_PATH.read_text())[f"{name}+sla" if with_sla else name]
    assert train_method(name, with_sla) == pytest.approx(expected, rel=1e-3, abs=1e-3)


if __name__ == "__main__":
    runs = {
        name + "+sla" * sla: train_method(name, sla) for name in METHODS for sla in (False, True)
    }
    lines = [
        f"{json.dumps(name)}: {json.dumps({key: round(value, 5) for key, value in run.items()})}"
        for name, run in runs.items()
    ]
    RECORDED_STEPS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
