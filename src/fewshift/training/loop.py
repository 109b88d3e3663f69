"""The training loop. It interacts with methods only through `Method` and `Iteration`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from fewshift.methods.base import Method, Term
from fewshift.networks.hardware import Hardware
from fewshift.networks.streams import Batch, LabeledBatch, Stream, StreamId
from fewshift.training.adaptation import SourceLabelAdaptation
from fewshift.training.centres import Centres
from fewshift.training.checkpoints import Checkpoints, CheckpointState
from fewshift.training.correctors import SourceOutputs
from fewshift.training.gradients import average_gradients, broadcast_buffers
from fewshift.training.inference import Snapshot, TrainingData
from fewshift.training.losses import LossLog, create_divergence_error
from fewshift.training.selection import LastStep
from fewshift.training.state import get_method_tensors, get_parameters, restore_method
from fewshift.utils.errors import InputError
from fewshift.utils.processes import SINGLE_PROCESS, ProcessGroup
from fewshift.utils.progress import ProgressEvent, notify_callbacks, track_progress

_HISTORY_ROW_COUNT = 200
_CHECK_INTERVAL_STEPS = 20

Monitor = Callable[[Snapshot], dict[str, float]]


def compute_lr_factor(schedule_step: int) -> float:
    """Return the paper's learning-rate decay factor, which is independent of the total steps."""
    return float((1 + 1e-4 * schedule_step) ** -0.75)


def derive_network_seed(seed: int, batch_number: int) -> int:
    """Return the PyTorch seed for one step. `batch_number` 0 seeds the weight initialisation."""
    return int(np.random.SeedSequence([seed, StreamId.NETWORK, batch_number]).generate_state(1)[0])


