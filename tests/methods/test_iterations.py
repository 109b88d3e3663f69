"""Compare each method's forward passes, steps and gradients with reference implementations."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F

from fewshift.methods import Setup, ape, mcl
from fewshift.methods.loading import load_method_class
from fewshift.networks.network import Head, Network

CLASSIFIER_WEIGHT_NAME = "head.classifier.weight"


class RecordingIteration:
    """A fake `Iteration` that records forward passes and loss terms without updating weights."""

    def __init__(self, name, labeled=True, number=1000, prepare=None, **options):
        torch.manual_seed(0)
        self.number = number
        self.inputs = {view: torch.randn(7, 6) for view in ("S", "L", "U", "U'", "U''")}
        self.labels = torch.tensor([0, 1, 2, 0, 1, 2, 0])
        self.soft_targets = torch.rand(7, 3).softmax(dim=1)
        strong = iter([self.inputs["U'"], self.inputs["U''"]])
        self.source = SimpleNamespace(weak=lambda: self.inputs["S"], labels=self.labels)
        self.labeled = SimpleNamespace(weak=lambda: self.inputs["L"], labels=self.labels)
        self.labeled = self.labeled if labeled else None
        self.unlabeled = SimpleNamespace(weak=lambda: self.inputs["U"], strong=lambda: next(strong))
        self.events, self.forward_inputs, self.terms = [], [], {}
        self.optimizers, self.hooks = [], []
        method_class = load_method_class(name)
        setup = Setup(self.create_network, 0.001, 0.01, 10_000, torch.device("cpu"))
        self.method = method_class(setup, method_class.Options(**options))
        self.network = self.method.network
        if prepare:
            prepare(self.method)
        self.method.iterate(self)
        for hook in self.hooks:
            hook.remove()

    def create_network(self):
        backbone = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.hooks.append(
            backbone.register_forward_pre_hook(lambda _, x: self.record_forward_pass(x[0]))
        )
        return Network(backbone, Head(8, 3, width=8))

    def record_forward_pass(self, batch):
        def get_input_name(part):
            return next((k for k, x in self.inputs.items() if torch.equal(x, part)), "?")

        self.events.append("+".join(map(get_input_name, batch.split(7))))
        self.forward_inputs.append(batch.detach())

    def source_targets(self, z, labels):
        self.source_z = z
        return self.soft_targets

    def step(self, optimizer, **terms):
        self.events.append("step")
        self.optimizers.append(optimizer)
        self.terms |= {
            name: term[0] * term[1] if isinstance(term, tuple) else term
            for name, term in terms.items()
        }

    def compute_unit_features(self, *views, network=None):
        network = network or self.network
        x = torch.cat([self.inputs[view] if isinstance(view, str) else view for view in views])
        b = network.head.bottleneck(network.backbone(x))
        return b / b.norm(dim=1, keepdim=True)

    def compute_probabilities(self, *views, network=None):
        weight = (network or self.network).head.classifier.weight
        return (self.compute_unit_features(*views, network=network) / 0.05 @ weight.T).softmax(1)

    def assert_term(self, name, expected, gradient_factor=lambda layer: 1):
        """Assert that loss term `name` matches `expected` in value and gradients.

        `gradient_factor` maps a parameter name to the multiplier of its expected gradient.
        """
        torch.testing.assert_close(self.terms[name], expected, atol=1e-4, rtol=1e-4)
        parameters = dict(self.method.named_parameters())
        actual_gradients, reference_gradients = (
            torch.autograd.grad(
                loss, list(parameters.values()), retain_graph=True, materialize_grads=True
            )
            for loss in (self.terms[name], expected)
        )
        for layer, gradient, reference_gradient in zip(
            parameters, actual_gradients, reference_gradients, strict=True
        ):
            expected = gradient_factor(layer) * reference_gradient
            torch.testing.assert_close(gradient, expected, atol=2e-4, rtol=2e-3, msg=layer)
        backbone_gradients = [
            g for k, g in zip(parameters, actual_gradients, strict=True) if "backbone.0.weight" in k
        ]
        assert max(g.abs().max() for g in backbone_gradients) > 1e-3, (
            "backbone.0.weight has no gradient above 1e-3"
        )


def get_reversal_factor(layer):
    return 1 if layer.endswith(CLASSIFIER_WEIGHT_NAME) else -1


def compute_cross_entropy(p, targets):
    targets = targets if targets.ndim == 2 else F.one_hot(targets, 3)
    return -(targets * p.log()).sum(dim=1).mean()


@pytest.mark.parametrize(
    ("name", "options", "events"),
    [
        ("st", {}, "S L step"),
        ("st", {"joint_pass": True}, "S+L step"),
        ("dann", {}, "S L U step"),
        ("ent", {}, "S L step U step"),
        ("mme", {}, "S L step U step"),
        ("ape", {}, "S+L U step L+U ?+? ?+? step"),
        ("cdac", {}, "S L step U U' U'' step"),
        ("decota", {"threshold": 0}, "L S U U ? step ? step"),
        ("decota", {"threshold": 1}, "L S U U step step"),
        ("mcl", {}, "S L step U+U' step"),
        ("mcl", {"one_step": True}, "S L U+U' step"),
    ],
)
def test_order_of_forward_passes_and_optimizer_steps(name, options, events):
    def scale_down_classifier(method):  # prevents any confidence from rounding to 1
        for network in method.predictors:
            network.head.classifier.weight.data /= 10

    assert (
        RecordingIteration(name, prepare=scale_down_classifier, **options).events == events.split()
    )


@pytest.mark.parametrize("name", ["st", "dann", "ent", "mme", "cdac", "mcl"])
def test_supervised_loss_uses_adapted_source_targets(name):
    run = RecordingIteration(name)
    run.assert_term(
        "source", compute_cross_entropy(run.compute_probabilities("S"), run.soft_targets) / 2
    )
    run.assert_term(
        "labeled", compute_cross_entropy(run.compute_probabilities("L"), run.labels) / 2
    )
    torch.testing.assert_close(run.source_z, 20 * run.compute_unit_features("S"))


def test_source_loss_has_weight_one_without_target_labels():
    run = RecordingIteration("st", labeled=False)
    assert run.events == ["S", "step"]
    run.assert_term(
        "source", compute_cross_entropy(run.compute_probabilities("S"), run.soft_targets)
    )


def test_dann_reverses_only_backbone_gradients():
    def scale_up_discriminator(method):
        method.discriminator[-1].weight.data *= 30

    run = RecordingIteration("dann", prepare=scale_up_discriminator)
    source, target = (
        run.method.discriminator(run.network.backbone(run.inputs[view])).sigmoid() for view in "SU"
    )
    loss = -((1 - source).log().mean() + target.log().mean()) / 2
    run.assert_term("domain", loss, lambda layer: -0.46212 if "backbone" in layer else 1)
    rates = [(len(group["params"]), group["lr"]) for group in run.optimizers[0].param_groups]
    assert rates == [(4, 0.001), (3, 0.01), (6, 0.01)]


def test_ent_minimizes_entropy_in_all_layers():
    run = RecordingIteration("ent")
    run.assert_term("entropy", 0.1 * Categorical(run.compute_probabilities("U")).entropy().mean())


def test_mme_reverses_entropy_gradient_before_classifier():
    run = RecordingIteration("mme")
    entropy = Categorical(run.compute_probabilities("U")).entropy().mean()
    run.assert_term("entropy", -0.1 * entropy, get_reversal_factor)


def test_ape_supervised_loss_adapts_only_source_targets():
    run = RecordingIteration("ape")
    targets = torch.cat([run.soft_targets, F.one_hot(run.labels, 3)])
    run.assert_term(
        "supervised", compute_cross_entropy(run.compute_probabilities("S", "L"), targets)
    )
    mmd = ape.compute_squared_mmd(
        run.compute_unit_features("S", "L"), run.compute_unit_features("U")
    )
    run.assert_term("attraction", 10 * mmd)
    torch.testing.assert_close(run.source_z, 20 * run.compute_unit_features("S", "L")[:7])


@pytest.mark.parametrize("compare", ["probabilities", "features"])
def test_ape_perturbs_along_entropy_gradient_without_side_effects(compare):
    run = RecordingIteration("ape", radius=2, compare=compare)
    assert run.network.backbone[1].num_batches_tracked == 3  # out of five forward passes
    assert all(parameter.grad is None for parameter in run.network.parameters())
    clean, noisy, perturbed = run.forward_inputs[2:]
    torch.testing.assert_close((noisy - clean).norm(dim=1), torch.ones(14))
    noisy.requires_grad_()
    (entropy_gradient,) = torch.autograd.grad(
        Categorical(run.compute_probabilities(noisy)).entropy().mean(), noisy
    )
    torch.testing.assert_close(
        perturbed, clean + 2 * F.normalize(entropy_gradient), atol=0.05, rtol=0
    )

    p_clean, p_perturbed = (
        run.compute_probabilities(clean).detach(),
        run.compute_probabilities(perturbed),
    )
    if compare == "features":
        p_clean, p_perturbed = (
            run.network.backbone(clean).softmax(1),
            run.compute_unit_features(perturbed).softmax(1),
        )
    divergence = (p_clean * (p_clean / p_perturbed).log()).sum(dim=1).mean()
    run.assert_term("perturbation", 10 * divergence / 65)


def test_cdac_reverses_only_clustering_gradient():
    run = RecordingIteration("cdac", pairs_by="features", top_features=2, consistency_weight=30)
    p, strong, second = (
        run.compute_probabilities("U"),
        run.compute_probabilities("U'"),
        run.compute_probabilities("U''"),
    )
    top_indices = [
        set(row.topk(2).indices.tolist()) for row in run.network.backbone(run.inputs["U"])
    ]
    pairs = [
        torch.log(
            (p[i] @ strong[j] if top_indices[i] == top_indices[j] else 1 - p[i] @ strong[j]) + 1e-7
        )
        for i in range(7)
        for j in range(7)
    ]
    run.assert_term("clustering", torch.stack(pairs).mean(), get_reversal_factor)

    confident = [i for i in range(7) if p[i].max() >= 0.95]
    assert 0 < len(confident) < 7
    run.assert_term("pseudo_label", -sum(second[i, p[i].argmax()].log() for i in confident) / 7)
    run.assert_term("consistency", 8.595144 * ((strong - second) ** 2).mean())


def test_decota_networks_exchange_pseudo_labels(monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda count: torch.arange(count).flip(0))
    monkeypatch.setattr(torch, "rand", lambda *shape: torch.full(shape if shape[0] else (), 0.3))
    run = RecordingIteration("decota", threshold=0.8)
    f, g = run.method.target_network, run.network
    run.assert_term(
        "labeled", compute_cross_entropy(run.compute_probabilities("L", network=f), run.labels)
    )
    run.assert_term(
        "source", compute_cross_entropy(run.compute_probabilities("S"), run.soft_targets)
    )
    for term, student, teacher, view, targets, mixup_weight in [
        ("labeled_mixed", f, g, "L", F.one_hot(run.labels, 3), 0.3),
        ("source_mixed", g, f, "S", run.soft_targets, 0.7),
    ]:
        confidence, pseudo_labels = run.compute_probabilities("U", network=teacher).max(dim=1)
        confident_mask = confidence >= 0.8
        count = int(confident_mask.sum())
        assert 1 < count < 7
        mixed = (
            mixup_weight * run.inputs[view].flip(0)[:count]
            + (1 - mixup_weight) * run.inputs["U"][confident_mask]
        )
        mixed_targets = mixup_weight * targets.flip(0)[:count] + (1 - mixup_weight) * F.one_hot(
            pseudo_labels[confident_mask], 3
        )
        run.assert_term(
            term,
            compute_cross_entropy(run.compute_probabilities(mixed, network=student), mixed_targets),
        )

    first_head_parameters = [optimizer.param_groups[1]["params"][0] for optimizer in run.optimizers]
    assert list(map(id, first_head_parameters)) == [
        id(network.head.bottleneck.weight) for network in (f, g)
    ]
    assert [optimizer.param_groups[1]["lr"] for optimizer in run.optimizers] == pytest.approx(
        [0.001, 0.001]
    )
    outputs = run.method(run.inputs["U"])
    torch.testing.assert_close(
        outputs.logits.exp(),
        (run.compute_probabilities("U") + run.compute_probabilities("U", network=f)) / 2,
    )
    torch.testing.assert_close(outputs.z, 20 * run.compute_unit_features("U"))


def test_decota_pretrains_f_on_source_then_g_on_target():
    run = RecordingIteration("decota")
    method, x = run.method, run.inputs
    assert method.pretraining_steps == 2000 + 200
    run.number = 2000
    method.pretrain(run)
    f = method.target_network
    run.assert_term(
        "pretraining", compute_cross_entropy(run.compute_probabilities("S", network=f), run.labels)
    )
    torch.testing.assert_close(method.network(x["U"]).logits, f(x["U"]).logits)
    run.number = 2001
    method.pretrain(run)
    run.assert_term(
        "pretraining", compute_cross_entropy(run.compute_probabilities("L"), run.labels)
    )
    assert [optimizer.param_groups[1]["lr"] for optimizer in run.optimizers[-2:]] == [0.01, 0.01]


def test_mcl_losses_use_prototypes_from_previous_iteration():
    initial_prototypes = F.normalize(torch.randn(3, 8, generator=torch.Generator().manual_seed(1)))
    run = RecordingIteration(
        "mcl", prepare=lambda method: method.prototypes.copy_(initial_prototypes)
    )
    (u_weak, u_strong), (weak, strong) = (
        run.compute_unit_features("U", "U'").split(7),
        run.compute_probabilities("U", "U'").split(7),
    )
    sharpened = F.normalize(weak**1.25, p=1)
    confident = [i for i in range(7) if sharpened[i].max() >= 0.95]
    assert 0 < len(confident) < 7
    run.assert_term("pseudo_label", -sum(strong[i, weak[i].argmax()].log() for i in confident) / 7)
    run.assert_term("class_consistency", 0.2 * mcl.compute_class_consistency_loss(weak, strong))
    run.assert_term("transport", mcl.compute_transport_loss(initial_prototypes, u_weak, u_strong))
    means = torch.stack(
        [run.compute_unit_features("S")[run.labels == k].mean(dim=0) for k in range(3)]
    )
    torch.testing.assert_close(
        run.method.prototypes, F.normalize(0.9 * initial_prototypes + 0.1 * means)
    )


def test_mcl_disables_transport_and_momentum_in_early_steps():
    assert "transport" not in RecordingIteration("mcl", number=250).terms
    run = RecordingIteration("mcl", number=20, prepare=lambda method: method.prototypes.fill_(1))
    means = torch.stack(
        [run.compute_unit_features("S")[run.labels == k].mean(dim=0) for k in range(3)]
    )
    torch.testing.assert_close(run.method.prototypes, F.normalize(means))


def test_mcl_averaged_option_predicts_with_ema_weights():
    run = RecordingIteration(
        "mcl", averaged=True, prepare=lambda method: method.average.head.bottleneck.bias.zero_()
    )
    (average,) = run.method.predictors
    network = run.network
    torch.testing.assert_close(average.head.bottleneck.bias, 0.01 * network.head.bottleneck.bias)
    assert torch.equal(average.backbone[1].running_mean, network.backbone[1].running_mean)
