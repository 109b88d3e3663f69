import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fewshift.training.adaptation import SourceLabelAdaptation
from fewshift.training.centres import compute_class_centres
from fewshift.training.correctors import PseudoCentres, SourceOutputs


def create_features(*vectors):
    return 20 * F.normalize(torch.tensor(vectors, dtype=torch.float32))


def create_example_centres(class_count=3):
    unlabeled = create_features((3, 4), (4, 3), (0, 2), (-1, 0))
    return compute_class_centres(unlabeled, torch.tensor([0, 0, 1, 2]), class_count)


def adapt_targets(centres, z, logits, labels, alpha=0.3):
    corrector = PseudoCentres(0.6)
    corrector.centres = centres
    sla = SourceLabelAdaptation(corrector, alpha, warmup=0, interval=1)
    return sla.adapt_targets(1, SourceOutputs(z, logits, None), labels)


def approx(expected):
    return pytest.approx(expected, abs=1e-4)


def test_adapted_targets_and_metrics_match_reference_values():
    centres = create_example_centres()
    assert centres.points.flatten().tolist() == approx([14, 14, 0, 20, -20, 0])
    z = create_features((5, 12)).requires_grad_()
    assert centres.predict_probabilities(z, 0.6)[0].tolist() == approx([0.5178, 0.4822, 0])

    logits = torch.tensor([[2.0, 1, 0]], requires_grad=True)
    targets, metrics = adapt_targets(centres, z, logits, torch.tensor([0]))
    assert targets[0].tolist() == approx([0.8553, 0.1447, 0])
    assert not targets.requires_grad

    assert {name: value.item() for name, value in metrics.items()} == approx(
        {"sla_loss": 0.5523, "sla_entropy": 0.4134, "sla_divergence": 0.1389}
        | {"sla_label_loss": 0.4076, "sla_agreement": 1}
    )
    loss = F.cross_entropy(logits, targets)
    loss.backward()
    assert loss.item() == approx(0.5523)
    assert logits.grad[0].tolist() == approx([-0.1901, 0.1001, 0.0900])


def test_empty_class_has_zero_probability():
    # Without masking, the empty class's zero vector would be the nearest centre to this point.
    probabilities = create_example_centres(class_count=4).predict_probabilities(
        create_features((0.3, -1)), 0.6
    )
    assert probabilities[0, 3] == 0
    assert probabilities.sum().item() == approx(1)


def test_fill_missing_replaces_only_missing_centres():
    labeled_centres = compute_class_centres(
        create_features((1, 0), (0, -1)), torch.tensor([0, 3]), 5
    )
    centres = create_example_centres(class_count=5).fill_missing(labeled_centres)
    assert centres.points[[0, 3]].flatten().tolist() == approx([14, 14, 0, -20])
    assert centres.present.tolist() == [True, True, True, True, False]


@pytest.mark.parametrize(
    ("warmup", "expected_steps"), [(3, [3, 4, 8, 12]), (4, [4, 8, 12]), (0, [0, 4, 8, 12])]
)
def test_refresh_is_due_after_warmup_then_every_interval(warmup, expected_steps):
    sla = SourceLabelAdaptation(PseudoCentres(0.6), 0.3, warmup, interval=4)
    assert [step for step in range(14) if sla.is_refresh_due(step)] == expected_steps


@given(st.integers(0, 10**6), st.floats(0, 1))
def test_adapted_labels_sum_to_one_and_retain_label_weight(seed, alpha):
    generator = torch.Generator().manual_seed(seed)
    z = 20 * F.normalize(torch.randn(13, 4, generator=generator))
    labels = torch.randint(6, (13,), generator=generator)
    targets, _ = adapt_targets(
        compute_class_centres(z, labels, 6), z, torch.zeros(13, 6), labels, alpha
    )
    torch.testing.assert_close(targets.sum(dim=1), torch.ones(13))
    assert (targets[range(13), labels] >= 1 - alpha - 1e-6).all()


@pytest.mark.parametrize(
    ("warmup", "ramp_steps", "expected_alphas"),
    [(2, 1, [0, 0, 0.3, 0.3]), (0, 3, [0.1, 0.2, 0.3, 0.3])],
)
def test_alpha_follows_warmup_and_ramp_schedule(warmup, ramp_steps, expected_alphas):
    sla = SourceLabelAdaptation(PseudoCentres(0.6), 0.3, warmup, 1, ramp_steps)
    assert [sla.get_alpha(step) for step in (1, 2, 3, 4)] == approx(expected_alphas)
