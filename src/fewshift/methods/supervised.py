"""The supervised loss shared by most methods."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fewshift.methods.base import Iteration, Method
from fewshift.networks.network import Outputs
from fewshift.options.learner import MethodOptions


class SupervisedOptions(MethodOptions):
    """The hyperparameters of `Supervised`. Subclass it to add more.

    Attributes
    ----------
    joint_pass : bool, default=False
        Whether to concatenate the source and labelled target batches into one forward pass, as
        the methods' official implementations do.
    """

    joint_pass: bool = False


class SupervisedLoss(NamedTuple):
    terms: dict[str, Tensor]
    source: Outputs


class Supervised(Method):
    """Base class for methods that use the standard supervised loss.

    Parameters
    ----------
    setup : Setup
        The network factory, learning rates, step count and device of the run.
    options : SupervisedOptions
        The method's hyperparameters.
    """

    Options: ClassVar[type[MethodOptions]] = SupervisedOptions
    options: SupervisedOptions

    def supervised(self, iteration: Iteration) -> SupervisedLoss:
        """Compute the supervised loss ½(L_s + L_l), or L_s if there are no target labels.

        Unless `options.joint_pass` is set, each batch has a separate forward pass, so BatchNorm
        uses per-domain batch statistics.

        Parameters
        ----------
        iteration : Iteration
            Provides the source batch, its targets and the labelled target batch.

        Returns
        -------
        terms : dict of str to Tensor
            The weighted scalar losses for `iteration.step`: "source" and, if there are target
            labels, "labeled".
        source : Outputs
            The network outputs for the source batch.
        """
        batches = [batch for batch in (iteration.source, iteration.labeled) if batch]
        views = [batch.weak() for batch in batches]
        if self.options.joint_pass:
            outputs = self.network(torch.cat(views)).split([len(view) for view in views])
        else:
            outputs = [self.network(view) for view in views]
        targets = [batch.labels for batch in batches]
        targets[0] = iteration.source_targets(outputs[0].z, targets[0])
        terms = {
            name: F.cross_entropy(output.logits, target) / len(batches)
            for name, output, target in zip(("source", "labeled"), outputs, targets, strict=False)
        }
        return SupervisedLoss(terms, outputs[0])
