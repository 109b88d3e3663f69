"""The interface between a method and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fewshift.methods.user_code import record_user_sources
from fewshift.networks.network import Network, Outputs
from fewshift.networks.streams import Batch, LabeledBatch
from fewshift.options.learner import MethodOptions

Term = Tensor | tuple[float, Tensor]  # a loss, or (weight, loss)
PAPER_CLASS_COUNT = 65  # the number of classes in Office-Home


def scale_weight_by_class_count(paper_weight: float, class_count: int) -> float:
    """Scale `paper_weight` down in proportion when `class_count` is below `PAPER_CLASS_COUNT`.

    A loss averaged over fewer classes is larger, and would collapse all predictions to one class.
    """
    return paper_weight * min(1, class_count / PAPER_CLASS_COUNT)


class Iteration(Protocol):
    """The batches and operations available to a method in one training iteration.

    The interface is the same in every mode, with or without SLA.
    """

    @property
    def number(self) -> int:
        """The 1-based iteration number. It restarts at 1 after pretraining."""

    @property
    def source(self) -> LabeledBatch:
        """The source batch."""

    @property
    def labeled(self) -> LabeledBatch | None:
        """The labelled target batch, or None if there are no target labels."""

    @property
    def unlabeled(self) -> Batch:
        """The unlabelled target batch. Available only if the method sets `needs_unlabeled`."""

    def source_targets(self, z: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy targets for the source batch.

        Parameters
        ----------
        z : Tensor of shape (batch_size, feature_count)
            The normalised features from the forward pass over the source batch.
        labels : Tensor of shape (batch_size,)
            The class indices of the source batch.

        Returns
        -------
        Tensor of shape (batch_size,) or (batch_size, class_count)
            `labels` unchanged, or SLA's soft labels if SLA is active at this step.
        """

    def step(self, optimizer: Optimizer, **terms: Term) -> None:
        """Take one optimizer step on the weighted sum of `terms`.

        Parameters
        ----------
        optimizer : torch.optim.Optimizer
            The optimizer to step. Its gradients are zeroed before the backward pass.
        **terms : Tensor or tuple of (float, Tensor)
            Scalar losses, each optionally as `(weight, loss)`. Each loss is logged under its
            keyword, unweighted. Training stops if a loss is not finite.
        """


@dataclass(frozen=True)
class Setup:
    """The run settings passed to a method's constructor.

    Attributes
    ----------
    new_network : callable
        Returns a new `Network` on `device`, with a newly initialised head.
    backbone_rate : float
        The base learning rate of the backbone.
    head_rate : float
        The base learning rate of the head.
    steps : int
        The number of training iterations, excluding pretraining.
    device : torch.device
        The training device.
    """

    new_network: Callable[[], Network]
    backbone_rate: float
    head_rate: float
    steps: int
    device: torch.device


class BatchShares(NamedTuple):
    """The batch size of each stream, as a multiple of `--batch-size`."""

    source: float = 1
    labeled: float = 1
    unlabeled: float = 1


class Method(nn.Module, ABC):
    """Base class for methods. A subclass must implement `iterate`.

    Modules, buffers and optimizers that are attributes are checkpointed. Other state is not.

    Parameters
    ----------
    setup : Setup
        The network factory, learning rates, step count and device of the run.
    options : MethodOptions
        The method's hyperparameters, as an instance of `Options`.

    Attributes
    ----------
    network : Network
        The network that is trained on the source domain.
    optimizer : torch.optim.Optimizer
        The result of `paper_sgd` for the backbone and head of `network`.
    title : str
        The display name in summaries and tables. Defaults to the class name.
    needs_unlabeled : bool, default=True
        Whether the method requires unlabelled target images.
    needs_labeled : bool, default=False
        Whether the method requires labelled target images.
    batch_shares : BatchShares, default=(1, 1, 1)
        The source, labelled and unlabelled batch sizes, as multiples of `--batch-size`.
    Options : type of MethodOptions
        The pydantic model that validates `--method-options`.
    pretraining_steps : int, default=0
        The number of calls to `pretrain` before the first call to `iterate`.
    """

    title: ClassVar[str]
    needs_unlabeled: ClassVar[bool] = True
    needs_labeled: ClassVar[bool] = False
    batch_shares: ClassVar[BatchShares] = BatchShares()
    Options: ClassVar[type[MethodOptions]] = MethodOptions
    pretraining_steps: int = 0

    def __init_subclass__(cls) -> None:
        cls.title = cls.__dict__.get("title", cls.__name__)
        record_user_sources(cls)

    def __init__(self, setup: Setup, options: MethodOptions) -> None:
        super().__init__()
        self.setup = setup
        self.options = options
        self.network = setup.new_network()
        self.optimizer = paper_sgd(
            (self.network.backbone, setup.backbone_rate), (self.network.head, setup.head_rate)
        )

    @property
    def optimizers(self) -> list[Optimizer]:
        """All optimizer attributes. The training loop schedules and checkpoints them."""
        return [value for value in vars(self).values() if isinstance(value, Optimizer)]

    @property
    def predictors(self) -> list[Network]:
        """The networks whose probabilities are averaged for prediction."""
        return [self.network]

    @abstractmethod
    def iterate(self, iteration: Iteration) -> None:
        """Train on one batch from each stream.

        Parameters
        ----------
        iteration : Iteration
            Provides the batches. Every weight update must use `iteration.step`.
        """

    def pretrain(self, iteration: Iteration) -> None:
        """Run one pretraining iteration. Called `pretraining_steps` times before `iterate`.

        Parameters
        ----------
        iteration : Iteration
            Provides the batches. SLA is inactive during pretraining.

        Raises
        ------
        NotImplementedError
            If the subclass does not override this method.
        """
        raise NotImplementedError(
            f"{self.title} has pretraining_steps={self.pretraining_steps} "
            "but does not define `pretrain`"
        )

    def forward(self, inputs: Tensor) -> Outputs:
        """Run the networks for evaluation and for computing SLA's class centres.

        Parameters
        ----------
        inputs : Tensor of shape (batch_size, ...)
            Images, cached activations or features, depending on the mode.

        Returns
        -------
        Outputs
            The features `h` and `z` of `network`, and `logits` of shape (batch_size, class_count)
            whose softmax is the mean probability over `predictors`.
        """
        networks = dict.fromkeys([self.network, *self.predictors])
        outputs = {network: network(inputs) for network in networks}
        logits = Outputs.mean([outputs[network] for network in self.predictors]).logits
        primary_outputs: Outputs = outputs[self.network]
        return primary_outputs._replace(logits=logits)


def paper_sgd(*module_learning_rates: tuple[nn.Module, float]) -> Optimizer:
    """Create the paper's optimizer: SGD with Nesterov momentum 0.9 and weight decay 5e-4.

    Parameters
    ----------
    *module_learning_rates : tuple of (torch.nn.Module, float)
        Each module to optimize, with its base learning rate.

    Returns
    -------
    torch.optim.Optimizer
        An optimizer with one parameter group per module.
    """
    groups = [
        {"params": module.parameters(), "lr": learning_rate}
        for module, learning_rate in module_learning_rates
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)
    # The fused kernel requires momentum buffers for all parameters or for none. Allocate them now,
    # because some parameters may have no gradient in a step.
    for module, _ in module_learning_rates:
        for parameter in module.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
