"""Model selection rules, which choose the step whose weights are saved."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from fewshift.networks.streams import LabeledSet
from fewshift.training.inference import Snapshot


@dataclass
class LastStep:
    """Selects the weights of the last step, without using any labels."""

    name: ClassVar[str] = "last step"
    steps: int
    interval: int  # steps between evaluations
    scores: list[tuple[int, float]] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)

    def is_evaluation_due(self, step: int) -> bool:
        return step % self.interval == 0 or step == self.steps

    def evaluate_snapshot(self, snapshot: Snapshot, step: int) -> None:
        pass

    def get_result(self) -> dict[str, Any]:
        return {"rule": self.name, "step": self.steps}

    def load_weights(self, method: nn.Module) -> None:
        """Load the selected weights into `method`, which holds the weights of the last step."""


@dataclass(kw_only=True)
class BestOnValidation(LastStep):
    """Selects the weights with the highest validation accuracy, preferring later steps on ties."""

    name: ClassVar[str] = "best on validation"
    validation: LabeledSet
    use_ppc: bool = False  # evaluate with the PPC classifier, for `--classifier ppc`

    def evaluate_snapshot(self, snapshot: Snapshot, step: int) -> None:
        outputs = snapshot.run_inference(self.validation.images)
        predicted = snapshot.predict_ppc(outputs) if self.use_ppc else outputs.predicted
        correct_count = int((predicted == self.validation.labels.cpu()).sum())
        self.scores.append((step, correct_count / len(predicted)))
        if self.get_result()["step"] == step:
            weights = snapshot.model.state_dict()
            self.weights = {name: value.clone() for name, value in weights.items()}

    def get_result(self) -> dict[str, Any]:
        step, accuracy = max(self.scores, key=lambda score: (score[1], score[0]))
        return {"rule": self.name, "step": step, "accuracy": accuracy, "scores": self.scores}

    def load_weights(self, method: nn.Module) -> None:
        method.load_state_dict(self.weights)
