"""Whether the program evaluates its model."""

import torch
from torch import nn

from shardcheck.data.progress import Evaluated
from shardcheck.record.probes.probe import Probe


class EvaluationProbe(Probe):
    """Sees a model that has been trained run without gradients."""

    def set_up(self) -> None:
        self._is_outermost = False
        # Whether it did so in train mode in the first step too, as for the targets of its loss.
        self._is_part_of_training = False

    def before_forward(self) -> None:
        self._is_outermost = True

    def enter(self, module: nn.Module, inputs: object) -> None:
        is_outermost, self._is_outermost = self._is_outermost, False
        if not is_outermost or torch.is_grad_enabled():
            return
        if not any(parameter.requires_grad for parameter in module.parameters()):
            return
        if self.step == 1:
            self._is_part_of_training |= module.training
        elif not (module.training and self._is_part_of_training):
            self.emit_once(Evaluated())
