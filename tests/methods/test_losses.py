import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fewshift.methods import ape, cdac, dann, decota, mcl
from fewshift.methods.ent import compute_entropy
from fewshift.networks.network import Head


def approx(expected):
    return pytest.approx(expected, abs=1e-4)


def test_mme_loss_and_gradients_match_reference_values():
    head = Head(2, 3, width=2)
    head.bottleneck = torch.nn.Identity()
    head.classifier.weight.data = torch.tensor([[0.1, 0], [0, 0.1], [-0.05, 0.05]])
    b = torch.tensor([[3.0, 4], [0, 2]], requires_grad=True)
    logits = head(b, reverse=True).logits
    loss = -0.1 * compute_entropy(logits).mean()
    loss.backward()
    assert logits.flatten().tolist() == approx([1.2, 1.6, 0.2, 0, 2, 1])
    assert loss.item() == approx(-0.0902)
    expected = [-0.0168, -0.1642, 0.1002, 0.4161, -0.0834, -0.2519]
    assert head.classifier.weight.grad.flatten().tolist() == approx(expected)
    assert b.grad.flatten().tolist() == pytest.approx([0.0004, -0.0003, 0.0036, 0], abs=5e-5)


def test_cdac_pairwise_loss_matches_reference_values():
    h = torch.tensor([[0.9, 0.5, 0.1, 0], [0.4, 0.8, 0.2, 0.1], [0.1, 0.7, 0.3, 0.9]])
    similarity = cdac.compute_pairwise_similarity(h, k=2)
    assert similarity.tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    weak = torch.tensor([[0.8, 0.2], [0.6, 0.4], [0.1, 0.9]])
    strong = torch.tensor([[0.7, 0.3], [0.5, 0.5], [0.2, 0.8]])
    assert cdac.compute_pairwise_loss(similarity, weak, strong).item() == approx(0.5395)


def test_cdac_pairwise_loss_is_finite_for_probabilities_above_one():
    p = torch.tensor([[1 + 2e-7, 0.0], [1 + 2e-7, 0.0]])
    assert cdac.compute_pairwise_loss(torch.eye(2), p, p).isfinite()


def test_cdac_ramp_up_matches_reference_values():
    weights = [30 * cdac.compute_ramp_up(step, 2000) for step in (0, 1000, 2000, 9000)]
    assert weights == approx([0.2021, 8.5951, 30, 30])


def test_cdac_pseudo_label_loss_averages_over_all_images():
    weak = torch.tensor([[0.96, 0.04], [0.6, 0.4]]).log().requires_grad_()
    strong = torch.tensor([[0.25, 0.75], [0.1, 0.9]]).log().requires_grad_()
    loss = cdac.compute_pseudo_label_loss(weak, strong, 0.95)
    loss.backward()
    assert loss.item() == approx(-math.log(0.25) / 2)
    assert weak.grad is None


def generate_unit_vectors(count, seed, width=4):
    return F.normalize(torch.randn(count, width, generator=torch.Generator().manual_seed(seed)))


def test_dann_schedule_and_loss_match_reference_values():
    assert [dann.compute_reversal_strength(p) for p in (0, 0.1, 1)] == approx([0, 0.4621, 0.9999])
    source, target = torch.tensor([0.2, 0.6]).logit(), torch.tensor([0.9]).logit()
    expected = -((math.log(0.8) + math.log(0.4)) / 2 + math.log(0.9)) / 2
    assert dann.compute_domain_loss(source, target).item() == approx(expected)


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 999))
def test_ape_mmd_matches_naive_implementation(m, n, seed):
    x, y = generate_unit_vectors(m, seed), generate_unit_vectors(n, seed + 1)

    def compute_mean_kernel(first, second):
        pairs = [math.dist(a, b) ** 2 for a in first.tolist() for b in second.tolist()]
        return sum(math.exp(-d / (2 * s**2)) for d in pairs for s in (1, 2, 5, 10)) / len(pairs)

    expected = compute_mean_kernel(x, x) + compute_mean_kernel(y, y) - 2 * compute_mean_kernel(x, y)
    assert ape.compute_squared_mmd(x, y).item() == approx(expected)


def test_ape_exploration_loss_averages_over_confident_images():
    logits = torch.tensor([[0.95, 0.05], [0.1, 0.9], [0.6, 0.4]]).log()  # H: 0.20, 0.33, 0.67
    assert ape.compute_exploration_loss(logits, 0.5).item() == approx(-math.log(0.95 * 0.9) / 2)
    assert ape.compute_exploration_loss(logits, 0.1).item() == 0


def test_decota_mixup_samples_without_replacement_when_possible():
    student_inputs = []

    def record_forward_pass(x):
        student_inputs.append(x[:, 0].tolist())
        return Head(1, 2)(x)

    labeled = torch.arange(4.0)[:, None], torch.zeros(4, dtype=torch.long)
    for count in (0, 1, 4, 6):
        pseudo_labeled = torch.zeros(count, 1), torch.ones(count, dtype=torch.long)
        loss = decota.compute_mixup_loss(
            record_forward_pass, labeled, pseudo_labeled, labeled_weight=1
        )
        assert (loss > 0) == (count > 0)
    assert [(len(batch), len(set(batch))) for batch in student_inputs] == [(2, 1), (4, 4), (6, 4)]


def test_mcl_class_consistency_loss_matches_reference_value():
    weak, strong = torch.tensor([[0.8, 0.2], [0.4, 0.6]]), torch.tensor([[0.5, 0.5], [0.1, 0.9]])
    # C = [[0.44, 0.76], [0.16, 0.64]]
    expected = 1 - (0.44 / 1.2 + 0.64 / 0.8 + 0.44 / 0.6 + 0.64 / 1.4) / 4
    assert mcl.compute_class_consistency_loss(weak, strong).item() == approx(expected)


@given(st.integers(2, 30), st.integers(2, 24), st.integers(0, 999))
def test_mcl_transport_loss_matches_converged_sinkhorn(class_count, image_count, seed):
    prototypes, weak, strong = (
        generate_unit_vectors(n, seed + i)
        for i, n in enumerate([class_count, image_count, image_count])
    )
    prototypes[0] = 0
    kernel = np.exp(-(1 - (prototypes @ weak.T).double().numpy()))
    a, v = np.ones(class_count), np.ones(image_count)
    for _ in range(200):
        a = (1 / class_count / (kernel @ v)) ** 0.5
        v = (1 / image_count / (kernel.T @ a)) ** 0.5
    assignments = (a[:, None] * kernel).argmax(axis=0)
    expected = np.mean([1 - float(prototypes[k] @ strong[j]) for j, k in enumerate(assignments)])
    assert mcl.compute_transport_loss(prototypes, weak, strong).item() == approx(expected)


def test_mcl_updates_only_prototypes_of_classes_in_batch():
    prototypes, u = torch.tensor([[1.0, 0], [0, 0], [0, -1]]), torch.tensor([[0.0, 1], [0.6, 0.8]])
    updated = mcl.update_prototypes(prototypes, u, torch.tensor([0, 0]), momentum=0.9)
    norm = math.hypot(0.93, 0.09)
    assert updated.flatten().tolist() == approx([0.93 / norm, 0.09 / norm, 0, 0, 0, -1])
