import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fewshift.methods.base import Setup
from fewshift.methods.mme import MinimaxEntropy
from fewshift.networks.hardware import Hardware
from fewshift.networks.image_sets import FeatureSet
from fewshift.networks.network import Head, Network
from fewshift.networks.streams import LabeledSet, Stream, StreamId
from fewshift.training.adaptation import SourceLabelAdaptation
from fewshift.training.correctors import IdealModel, PseudoCentres, SelfPrediction
from fewshift.training.inference import Snapshot, TrainingData
from fewshift.training.loop import Trainer
from fewshift.training.selection import BestOnValidation, LastStep
from fewshift.utils.errors import FewshiftError
from fewshift.utils.processes import SINGLE_PROCESS

CPU = Hardware.select("cpu", "float32")
BATCH_SIZES = (8, 8, 8)


@pytest.fixture
def method_and_data():
    torch.manual_seed(0)
    network = Network(nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6)), Head(6, 3, width=4))
    method = MinimaxEntropy(
        Setup(lambda: network, 0.001, 0.01, 11, CPU.device), MinimaxEntropy.Options()
    )
    source, labeled, unlabeled = (FeatureSet(torch.randn(n, 5), 0) for n in (20, 3, 17))
    labels = torch.arange(20) % 3
    data = TrainingData(3, LabeledSet(source, labels), LabeledSet(labeled, labels[:3]), unlabeled)
    return method, data


