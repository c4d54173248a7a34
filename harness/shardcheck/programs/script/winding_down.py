"""Brings a script from its last compared step to its evaluation, its save and its last lines.

[Note: Winding down]
A job may be set to train for days, and what matters most comes at its end. So after the compared
steps it is hurried along:

    the loop                                how it ends
    of Trainer, Lightning or torchtitan     it is asked to evaluate, save and stop; see `Request`
    over a `DataLoader`                     after a few seconds at most, each epoch ends early
    any other                               it does not, and the watchdog's time budget cuts it

If the compared steps have failed, the watchdog ends it at once.

The recorder and the lock-step go on meanwhile, so that both runs save the same weights and start a
second model from the same state. Their events stay out of a `Trace`, except through `whole`. All
ranks of both runs must end a loop at the same batch, so they go by the first rank's clock.
"""

from collections.abc import Collection
from weakref import WeakSet

from torch import nn

from shardcheck.data.progress import AskedToStop, Request, WindingDown
from shardcheck.programs.script.loaders import DryLoaders
from shardcheck.programs.script.running import RunningScript
from shardcheck.record.stopping import MOST_SKIPPED_STEPS, StopPolicy

_MOST_MODELS = 3


class WindDown(StopPolicy):
    """Winds the script down after the compared steps of each model."""

    def __init__(self, script: RunningScript) -> None:
        self._emit, self._steps = script.recorder.rank.emit, script.steps
        self._loaders = DryLoaders(script.recorder)
        self._trained: WeakSet[nn.Module] = WeakSet()
        self._models = self._backward_passes = 0
        self.start_next_model()

    def start_next_model(self) -> None:
        self.is_winding_down = False
        self._models += 1
        self._taken = 0
        self._loaders.stop()

    def is_due(self, taken: int, skipped: int) -> bool:
        return skipped > MOST_SKIPPED_STEPS and not self.is_winding_down

    def request(self) -> Request:
        if not self.is_winding_down:
            return "go on"
        self._emit(AskedToStop())
        return "stop"

    def is_next_model(self, module: nn.Module) -> bool:
        if not self.is_winding_down or self._models == _MOST_MODELS:
            return False
        trainable = _trainable_parts(module)
        return bool(trainable) and self._trained.isdisjoint(trainable)

    def before_backward(self, called: Collection[nn.Module]) -> None:
        self._backward_passes += 1
        # A model that starts late among the compared steps gets steps of its own afterwards.
        if self._taken <= self._steps // 2:
            for module in called:
                self._trained.update(_trainable_parts(module))

    def after_update(self, taken: int, skipped: int) -> None:
        if not self._backward_passes:  # This step has been counted already.
            return
        self._loaders.after_update(self._backward_passes)
        self._backward_passes, self._taken = 0, taken
        if taken >= self._steps and not self.is_winding_down:
            self.is_winding_down = self.may_reach_the_end = True
            self._emit(WindingDown(taken + skipped))
            self._loaders.start()


def _trainable_parts(model: nn.Module) -> list[nn.Module]:
    parts = ((part, part.parameters(recurse=False)) for part in model.modules())
    return [part for part, own in parts if any(each.requires_grad for each in own)]
