"""The paper's methods, and users' own, as a learner: one loop of batches and steps."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fewshift.data.dataset import Dataset
from fewshift.evaluation.review import ReviewSample, select_review_threshold
from fewshift.features.store import FeatureSource, ImageStore
from fewshift.methods.loading import load_method_class
from fewshift.methods.user_code import hash_user_code
from fewshift.model.decision_rule import DecisionRule
from fewshift.model.head import Head
from fewshift.model.held_out import HeldOutPredictions
from fewshift.model.results import TrainingResults
from fewshift.networks.backbone import Arrays
from fewshift.networks.hardware import Hardware
from fewshift.networks.layer_split import get_trainable_layers
from fewshift.networks.pretrained import make_backbone
from fewshift.options.encoder import EncoderOptions
from fewshift.options.learner import LearnerOptions
from fewshift.options.loading import load_method_options
from fewshift.options.presets import INEFFECTIVE_WHEN_FROZEN
from fewshift.solvers.baselines import Baselines
from fewshift.solvers.neighbours import compute_group_weights
from fewshift.training import assembly, duration
from fewshift.training.checkpoints import Checkpoints
from fewshift.training.last_blocks import LastBlocksMode
from fewshift.training.modes import FinetuneMode, FrozenMode, Mode, PixelOptions
from fewshift.training.monitor import GroundTruthMonitor, build_oracle_corrector
from fewshift.training.plan import TrainingPlan, resolve_warmup
from fewshift.utils.arrays import Floats, Integers, softmax
from fewshift.utils.errors import InputError
from fewshift.utils.processes import get_process_group, run_locally
from fewshift.utils.progress import suppress_progress
from fewshift.utils.timing import time_call
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import TRAINING_VERSION, CheckpointFile, Fitted, Learner, Monitoring
from fewshift.workflow.solver_learner import fit_initial_classifier

# In finetune mode each costs a pass. Sets are ordered by digest, so their start is a fair draw.
_MAX_REPORTED_CORRECTIONS = {"frozen": None, "finetune": 3000}
_RESOLVED_OPTIONS = ("backbone_rate", "warmup", "interval", "validation_interval")


class LoopLearner(Learner):
    def __init__(self, options: LearnerOptions) -> None:
        super().__init__(options)
        self._method = load_method_class(
            options.method
        )  # once, so that an edit cannot reach a live run
        self.title = self._method.title
        self.method_options = load_method_options(options, self._method.Options)
        users = {
            self.title: self._method.needs_unlabeled,
            "SLA": options.sla and options.corrector == "ppc",
            "--warm-start": options.warm_start,
            "--classifier ppc": options.classifier == "ppc",
        }
        self._user_of_unlabeled = next((name for name, uses in users.items() if uses), None)
        self.uses_unlabeled = bool(self._user_of_unlabeled)

    def require_inputs(self, given: Collection[str], no_unlabeled_reason: str) -> None:
        if "source" not in given or "old_predictions" in given:
            raise InputError(
                f"{self.title} needs --source, and cannot use --old-predictions. The default "
                "method has neither limit."
            )
        if self.uses_unlabeled and "unlabeled" not in given:
            raise InputError(
                f"{self._user_of_unlabeled} needs unlabelled target images, and "
                f"{no_unlabeled_reason}. To train without any, use --method st --no-sla."
            )
        by_centres = self.options.sla and self.options.corrector == "labeled-centres"
        if "labeled" not in given and (self._method.needs_labeled or by_centres):
            user = self.title if self._method.needs_labeled else "--corrector labeled-centres"
            raise InputError(f"{user} needs labelled target images, in --labeled.")

    def get_option_warning(self) -> str | None:
        reason = INEFFECTIVE_WHEN_FROZEN.get(self.options.method)
        if not (reason and self.options.mode == "frozen"):
            return None
        return (
            f"On frozen features {self.title} does no better than S+T: {reason}. To let it act, "
            "add --mode finetune --last-blocks 2."
        )

    def open_store(self, options: EncoderOptions, with_weights: bool = True) -> ImageStore:
        own = self.options
        if own.mode == "frozen":
            return super().open_store(options, with_weights)
        hardware = Hardware.select(options.device, options.precision)
        backbone = make_backbone(options, hardware, with_weights)
        if own.last_blocks and (tail := get_trainable_layers(backbone.module, own.last_blocks)):
            return LastBlocksMode(backbone, tail)
        if own.last_blocks:
            backbone.freeze_early_blocks(own.last_blocks)
        elif backbone.patch_embedding:
            # Its gradient can dwarf all others, and SGD then wrecks it (Kumar et al., 2022).
            backbone.patch_embedding.requires_grad_(False)
        return FinetuneMode(
            backbone, PixelOptions(*(getattr(own, name) for name in PixelOptions._fields))
        )

    def resolve_options(self, data: EncodedDataset | None = None) -> dict[str, Any]:
        resolved = super().resolve_options() | {"warmup": resolve_warmup(self.options)}
        if data:
            plan = self._build_plan(
                closed := data.dataset.drop_none_labels(), self._create_mode(data.store, closed)
            )
            resolved |= {name: getattr(plan, name) for name in _RESOLVED_OPTIONS}
        return resolved

    def hash_code(self) -> str | None:
        own = hash_user_code(self._method)
        return None if own is None else f"{TRAINING_VERSION}{own}"

    def fit(
        self,
        data: EncodedDataset,
        checkpoint: CheckpointFile | None = None,
        *,
        assess: bool = True,
        ground_truth: Sequence[int] | None = None,
    ) -> Fitted:
        closed = EncodedDataset(self._remove_none_class(data.dataset), data.store)
        mode = self._create_mode(data.store, closed.dataset)
        hardware, plan = mode.hardware, self._build_plan(closed.dataset, mode)
        start: Arrays | None = (
            fit_initial_classifier(closed, self.options) if self.options.warm_start else None
        )
        with hardware.fork_rng(), hardware.disable_tf32():
            oracle = (
                build_oracle_corrector(plan, closed.dataset, mode, ground_truth)
                if ground_truth
                else None
            )
            trainer = assembly.build_trainer(plan, closed.dataset, mode, start, oracle)
            monitor = (
                GroundTruthMonitor(trainer, plan, closed.dataset, ground_truth)
                if ground_truth
                else None
            )
            record = trainer.run(checkpoint and Checkpoints(*checkpoint, get_process_group()))
            monitoring = None
            if monitor:
                scores, arrays = monitor.finish(record)
                monitoring = Monitoring(scores, record["curve"], arrays)
            networks, ppc = assembly.load_selected_networks(plan, trainer)
            store = mode.export_features(networks)
        head = Head(assembly.get_head_tensors(networks, ppc), store.width)
        rule, held_out = DecisionRule(), _predict_validation_set(closed.dataset, store, head)
        if precision := self.options.min_precision:
            record["review"] = select_review_threshold(
                _to_review_sample(held_out), precision, "--validation"
            )
            rule = DecisionRule(review_below=record["review"].threshold)

        def corrections() -> Floats | None:
            if not (trainer.sla and plan.alpha):
                return None
            limit = _MAX_REPORTED_CORRECTIONS[self.options.mode]
            return (
                trainer.snapshot.to_single_process()
                .predict_corrections(trainer.sla.corrector, limit)[1]
                .numpy()
            )

        def baselines(features: Floats) -> dict[str, Integers]:
            labeled = EncodedDataset(
                replace(closed.dataset, sets=closed.dataset.sets | {"unlabeled": []}), data.store
            )
            return Baselines(labeled.problem).predict_all(labeled.labels, features)

        results = TrainingResults(**record, doubtful_labels=[])
        fitted = Fitted(head, rule, store, results, baselines, corrections, monitoring, held_out)
        return self.add_recall_guarantees(fitted, data.dataset.label_space, "--validation")

    def estimate_training_seconds(
        self, dataset: Dataset, store: ImageStore, seconds_per_image: float, monitored: bool = False
    ) -> float:
        dataset = self._remove_none_class(dataset)
        one_image = dict.fromkeys(dataset.sets, dataset.sets["source"][:1])  # no other is prepared
        mode = self._create_mode(store, replace(dataset, sets=one_image))
        plan = self._build_plan(dataset, mode)
        with run_locally():  # each process stops by its own clock, so none may wait for another
            store.add_images(dataset.get_images("source")[:1])
            seconds = duration.time_steps(plan, dataset, mode)
        seconds *= 2 if plan.corrector == "ideal-model" else 1  # that model is trained first
        if self.options.mode == "frozen":
            return seconds
        if isinstance(mode, LastBlocksMode):
            some = dataset.get_images("source")[:1] * 64
            with run_locally(), suppress_progress():
                seconds_per_image = time_call(lambda: mode.get_features(some)) / len(some)
        swept = duration.count_inference_images(plan, dataset, monitored)
        swept += len(dataset.get_images("source", "unlabeled")) * self.options.warm_start
        return seconds + seconds_per_image * swept

    def _remove_none_class(self, dataset: Dataset) -> Dataset:
        """A set that has only images labelled `(none)` is empty to these methods."""
        dataset = dataset.drop_none_labels()
        self.require_inputs(
            [role for role, examples in dataset.sets.items() if examples], "there are none"
        )
        return dataset

    def _create_mode(self, store: FeatureSource, dataset: Dataset) -> Mode:
        if isinstance(store, FinetuneMode | LastBlocksMode):
            return store
        return FrozenMode(store, dataset, self.options.feature_dropout)

    def _build_plan(self, dataset: Dataset, mode: Mode) -> TrainingPlan:
        sizes = {role: len(examples) for role, examples in dataset.sets.items()}
        return TrainingPlan.from_options(
            self.options, self._method, self.method_options, mode, sizes
        )


def _predict_validation_set(
    dataset: Dataset, store: FeatureSource, head: Head
) -> HeldOutPredictions | None:
    """The validation images are the only labelled ones that the loop does not train on."""
    if not (examples := dataset.sets["validation"]):
        return None
    probabilities = softmax(
        head.compute_logits(store.get_features(dataset.get_images("validation")))
    )
    groups = np.unique([example.group_id for example in examples], return_inverse=True)[1]
    return HeldOutPredictions(examples, probabilities, probabilities.argmax(axis=1), groups)


def _to_review_sample(held_out: HeldOutPredictions | None) -> ReviewSample:
    if not held_out:
        return ReviewSample.empty()
    is_correct = held_out.predictions == [example.label for example in held_out.examples]
    weights = compute_group_weights(held_out.groups)
    return ReviewSample(held_out.probabilities.max(axis=1), is_correct, weights)
