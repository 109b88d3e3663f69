"""Inference over whole image sets, in evaluation mode without augmentation or gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fewshift.networks.image_sets import ImageSet, Indices
from fewshift.networks.network import Outputs
from fewshift.networks.streams import LabeledSet, split_batches
from fewshift.training.centres import Centres, compute_class_centres
from fewshift.training.correctors import Corrector, SourceOutputs
from fewshift.utils.processes import ProcessGroup

Result = TypeVar("Result")


@dataclass(frozen=True)
class TrainingData:
    class_count: int
    source: LabeledSet
    labeled: LabeledSet | None
    unlabeled: ImageSet


class InferenceOutputs(NamedTuple):
    """Features and logits on the CPU, with one row per image."""

    z: Tensor
    logits: Tensor

    @property
    def predicted(self) -> Tensor:
        return self.logits.argmax(dim=1)


class Snapshot:
    """Inference with the current weights. Results are cached for both evaluation and centres."""

    def __init__(self, model: nn.Module, data: TrainingData, processes: ProcessGroup) -> None:
        self.model = model
        self.data = data
        self._processes = processes

    def to_single_process(self) -> "Snapshot":
        """Return a snapshot whose inference runs only in the calling process."""
        return Snapshot(self.model, self.data, self._processes.to_single_process())

    def run_inference(self, images: ImageSet, limit: int | None = None) -> InferenceOutputs:
        batches = self._map_batches(
            lambda _, outputs: (outputs.z.cpu(), outputs.logits.cpu()), images, limit
        )
        return InferenceOutputs(*map(torch.cat, zip(*batches, strict=True)))

    def predict_corrections(
        self, corrector: Corrector, limit: int | None = None
    ) -> tuple[InferenceOutputs, Tensor]:
        """Return the outputs for the source set and the corrections for them, from one pass."""

        def compute_corrections(images: Tensor, outputs: Outputs) -> list[Tensor]:
            corrections = corrector(SourceOutputs(outputs.z, outputs.logits, lambda: images))
            return [tensor.cpu() for tensor in (outputs.z, outputs.logits, corrections)]

        batches = self._map_batches(compute_corrections, self.data.source.images, limit)
        z, logits, corrections = map(torch.cat, zip(*batches, strict=True))
        return InferenceOutputs(z, logits), corrections

    @torch.no_grad()
    def _map_batches(
        self,
        process_batch: Callable[[Tensor, Outputs], Result],
        images: ImageSet,
        limit: int | None,
    ) -> list[Result]:
        def run_batch(indices: Indices) -> Result:
            return process_batch(batch := images.get_unaugmented(indices), self.model(batch))

        was_training = self.model.training
        self.model.eval()
        try:
            return self._processes.map(run_batch, split_batches(images, limit))
        finally:
            self.model.train(was_training)

    @cached_property
    def unlabeled(self) -> InferenceOutputs:
        return self.run_inference(self.data.unlabeled)

    def unlabeled_centres(self, labels: Tensor) -> Centres:
        return compute_class_centres(self.unlabeled.z, labels, self.data.class_count)

    @cached_property
    def labeled_centres(self) -> Centres:
        labeled = self.data.labeled
        assert labeled
        return compute_class_centres(
            self.run_inference(labeled.images).z, labeled.labels.cpu(), self.data.class_count
        )

    @cached_property
    def pseudo_centres(self) -> Centres:
        """The pseudo centres (Eq. 6 and 8). A class never predicted uses its labelled centre."""
        centres = self.unlabeled_centres(self.unlabeled.predicted)
        if self.data.labeled is None or centres.present.all():
            return centres
        return centres.fill_missing(self.labeled_centres)

    def predict_ppc(self, outputs: InferenceOutputs) -> Tensor:
        """Return the class index of the nearest pseudo centre for each image."""
        return self.pseudo_centres.predict_probabilities(outputs.z, temperature=1).argmax(dim=1)
