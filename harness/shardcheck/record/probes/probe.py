"""The base class of probes, with the events that a probe can react to."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from torch import nn
from torch.optim import Optimizer

from shardcheck.data.events import Collective
from shardcheck.record.inventory import Inventory

Emit = Callable[[object], None]


class Probe:
    """Watches for one kind of fact, and changes nothing in the run.

    The recorder calls the event methods (see [Note: The life of a step]), and sets `inventory`
    before each call of `start`, and `step` after each step.
    """

    def __init__(self, emit: Emit, own_code: Callable[[], AbstractContextManager[None]]) -> None:
        self.inventory = Inventory({})
        self.step = 1
        """The number of the step that is under way. Each model's steps count from 1."""
        self.emit = emit
        self.own_code = own_code
        """Surrounds what a probe does in a patch or a hook, where the recorder has not."""
        self._emitted: set[str] = set()
        self.set_up()

    def set_up(self) -> None:
        """A subclass creates its attributes and applies its patches here."""

    def emit_once(self, fact: object) -> None:
        """Emits a fact, unless this probe has emitted an equal one."""
        if (key := repr(fact)) not in self._emitted:
            self._emitted.add(key)
            self.emit(fact)

    def start_next_model(self) -> None:
        """The next model's steps are judged on their own, so they need their facts again."""
        self.step = 1
        self._emitted.clear()

    def before_fsdp(self, modules: Sequence[nn.Module]) -> None: ...
    def after_fsdp(self, modules: Sequence[nn.Module]) -> None: ...
    def before_to_empty(self, module: nn.Module) -> None: ...
    def after_to_empty(self, module: nn.Module) -> None: ...
    def optimizer_built(self, optimizer: Optimizer) -> None: ...
    def start(self) -> None: ...
    def before_forward(self) -> None: ...
    def enter(self, module: nn.Module, inputs: object) -> None: ...
    def leave(self, module: nn.Module, output: object) -> None: ...
    def after_forward(self) -> None: ...
    def before_backward(self) -> None: ...
    def after_backward(self) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...
    def before_collective(self, call: Collective) -> None: ...
    def after_step(self) -> None: ...
    def crashed(self, error: BaseException) -> None: ...