def train_reference_mme_with_sla(network, data, steps, warmup, interval):
    """Run a reference MME + SLA implementation that reuses only the library's batch order."""
    backbone, bottleneck, classifier = network.backbone, *network.head.children()
    groups = [{"params": backbone.parameters()}, {"params": network.head.parameters()}]
    optimizer = torch.optim.SGD(groups, lr=1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    sets = data.source.images, data.labeled.images, data.unlabeled
    streams = [
        Stream(images, stream_id, 0, 8) for images, stream_id in zip(sets, StreamId, strict=False)
    ]

    def compute_z(x):
        return F.normalize(bottleneck(backbone(x))) / 0.05

    centres = None
    for step in range(1, steps + 1):
        schedule_step = step - 1 if step <= warmup else step - warmup - 1
        for group, base_learning_rate in zip(optimizer.param_groups, (0.001, 0.01), strict=True):
            group["lr"] = base_learning_rate * (1 + 1e-4 * schedule_step) ** -0.75
        source_indices, labeled_indices, unlabeled_indices = (
            stream.sample_indices(step) for stream in streams
        )
        z_s = compute_z(sets[0].get_unaugmented(source_indices))
        y = F.one_hot(data.source.labels[source_indices], 3).float()
        if step > warmup:
            distances = (z_s.detach()[:, None] - centres).norm(dim=2)
            y = 0.7 * y + 0.3 * (-0.6 * distances).softmax(dim=1)
        labeled_loss = F.cross_entropy(
            classifier(compute_z(sets[1].get_unaugmented(labeled_indices))),
            data.labeled.labels[labeled_indices],
        )
        optimizer.zero_grad()
        ((F.cross_entropy(classifier(z_s), y) + labeled_loss) / 2).backward()
        optimizer.step()

        p = classifier(compute_z(sets[2].get_unaugmented(unlabeled_indices))).softmax(dim=1)
        optimizer.zero_grad()
        (-0.1 * (p * (p + 1e-10).log()).sum(dim=1).mean()).backward()
        classifier.weight.grad.neg_()
        optimizer.step()

        if step == warmup or (step > warmup and step % interval == 0):
            with torch.no_grad():
                network.eval()
                z_u, z_l = (
                    compute_z(images.get_unaugmented(torch.arange(len(images)).numpy()))
                    for images in sets[:0:-1]
                )
                network.train()
                class_features = [z_u[classifier(z_u).argmax(dim=1) == k] for k in range(3)]
                centres = torch.stack(
                    [
                        features.mean(0) if len(features) else z_l[k]
                        for k, features in enumerate(class_features)
                    ]
                )


def test_trainer_matches_reference_mme_with_sla(method_and_data):
    method, data = method_and_data
    reference = copy.deepcopy(method.network)
    train_reference_mme_with_sla(reference, data, steps=11, warmup=3, interval=4)
    sla = SourceLabelAdaptation(PseudoCentres(0.6), 0.3, warmup=3, interval=4)
    Trainer(method, data, sla, LastStep(11, 5), CPU, 0, BATCH_SIZES).run()
    torch.testing.assert_close(method.network.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("warmup", "schedule_steps"), [(None, range(6)), (3, [0, 1, 2] * 2), (0, range(6))]
)
def test_learning_rate_schedule_restarts_once_only_with_sla(
    method_and_data, warmup, schedule_steps
):
    method, data = method_and_data
    learning_rates = []
    method.optimizer.register_step_pre_hook(
        lambda optimizer, *_: learning_rates.append(optimizer.param_groups[1]["lr"])
    )
    sla = (
        None
        if warmup is None
        else SourceLabelAdaptation(PseudoCentres(0.6), 0.3, warmup, interval=2)
    )
    Trainer(method, data, sla, LastStep(6, 5), CPU, 0, BATCH_SIZES).run()
    expected = [
        0.01 * (1 + 1e-4 * schedule_step) ** -0.75
        for schedule_step in schedule_steps
        for _ in range(2)
    ]
    assert learning_rates == pytest.approx(expected, rel=1e-9)


def test_unpredicted_class_falls_back_to_labeled_centre(method_and_data):
    method, data = method_and_data
    method.network.head.classifier.weight.data.zero_()  # every image is now predicted as class 0
    centres = Snapshot(method, data, SINGLE_PROCESS).pseudo_centres
    assert method.training
    z = method.eval()(data.labeled.images.get_unaugmented(torch.arange(3).numpy())).z
    torch.testing.assert_close(centres.points[1:], z[1:])
    centres = Snapshot(method, replace(data, labeled=None), SINGLE_PROCESS).pseudo_centres
    assert centres.present.tolist() == [True, False, False]


def test_validation_selects_best_weights_and_latest_step_on_tie(method_and_data):
    method, data = method_and_data
    labels = method.eval()(data.unlabeled.get_unaugmented(torch.arange(17).numpy())).logits.argmax(
        dim=1
    )
    rule = BestOnValidation(5, validation=LabeledSet(data.unlabeled, labels), interval=2)
    weight = method.network.head.classifier.weight
    initial_weight = weight.detach().clone()
    for step, scale in enumerate([9, 1, 9, 2, -1], start=1):
        weight.data = initial_weight * scale
        if rule.is_evaluation_due(step):
            rule.evaluate_snapshot(Snapshot(method, data, SINGLE_PROCESS), step)
    rule.load_weights(method)
    result = rule.get_result()
    assert result["scores"] == [(2, 1), (4, 1), (5, 0)]
    assert (result["rule"], result["step"]) == ("best on validation", 4)
    assert torch.equal(weight, 2 * initial_weight)


def test_non_finite_loss_error_names_step_and_term(method_and_data):
    method, data = method_and_data
    method.iterate = lambda iteration: iteration.step(
        method.optimizer,
        finite=method(iteration.source.weak()).logits.mean(),
        infinite=torch.tensor(1.0) / (iteration.number != 7),
    )
    with pytest.raises(FewshiftError, match="'infinite' is not finite at step 7"):
        Trainer(method, data, None, LastStep(10_000, 5), CPU, 0, BATCH_SIZES).run()


def test_monitor_and_centres_reuse_one_inference_pass(method_and_data, monkeypatch):
    method, data = method_and_data
    batch_sizes, load_batch = [], data.unlabeled.get_unaugmented
    monkeypatch.setattr(data.unlabeled, "augment_weak", lambda indices, rng: load_batch(indices))
    monkeypatch.setattr(
        data.unlabeled,
        "get_unaugmented",
        lambda indices: batch_sizes.append(len(indices)) or load_batch(indices),
    )
    sla = SourceLabelAdaptation(PseudoCentres(0.6), 0.3, warmup=4, interval=4)
    trainer = Trainer(method, data, sla, LastStep(12, 4), CPU, 0, BATCH_SIZES)
    trainer.monitor = lambda snapshot: {"images": len(snapshot.unlabeled.z)}
    assert trainer.run()["curve"] == [{"step": step, "images": 17} for step in (4, 8, 12)]
    assert batch_sizes == [17, 17, 17]


def test_self_prediction_and_ideal_model_use_same_augmented_batch(method_and_data, monkeypatch):
    method, data = method_and_data
    images = data.source.images
    monkeypatch.setattr(
        images, "augment_weak", lambda indices, rng: images.get_unaugmented(indices) + rng.random()
    )
    ideal_network, recorded = copy.deepcopy(method.network), []

    def iterate(iteration):
        outputs = method(x := iteration.source.weak())
        assert not torch.equal(x, iteration.source.weak())
        targets = iteration.source_targets(outputs.z, iteration.source.labels)
        recorded.append((targets, outputs.logits.softmax(1), ideal_network(x).logits.softmax(1)))
        iteration.step(method.optimizer, loss=F.cross_entropy(outputs.logits, targets))

    method.iterate = iterate
    for corrector in (SelfPrediction(), IdealModel(ideal_network)):
        sla = SourceLabelAdaptation(corrector, alpha=1, warmup=0, interval=9)
        Trainer(method, data, sla, LastStep(1, 1), CPU, 0, BATCH_SIZES).run()
    torch.testing.assert_close(recorded[0][0], recorded[0][1])
    torch.testing.assert_close(recorded[1][0], recorded[1][2])


def test_pretraining_does_not_change_training_batches(method_and_data):
    method, data = method_and_data
    recorded = {"pretrain": [], "iterate": []}
    for name, calls in recorded.items():
        setattr(
            method,
            name,
            lambda iteration, calls=calls: calls.append(
                (iteration.number, iteration.source.weak())
            ),
        )
    Trainer(method, data, None, LastStep(2, 2), CPU, 0, BATCH_SIZES).run()
    method.pretraining_steps = 3
    Trainer(method, data, None, LastStep(2, 2), CPU, 0, BATCH_SIZES).run()
    assert [number for number, _ in recorded["pretrain"]] == [1, 2, 3]
    torch.testing.assert_close(recorded["iterate"][:2], recorded["iterate"][2:])


def test_snapshot_is_cached_until_weights_change(method_and_data):
    method, data = method_and_data
    rule = BestOnValidation(4, validation=data.labeled, interval=1)
    rule.get_result = lambda: {"step": 1}
    trainer, recorded = Trainer(method, data, None, rule, CPU, 0, BATCH_SIZES), []
    trainer.monitor = lambda snapshot: recorded.append(snapshot.unlabeled) or {}
    trainer.run()
    assert trainer.snapshot.unlabeled is recorded[-1]
    assert not torch.equal(recorded[0].z, recorded[-1].z)
    trainer.load_selected_weights()
    assert torch.equal(trainer.snapshot.unlabeled.z, recorded[0].z)
