"""A running mean of the dense weights, in which recent steps count most (Shamir and Zhang, 2013)."""

from collections.abc import Mapping

import torch
from torch import Tensor

_RECENCY = 4
"""Step t moves the mean by this over t, so the mean spans about the last fifth of the steps, however many they are."""


class RunningMean:
    """Between steps the model holds the mean, so validation and checkpoints need not know of it.

    During a step it holds the optimizer's own `iterates`.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = list(parameters.values())
        self.iterates = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        self._means = [parameter.detach().clone() for parameter in self._parameters]

    @torch.no_grad()
    def before_step(self, step: int) -> None:
        """Put the mean aside, and the iterates in its place."""
        for parameter, iterate, mean in zip(self._parameters, self.iterates.values(), self._means, strict=True):
            mean.copy_(parameter)
            if step:
                parameter.copy_(iterate)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        """Put the new iterates aside, and the new mean in their place."""
        for parameter, iterate, mean in zip(self._parameters, self.iterates.values(), self._means, strict=True):
            iterate.copy_(parameter)
            parameter.lerp_(mean, max(1 - _RECENCY / (step + 1), 0.0))
