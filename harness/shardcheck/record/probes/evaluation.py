"""Whether the program evaluates its models, and what they return when it does."""

import torch
from torch import Tensor, nn

from shardcheck.data.progress import Evaluated, EvaluationOutput
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.arrays import as_array, digest
from shardcheck.record.fingerprints import glimpse
from shardcheck.record.oracle import epsilon
from shardcheck.record.probes.probe import Probe
from shardcheck.record.tensors import has_values
from shardcheck.record.trees import tensors_in

_MOST_CALLS_IN_A_STEP = 256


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


class EvaluationOutputProbe(Probe):
    """Glimpses what any model returns without gradients, which no gradient would show."""

    def set_up(self) -> None:
        self._is_outermost = False
        self._count = 0
        # The outermost call that is in progress: its module, and a digest of its inputs.
        self._call: tuple[nn.Module, int] | None = None

    def before_forward(self) -> None:
        self._is_outermost = True

    def enter(self, module: nn.Module, inputs: object) -> None:
        is_outermost, self._is_outermost = self._is_outermost, False
        if is_outermost and not torch.is_grad_enabled() and self._count < _MOST_CALLS_IN_A_STEP:
            checksum = 0
            for tensor in _readable(inputs):
                checksum = digest(as_array(tensor), checksum)
            self._call = module, checksum

    def leave(self, module: nn.Module, output: object) -> None:
        if self._call is None or self._call[0] is not module:
            return
        inputs, self._call = self._call[1], None
        if tensors := [each for each in _readable(output) if each.is_floating_point()]:
            self._count += 1
            outputs = tuple((tuple(each.shape), glimpse(each)) for each in tensors)
            rounding = max(epsilon(each.dtype) for each in tensors)
            path, location = self.inventory.paths[module], current_user_line()
            self.emit(EvaluationOutput(self.step, path, inputs, outputs, rounding, location))

    def after_step(self) -> None:
        self._count = 0


def _readable(tree: object) -> list[Tensor]:
    return [each for each in tensors_in(tree) if type(each) is Tensor and has_values(each)]
