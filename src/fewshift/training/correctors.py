"""SLA's label correctors, each of which implements g_c in Eq. 5."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from fewshift.networks.network import Network
from fewshift.training.centres import Centres


class TargetCentres(Protocol):
    """The target-domain class centres under the current model weights."""

    @property
    def pseudo_centres(self) -> Centres: ...
    @property
    def labeled_centres(self) -> Centres: ...
    def unlabeled_centres(self, labels: Tensor) -> Centres: ...


class SourceOutputs(NamedTuple):
    """The outputs of a forward pass over a source batch, and a callable that returns its inputs."""

    z: Tensor
    logits: Tensor
    images: Callable[[], Tensor]


class Corrector(ABC):
    centres: Centres | None = None  # the only state that is checkpointed

    def refresh(self, target: TargetCentres) -> None:  # noqa: B027
        """Update the corrector's state. Called after the warm-up, then every `interval` steps."""

    @abstractmethod
    def __call__(self, source: SourceOutputs) -> Tensor:
        """Return class probabilities of shape (n, class_count)."""


class PseudoCentres(Corrector):
    """PPC, the paper's corrector: a protonet with centres from pseudo-labelled target images."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature

    def refresh(self, target: TargetCentres) -> None:
        self.centres = target.pseudo_centres

    def __call__(self, source: SourceOutputs) -> Tensor:
        assert self.centres
        self.centres = self.centres.to(source.z.device)
        return self.centres.predict_probabilities(source.z, self._temperature)


class LabeledCentres(PseudoCentres):
    """A protonet with centres from the labelled target images."""

    def refresh(self, target: TargetCentres) -> None:
        self.centres = target.labeled_centres


class SelfPrediction(Corrector):
    """Uses the model's predictions as corrections (Eq. 3 and 4), following Reed et al. (2015)."""

    def __call__(self, source: SourceOutputs) -> Tensor:
        return source.logits.softmax(dim=1)


class IdealCentres(PseudoCentres):
    """Oracle: a protonet with centres from the ground truth of the unlabelled images."""

    def __init__(self, temperature: float, true_labels: Tensor) -> None:
        super().__init__(temperature)
        self._true_labels = true_labels

    def refresh(self, target: TargetCentres) -> None:
        self.centres = target.unlabeled_centres(self._true_labels)


class IdealModel(Corrector):
    """Oracle (Eq. 2): a frozen network trained on the ground truth of all target images."""

    def __init__(self, network: Network) -> None:
        self._network = network.eval()

    def __call__(self, source: SourceOutputs) -> Tensor:
        logits: Tensor = self._network(source.images()).logits
        return logits.softmax(dim=1)