@dataclass
class Trainer:
    """Runs a method's pretraining steps, followed by `selection.steps` training steps."""

    method: Method
    data: TrainingData
    sla: SourceLabelAdaptation | None
    selection: LastStep
    hardware: Hardware
    seed: int
    batch_sizes: tuple[int, int, int]  # source, labelled, unlabelled
    processes: ProcessGroup = SINGLE_PROCESS
    # Called at every evaluation. Its metrics are recorded but do not affect training.
    monitor: Monitor | None = None
    losses: LossLog = field(default_factory=LossLog, init=False)
    source_targets_called: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        data = self.data
        sets = data.source.images, data.labeled.images if data.labeled else None, data.unlabeled
        self.streams = {
            stream_id: Stream(images, stream_id, self.seed, batch_size)
            for stream_id, images, batch_size in zip(StreamId, sets, self.batch_sizes, strict=False)
            if images
        }
        groups = [group for optimizer in self.method.optimizers for group in optimizer.param_groups]
        self._base_learning_rates = [(group, group["lr"]) for group in groups]
        self._curve: list[dict[str, float]] = []
        self._last_step = -self.method.pretraining_steps  # last completed step; ≤ 0 in pretraining
        self._reset_snapshot()

    def _reset_snapshot(self) -> None:
        """Discard the cached inference results. Required after every weight update."""
        self.snapshot = Snapshot(self.method, self.data, self.processes)

    def run(self, checkpoints: Checkpoints | None = None) -> dict[str, Any]:
        """Train and return the run's metrics. `method` keeps the weights of the last step."""
        steps, pretraining_steps = self.selection.steps, self.method.pretraining_steps
        self.method.train()
        if checkpoints and (state := checkpoints.load()):
            self._restore_state(state)
        else:
            self._run_periodic_tasks()
        with track_progress(
            "Training", pretraining_steps + steps, done=pretraining_steps + self._last_step
        ) as advance:
            while self._last_step < steps:
                self.run_step()
                if checkpoints and checkpoints.should_save(last=self._last_step == steps):
                    self._require_finite()
                    checkpoints.save(self._get_state())
                advance(1)
        self._require_finite()
        self.method.eval()
        record: dict[str, Any] = {
            "selection": self.selection.get_result(),
            "losses": self.losses.history,
        }
        record |= {"pretraining_steps": pretraining_steps} if pretraining_steps else {}
        return record | ({"curve": self._curve} if self.monitor else {})

    def load_selected_weights(self) -> None:
        self.selection.load_weights(self.method)
        self._reset_snapshot()

    def run_step(self) -> None:
        step, steps = self._last_step + 1, self.selection.steps
        self.take_step(step)
        self._last_step = step
        if step == min(steps, _CHECK_INTERVAL_STEPS):
            self._require_source_targets_call()
        if step == steps or step % max(1, steps // _HISTORY_ROW_COUNT) == 0:
            notify_callbacks(ProgressEvent(step, steps, self.losses.close_window(step)))
        elif step % _CHECK_INTERVAL_STEPS == 0:
            self.losses.flush()
        self._run_periodic_tasks()

    def take_step(self, step: int) -> None:
        """Run one iteration without evaluation or checkpointing. `step` < 1 is pretraining."""
        steps, processes = self.selection.steps, self.processes
        is_pretraining = step < 1
        number = step + self.method.pretraining_steps if is_pretraining else step
        schedule_step = (
            self.sla.get_schedule_step(step) if self.sla and not is_pretraining else number - 1
        )
        for group, base_learning_rate in self._base_learning_rates:
            group["lr"] = base_learning_rate * compute_lr_factor(schedule_step)
        # Pretraining uses batch numbers after the last training step, so that step n gets the same
        # batch in every method, with or without pretraining.
        batch_number = (steps * is_pretraining + number - 1) * processes.count + processes.rank + 1
        self.hardware.set_seed(derive_network_seed(self.seed, batch_number))
        sla = self.sla if self.sla and self.sla.get_alpha(step) else None
        iteration = _Iteration(self, number, batch_number, sla)
        (self.method.pretrain if is_pretraining else self.method.iterate)(iteration)
        broadcast_buffers(self.method, processes.count)
        self._reset_snapshot()

    def _run_periodic_tasks(self) -> None:
        step, snapshot = self._last_step, self.snapshot
        if step > 0 and self.selection.is_evaluation_due(step):
            self.selection.evaluate_snapshot(snapshot, step)
            if self.monitor:
                self._curve.append({"step": step, **self.monitor(snapshot)})
        if self.sla and step < self.selection.steps and self.sla.is_refresh_due(step):
            self.sla.corrector.refresh(snapshot)

    def _require_source_targets_call(self) -> None:
        if self.sla and self.sla.alpha and not self.source_targets_called:
            raise InputError(
                f"{self.method.title} has not called `iteration.source_targets` in "
                f"{self._last_step} steps, so SLA has no effect. Use its result as the targets of "
                "the source loss, or disable SLA."
            )

    def _require_finite(self) -> None:
        """Check both losses and weights, because a finite loss can have a non-finite gradient."""
        self.losses.flush()
        for name, value in self.method.named_parameters():
            if not value.isfinite().all():
                raise create_divergence_error(f"the weight {name!r}", self._last_step)

    def _get_state(self) -> CheckpointState:
        tensor_groups = get_method_tensors(self.method) | {"selected": self.selection.weights}
        if self.sla and self.sla.corrector.centres:
            tensor_groups["centres"] = self.sla.corrector.centres._asdict()
        metadata = {"losses": self.losses.get_state(), "scores": self.selection.scores}
        return CheckpointState(
            tensor_groups, {"step": self._last_step, "curve": self._curve, **metadata}
        )

    def _restore_state(self, state: CheckpointState) -> None:
        tensor_groups, metadata = state
        restore_method(self.method, tensor_groups)
        self._reset_snapshot()
        self.selection.weights = tensor_groups.get("selected", {})
        if self.sla and "centres" in tensor_groups:
            self.sla.corrector.centres = Centres(**tensor_groups["centres"])
        self._last_step, self._curve = metadata["step"], metadata["curve"]
        self.losses.restore_state(metadata["losses"])
        self.selection.scores = [tuple(score) for score in metadata["scores"]]


@dataclass
class _Iteration:
    """The implementation of `Iteration`. Batches are created lazily."""

    _trainer: Trainer
    number: int
    _batch_number: int
    _sla: SourceLabelAdaptation | None  # None while alpha is 0

    def _create_source_batch(self) -> LabeledBatch:
        labels = self._trainer.data.source.labels
        return self._trainer.streams[StreamId.SOURCE].sample_labeled_batch(
            self._batch_number, labels
        )

    @cached_property
    def source(self) -> LabeledBatch:
        return self._create_source_batch()

    @cached_property
    def labeled(self) -> LabeledBatch | None:
        if (labeled := self._trainer.data.labeled) is None:
            return None
        return self._trainer.streams[StreamId.LABELED].sample_labeled_batch(
            self._batch_number, labeled.labels
        )

    @cached_property
    def unlabeled(self) -> Batch:
        return self._trainer.streams[StreamId.UNLABELED].sample_batch(self._batch_number)

    @torch.no_grad()
    def source_targets(self, z: Tensor, labels: Tensor) -> Tensor:
        self._trainer.source_targets_called = True
        if self._sla is None:
            return labels
        logits = self._trainer.method.network.head.classifier(z)
        # A new batch has the same seed, so it reproduces the augmentation that the method used.
        source = SourceOutputs(z, logits, images=lambda: self._create_source_batch().weak())
        targets, metrics = self._sla.adapt_targets(self.number, source, labels)
        self._trainer.losses.add(self.number, metrics)
        return targets

    def step(self, optimizer: Optimizer, **terms: Term) -> None:
        weighted_terms = {
            name: term if isinstance(term, tuple) else (1, term) for name, term in terms.items()
        }
        self._trainer.losses.add(
            self.number, {name: loss for name, (_, loss) in weighted_terms.items()}
        )
        weighted_losses = [
            loss if weight == 1 else weight * loss for weight, loss in weighted_terms.values()
        ]
        optimizer.zero_grad()
        torch.stack(weighted_losses).sum().backward()
        average_gradients(get_parameters(optimizer), self._trainer.processes.count)
        optimizer.step()
