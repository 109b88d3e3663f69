"""Build a `Trainer` from a `TrainingPlan`, and extract the head weights after training."""

import torch
from torch import nn

from fewshift.data.dataset import Dataset
from fewshift.methods.base import Setup
from fewshift.networks.backbone import Arrays, to_array
from fewshift.networks.network import BOTTLENECK_WIDTH, Head, Network
from fewshift.networks.streams import LabeledSet
from fewshift.options.inputs import Role
from fewshift.training.adaptation import SourceLabelAdaptation
from fewshift.training.correctors import Corrector, LabeledCentres, PseudoCentres, SelfPrediction
from fewshift.training.inference import TrainingData
from fewshift.training.loop import Trainer, derive_network_seed
from fewshift.training.modes import Mode
from fewshift.training.plan import TrainingPlan
from fewshift.training.selection import BestOnValidation, LastStep
from fewshift.utils.processes import get_process_group


def build_trainer(
    plan: TrainingPlan,
    task: Dataset,
    mode: Mode,
    initial_classifier: Arrays | None = None,
    oracle: Corrector | None = None,
) -> Trainer:
    """Return a `Trainer` for `plan`.

    `initial_classifier` holds a classifier's initial weight and bias, and disables the bottleneck.
    """
    hardware, device, class_count = mode.hardware, mode.hardware.device, len(task.classes)

    def create_labeled_set(role: Role) -> LabeledSet:
        labels = torch.tensor(task.get_labels(role), device=device)
        return LabeledSet(mode.create_image_set(task.get_images(role), role), labels)

    def create_network() -> Network:
        width = BOTTLENECK_WIDTH if plan.bottleneck and not initial_classifier else None
        head = Head(mode.width, class_count, width, bias=bool(initial_classifier))
        if initial_classifier:
            head.classifier.load_state_dict(
                {k: torch.tensor(v) for k, v in initial_classifier.items()}
            )
        return Network(mode.create_trainable_backbone(), head).to(device)

    labeled = create_labeled_set("labeled") if task.sets["labeled"] else None
    unlabeled = mode.create_image_set(task.get_images("unlabeled"), "unlabeled")
    data = TrainingData(class_count, create_labeled_set("source"), labeled, unlabeled)
    hardware.set_seed(derive_network_seed(plan.seed, 0))
    setup = Setup(create_network, plan.backbone_rate, plan.head_rate, plan.steps, device)
    method = plan.method(setup, plan.method_options).to(device)
    sla = None
    if plan.sla:
        schedule = plan.warmup, plan.interval, plan.alpha_ramp
        sla = SourceLabelAdaptation(oracle or _create_corrector(plan), plan.alpha, *schedule)
    selection = LastStep(plan.steps, plan.validation_interval)
    if task.sets["validation"]:
        selection = BestOnValidation(
            plan.steps,
            plan.validation_interval,
            validation=create_labeled_set("validation"),
            use_ppc=plan.classifier == "ppc",
        )
    processes = (
        get_process_group() if mode.is_data_parallel else get_process_group().to_single_process()
    )
    return Trainer(method, data, sla, selection, hardware, plan.seed, plan.batch_sizes, processes)


def _create_corrector(plan: TrainingPlan) -> Corrector:
    if plan.corrector == "self":
        return SelfPrediction()
    corrector_class = {"ppc": PseudoCentres, "labeled-centres": LabeledCentres}[plan.corrector]
    return corrector_class(plan.temperature)


def load_selected_networks(plan: TrainingPlan, trainer: Trainer) -> tuple[list[Network], Arrays]:
    """Load the selected weights. Return the predictor networks and any PPC classifier tensors."""
    trainer.load_selected_weights()
    if plan.classifier != "ppc":
        return trainer.method.predictors, {}
    points, present = trainer.snapshot.pseudo_centres
    ppc_tensors = {
        "centres": points,
        "present": present,
        "temperature": torch.tensor(plan.temperature),
    }
    return [trainer.method.network], {
        f"classifier.{k}": to_array(v) for k, v in ppc_tensors.items()
    }


def get_head_tensors(networks: list[Network], ppc_tensors: Arrays) -> Arrays:
    """Return the head tensors, named as in a saved model. `ppc_tensors` replace the classifier."""
    heads = [network.head for network in networks]
    state = (heads[0] if len(heads) == 1 else nn.ModuleList(heads)).state_dict()
    head_state = {
        k: v for k, v in state.items() if not (ppc_tensors and k.startswith("classifier."))
    }
    return {name: to_array(value) for name, value in head_state.items()} | ppc_tensors
