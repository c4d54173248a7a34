"""What the training loop is doing, as far as the recorder needs to know."""

import enum


class State(enum.Enum):
    """Like FSDP's own `TrainingState`."""

    IDLE = enum.auto()
    FORWARD = enum.auto()
    EVALUATION = enum.auto()
    """A forward without gradients."""
    EVALUATED = enum.auto()
    """Idle after a forward without gradients. Collectives still do not count as the step's."""
    TRACING = enum.auto()
    """A pass on meta tensors, as to count FLOPs, or on dummies. It is no part of training."""
    BACKWARD = enum.auto()
    GRAD = enum.auto()
    """A backward that fills no `.grad` of a known model, as that of `torch.autograd.grad`."""

    @property
    def is_idle(self) -> bool:
        return self in (State.IDLE, State.EVALUATED)

    @property
    def is_backward(self) -> bool:
        return self in (State.BACKWARD, State.GRAD)
