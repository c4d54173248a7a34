"""What a user describes: a model, the code that shards it, and how it trains."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardcheck.data.finding import Finding
from shardcheck.errors import BadInput
from shardcheck.options import DEFAULT_STEPS, MAX_STEPS, require_count
from shardcheck.report.model import Report

if TYPE_CHECKING:
    from torch import Generator, Tensor, nn
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler


@dataclass
class Loop:
    """One rank's training loop, as `Scenario.step` and `Resume` see it."""

    model: Any
    optimizer: Any
    next_batch: Callable[[], Any]
    """This rank's next batch, on its device."""
    loss: Callable[[Any], Tensor]
    """The scenario's loss of a batch."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What `setup` returned third, and anything that a step keeps for the next."""
    index: int = 0
    """The number of steps taken so far."""


@dataclass(frozen=True)
class Resume:
    """Save after `after` steps (half by default), and restore into fresh ranks.

    Every rank calls `save` and `load` with the same folder. The default pair uses
    `torch.distributed.checkpoint`. Batches and random streams are restored for you.
    """

    save: Callable[[Loop, Path], None] | None = None
    load: Callable[[Loop, Path], None] | None = None
    after: int | None = None

    def __post_init__(self) -> None:
        if (self.save is None) != (self.load is None):
            raise BadInput("Resume has only one of `save` and `load`.", "give both, or neither.")


class Resizable:
    """A scenario's `model` or `batch` that `Origin.full_size` can replace, or a method of one."""


def is_resizable(function: object) -> bool:
    return isinstance(getattr(function, "__self__", function), Resizable)


@dataclass(frozen=True)
class Origin:
    """What is known about a scenario that shardcheck built from a model name or a config."""

    full_size: Callable[..., Scenario]
    """(sequence length, batch size[, `Options.plain_plan`]) -> the set-up at its real size."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that the launcher would have set in each rank."""
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    checks: tuple[str, ...] = ()
    """The checks that were made while building it, such as `config`."""
    gpu_ids: tuple[str, ...] = ()
    """The GPUs to which the config confines the job; empty for all."""

    @property
    def has_config(self) -> bool:
        return "config" in self.checks

    def added_to(self, report: Report) -> Report:
        for check in self.checks:
            report = report.with_check(check, (f for f in self.findings if f.check == check))
        return report.with_notes(*self.notes)


@dataclass(frozen=True)
class Scenario:
    """A training set-up to compare with plain PyTorch. Every function runs on every rank."""

    model: Callable[[], nn.Module]
    """Builds the unsharded model, from the same seed on all ranks."""
    wrap: Callable[[Any], nn.Module | None] | None = None
    """Applies FSDP: the code under test."""
    batch: Callable[[Generator], Any] | None = None
    """Makes one rank's batch, any pytree, from a generator that differs by rank."""
    loss: Callable[[Any, Any], Tensor] | None = None
    """(model, batch) -> a scalar."""
    optimizer: Callable[[Any], Optimizer] | None = None
    """Builds the optimizer from the wrapped model; AdamW by default."""
    world_size: int = 2
    steps: int = DEFAULT_STEPS
    _: KW_ONLY
    setup: Callable[[Any], tuple[Any, ...]] | None = None
    """Replaces `wrap` and `optimizer`: model -> (model, optimizer[, a dict of extras])."""
    step: Callable[[Loop], object] | None = None
    """Replaces the default step: backward, `optimizer.step()` and `zero_grad()`."""
    schedule: Callable[[Any], LRScheduler] | None = None
    """Builds a scheduler from the optimizer; it is advanced after each step."""
    unused: Collection[str] = ()
    """Parameters or modules that rightly get no gradient; `*` is a wildcard."""
    resume: Resume | bool = False
    """Also check that a run restored from a checkpoint equals the unbroken one."""
    joined: Callable[[Sequence[Any]], Any] | bool = False
    """Also compare with one process on all ranks' batches, joined along their first
    dimension or by this function."""
    name: str = ""
    origin: Origin | None = None

    def __post_init__(self) -> None:
        self._check_functions()
        require_count("ranks", self.world_size)
        require_count("steps", self.steps, MAX_STEPS)
        if isinstance(self.unused, str):
            object.__setattr__(self, "unused", (self.unused,))

    def _check_functions(self) -> None:
        required = {"model", "batch", "loss"} | (set() if self.setup else {"wrap"})
        for name in ("model", "wrap", "batch", "loss", "optimizer", "setup", "step", "schedule"):
            value = getattr(self, name)
            if value is None and name in required:
                raise BadInput(f"The scenario has no `{name}`.", f"pass `{name}=` a function.")
            is_built = hasattr(value, "state_dict") and not isinstance(value, type)
            if value is not None and (is_built or not callable(value)):
                raise BadInput(
                    f"The scenario's `{name}` is a {type(value).__name__}, not a function.",
                    f"pass a function that each rank can call, as in `{name}=lambda ...: ...`.",
                )
        if self.setup and (self.wrap or self.optimizer):
            raise BadInput(
                "The scenario has `setup` as well as `wrap` or `optimizer`.",
                "`setup` replaces both: wrap the model and build the optimizer there.",
            )
